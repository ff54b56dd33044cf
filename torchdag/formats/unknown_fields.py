"""Find all the fields of a prototxt that the schema lacks. protobuf stops at the first, or skips them in silence.

This only follows the names and the braces. What is left once those fields are out still has to pass protobuf's parser.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torchdag.formats import extensions
from torchdag.formats.schema import Message
from torchdag.formats.unknown import Unknown, field_hint, place_of, value_hint

# Comments and strings match too, so that what is inside them does not. Comments may stand between any two tokens.
_GAP = r"(?:\s|#.*\n)*"
_TOKEN = re.compile(
    r"""#.*|"(?:[^"\\\n]+|\\.)*"?|'(?:[^'\\\n]+|\\.)*'?|(?P<opens>[{<])|(?P<closes>[}>])|"""
    rf"\b(?P<name>[A-Za-z_]\w*)(?={_GAP}(?::{_GAP}(?P<word>[A-Za-z_]\w*)?|[{{<\[]))"
)
_LAYERS = ("layer", "layers")


class UnknownField(NamedTuple):
    """A field that a message lacks, or one of its enums with a value that it lacks."""

    kind: Any  # the message's descriptor
    name: str
    value: str | None  # an enum's
    line: int
    layer: int | None  # the position among the net's layers; None outside them


@dataclass
class _Block:
    kind: Any  # None inside an unknown field
    field: str = ""  # the latest
    unknown: tuple[UnknownField, int] | None = None  # that field and its start, if it is to be taken out


def without_unknown_fields(text: str) -> tuple[str, list[UnknownField]]:
    """The text with its lines where they were, and the fields that were taken out of it."""
    pieces, fields, done = [], [], 0
    for field, start, end in _find(text):
        pieces += [text[done:start], "\n" * text.count("\n", start, end)]
        fields.append(field)
        done = end
    return "".join([*pieces, text[done:]]), fields


def as_unknown(fields: Sequence[UnknownField], net: Message) -> list[Unknown]:
    """The fields in words, each with the name of its layer in `net`, which is what the rest of the text gave."""
    layers = dict(enumerate([*net.layers, *net.layer]))
    places = {position: place_of(layer) for position, layer in layers.items()}
    hint_for = cache(field_hint)
    unknown = []
    for kind, name, value, line, position in fields:
        if value:
            what, hint = f"{name}: {value} in {kind.name}", " " + value_hint(kind.fields_by_name[name].enum_type, value)
        elif name.endswith("_param"):
            what, hint = f'option block "{name}"', hint_for(kind, name)
        else:
            what, hint = f'{kind.name} has no field "{name}"', hint_for(kind, name)
        if position is None or position not in layers:
            unknown.append(Unknown(what, hint, None, line, is_local=False))
            continue
        layer = layers[position]
        # A misspelt rule, or a misspelt `top` of an in-place layer, would hide that the layer is needed.
        may_be_top = not layer.top and kind is layer.DESCRIPTOR and not name.endswith("_param")
        owner = layer.name or (layer.layer.name if position < len(net.layers) else "")
        is_local = not may_be_top and kind.name != "NetStateRule"
        unknown.append(Unknown(what, hint, owner, line, is_local, places[position]))
    return unknown


def _find(text: str) -> Iterator[tuple[UnknownField, int, int]]:
    """Each with its start and its end, which is where the next field starts or its block ends."""
    blocks = [_Block(extensions.messages()["NetParameter"].DESCRIPTOR)]
    layers, line, counted = 0, 1, 0
    for token in _TOKEN.finditer(text):
        block = blocks[-1]
        if block.unknown and (token["name"] or token["closes"]):
            yield *block.unknown, token.start()
            block.unknown = None
        if token["opens"]:
            field = block.kind and block.kind.fields_by_name.get(block.field)
            layers += len(blocks) == 1 and block.field in _LAYERS
            blocks.append(_Block(field and field.message_type))
        elif token["closes"] and len(blocks) > 1:
            blocks.pop()
        elif token["name"] and block.kind:
            block.field = token["name"]
            if _is_unknown(block.kind, token["name"], token["word"]):
                line, counted = line + text.count("\n", counted, token.start()), token.start()
                value = token["word"] if token["name"] in block.kind.fields_by_name else None
                layer = layers - 1 if len(blocks) > 1 and blocks[0].field in _LAYERS else None
                block.unknown = UnknownField(block.kind, token["name"], value, line, layer), token.start()
    if blocks[0].unknown and len(blocks) == 1:
        yield *blocks[0].unknown, len(text)


def _is_unknown(kind: Any, name: str, word: str | None) -> bool:
    if field := kind.fields_by_name.get(name):
        return bool(field.enum_type and word and word not in field.enum_type.values_by_name)
    # These two are no fork's fields, but a missing brace and the wrong file. They stay, for the parser to stop at.
    is_solvers = name in extensions.messages()["SolverParameter"].DESCRIPTOR.fields_by_name
    return name not in _LAYERS and not (kind.name == "NetParameter" and is_solvers)
