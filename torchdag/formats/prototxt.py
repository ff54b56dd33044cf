"""Net definitions as text (.prototxt)."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from google.protobuf import text_format

from torchdag import limits
from torchdag.errors import DefinitionError
from torchdag.formats import extensions
from torchdag.formats.binary_nets import binary_to_text
from torchdag.formats.files import FilePath, is_binary, read_checked, replacing
from torchdag.formats.nets import net_from_message, net_to_message
from torchdag.formats.parse_errors import explain
from torchdag.formats.schema import Message
from torchdag.formats.unknown import Unknown
from torchdag.formats.unknown_fields import as_unknown, without_unknown_fields
from torchdag.layers.definition import NetDef

# Comments and strings match too, closed or not, so that what is inside them does not.
_STRUCTURE = re.compile(
    r"""#.*|"(?:[^"\\\n]+|\\.)*"?|'(?:[^'\\\n]+|\\.)*'?|(?P<layer>\blayers?\b)|(?P<opens>[{<])|(?P<closes>[}>])"""
)


class Parsed(NamedTuple):
    message: Message
    unknown: Sequence[Unknown] = ()  # the fields that the message has no place for


def parse_net(text: str, source: str = "", allow_python: bool = False, *, in_part: bool = False) -> NetDef:
    """The net in a prototxt's text. `source` names the text's file in messages.

    For a caller who wants it only `in_part`, a layer that cannot be read is no error yet, but an `Unread`.
    """
    if not isinstance(text, str):
        raise DefinitionError(f"A prototxt is a str, not a {type(text).__name__}. To read a file, use Net.load.")
    return to_definition(_parse(text, source), source, allow_python, in_part=in_part)


def read_net(path: FilePath, allow_python: bool = False, *, in_part: bool = False) -> NetDef:
    return to_definition(read_net_message(path), str(path), allow_python, in_part=in_part)


def to_definition(parsed: Parsed, source: str, allow_python: bool, *, in_part: bool = False) -> NetDef:
    label = source or "prototxt"
    try:
        net = net_from_message(parsed.message, source, allow_python, parsed.unknown, in_part=in_part)
    except DefinitionError as error:
        raise DefinitionError(f"{label}: {error}") from error.__cause__
    if not net.layers:
        raise DefinitionError(f"{label}: the net is empty. Give it at least one layer {{ ... }}.")
    return net


def read_net_message(path: FilePath) -> Parsed:
    data = read_checked(path)
    if is_binary(data):
        return _parse(binary_to_text(data, path), str(path))
    return _parse(decode(data), str(path))


def decode(data: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()


def check_size(text: str, source: str) -> None:
    """Checks the limits on a text before it reaches protobuf's parser, which is slow and recurses."""
    limits.PROTOTXT.check(len(text), source)
    depth = deepest = layers = 0
    for token in _STRUCTURE.finditer(text):
        depth += bool(token["opens"]) - bool(token["closes"])
        deepest, layers = max(deepest, depth), layers + bool(token["layer"])
    limits.NESTING.check(deepest, source)
    limits.LAYERS.check(layers, source)


def _parse(text: str, source: str) -> Parsed:
    text = text.removeprefix("\N{BYTE ORDER MARK}")
    check_size(text, source or "prototxt")
    kind = extensions.messages()["NetParameter"]
    with suppress(text_format.ParseError, ValueError):
        return Parsed(text_format.Parse(text, kind()))
    text, fields = without_unknown_fields(text)
    message = kind()
    try:
        text_format.Parse(text, message)
    except (text_format.ParseError, ValueError) as error:
        raise DefinitionError(explain(error, message, as_unknown(fields, message), source or "prototxt")) from None
    return Parsed(message, as_unknown(fields, message))


def format_net(net: NetDef) -> str:
    message = extensions.messages()["NetParameter"]()
    net_to_message(net, message)
    return text_format.MessageToString(message, as_utf8=True)


def write_net(net: NetDef, path: FilePath) -> None:
    text = format_net(net)
    with replacing(path) as file:
        file.write(text.encode())
