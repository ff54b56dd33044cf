"""protobuf's complaint about a prototxt, reworded with the layer's name and a remedy."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from google.protobuf import text_format

from torchdag.errors import suggest
from torchdag.formats import extensions
from torchdag.formats.schema import Message
from torchdag.formats.strings import BACKSLASHES, NOT_UTF8, UNDECODED
from torchdag.formats.unknown import Unknown, describe_unknown, field_hint, unknown_types, value_hint


def explain(error: Exception, partial: Message, unknown: Sequence[Unknown], source: str) -> str:
    """The message for a net that does not parse. `partial` holds what was parsed before the error."""
    where = _where(error, source)
    names = [old.name or old.layer.name for old in partial.layers] + [layer.name for layer in partial.layer]
    if names and names[-1]:
        where += f', in or after layer "{names[-1]}"'
    unknown = [*unknown_types(partial), *unknown]
    return f"{where}: {_reword(str(error))}" + (f"\nAlso, {describe_unknown(unknown)}" if unknown else "")


def explain_solver(error: Exception, source: str) -> str:
    return f"{_where(error, source)}: {_reword(str(error))}"


def _where(error: Exception, source: str) -> str:
    line = error.GetLine() if isinstance(error, text_format.ParseError) else None
    return f"{source}, line {line}" if line else source


def _reword(complaint: str) -> str:
    kinds = {kind.full_name: kind for kind in _descriptors()}
    if re.search(r'has no field named "\d', complaint):  # a comma may end a field, so the next one seems to start
        return (
            "a number follows a comma. For a decimal comma write a point, as in 0.01; "
            "for several values write a list, as in [104, 117, 123]."
        )
    if found := re.search(r'Message type "([\w.]+)" has no field named "(\w+)"', complaint):
        return _unknown_field(kinds[found[1]], found[2])
    if found := re.search(r'Enum type "([\w.]+)" has no value (?:named|with number) (.*)\.', complaint):
        enum = kinds["torchdag.NetParameter"].file.pool.FindEnumTypeByName(found[1])
        return value_hint(enum, found[2])
    if found := re.search(r'should not have multiple "(\w+)" fields', complaint):
        return f'"{found[1]}" is given twice in one block. Keep one, or add the "}}" that is missing between them.'
    # protobuf starts with the position and the whole line, which may be the whole file.
    detail = re.sub(r"(?s)^\d+:\d+ : ('.*?': )?", "", complaint)[:200].rstrip(".")
    if UNDECODED in detail:
        return f"this line {NOT_UTF8}"
    if "codec can't decode" in detail or re.search(r"missing ending quote.*\\", detail):
        return f"a string has an escape that cannot be read. {BACKSLASHES}"
    return f"{detail}. Check the values, quotes and braces up to there."


def _unknown_field(kind: Any, name: str) -> str:
    classes = extensions.messages()
    if kind.name == "SolverParameter":
        if name in classes["NetParameter"].DESCRIPTOR.fields_by_name:
            return f'"{name}" belongs in a net, not in a solver definition. Give the solver\'s own prototxt.'
        return f'a solver has no field "{name}".{suggest(name, kind.fields_by_name)}'
    if name in ("layer", "layers"):
        return 'a layer starts inside another block. Add the closing "}" that is missing before it.'
    if kind.name == "NetParameter" and name in classes["SolverParameter"].DESCRIPTOR.fields_by_name:
        return f'"{name}" belongs in a solver definition, not in a net. Give the net\'s own prototxt.'
    return f'{kind.name} has no field "{name[:200]}".{field_hint(kind, name)}'


def _descriptors() -> Iterator[Any]:
    return (cls.DESCRIPTOR for cls in extensions.messages().values())
