"""protobuf's complaint about a prototxt, reworded with the layer's name and a remedy."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from google.protobuf import text_format

from torchdag.errors import suggest
from torchdag.formats import extensions
from torchdag.formats.schema import Message
from torchdag.formats.unknown import describe_unknown

# Comments and strings match too, so that what is inside them does not.
_BLOCK = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|\b(\w+_param)\s*(?::\s*)?[{<]""")
_LIST = re.compile(r"(?<=:)\s*\[\s*([-+.\w]+)(?:\s*,\s*[-+.\w]+)*\s*\]")


def explain(error: Exception, text: str, partial: Message, source: str) -> str:
    """The message for a net that does not parse. `partial` holds what was parsed before the error."""
    lenient = type(partial)()
    with suppress(text_format.ParseError, ValueError, RecursionError):
        # protobuf 3.20 cannot skip a list in an unknown field, so each list is cut to its first value.
        text_format.Merge(_LIST.sub(r"\1", text), lenient, allow_unknown_field=True)

    blocks = _unknown_blocks(text)
    unknown = describe_unknown(lenient, blocks)
    if any(f'no field named "{block}"' in str(error) for block in blocks):
        return f"{source}: {unknown}"

    line = error.GetLine() if isinstance(error, text_format.ParseError) else None
    where = f"{source}, line {line}" if line else source
    names = [old.name or old.layer.name for old in partial.layers] + [layer.name for layer in partial.layer]
    if names and names[-1]:
        where += f', in or after layer "{names[-1]}"'
    return f"{where}: {_reword(str(error))}" + (f"\nAlso, {unknown}" if unknown else "")


def explain_solver(error: Exception, source: str) -> str:
    line = error.GetLine() if isinstance(error, text_format.ParseError) else None
    return f"{source}{f', line {line}' if line else ''}: {_reword(str(error))}"


def _unknown_blocks(text: str) -> dict[str, int]:
    """The first line of each. protobuf stops at the first unknown field, or else skips them all in silence."""
    known = {field.name for kind in _descriptors() for field in kind.fields}
    lines: dict[str, int] = {}
    for match in _BLOCK.finditer(text):
        if match[1] and match[1] not in known and match[1] not in lines:
            lines[match[1]] = text.count("\n", 0, match.start()) + 1
    return lines


def _reword(complaint: str) -> str:
    kinds = {kind.full_name: kind for kind in _descriptors()}
    if found := re.search(r'Message type "([\w.]+)" has no field named "(\w+)"', complaint):
        return _unknown_field(kinds[found[1]], found[2])
    if found := re.search(r'Enum type "([\w.]+)" has no value (?:named|with number) (.*)\.', complaint):
        names = [value.name for value in kinds["torchdag.NetParameter"].file.pool.FindEnumTypeByName(found[1]).values]
        if found[1].endswith("V1LayerParameter.LayerType"):
            return (
                f'{found[2]} is not a type of the old V1 format ("layers"), which has only {", ".join(names)}. '
                'For any other, write each layer of the net as layer { type: "..." }.'
            )
        return f"{found[2]} is not a value of this option. Use one of {', '.join(names)}, without quotes."
    if found := re.search(r'should not have multiple "(\w+)" fields', complaint):
        return f'"{found[1]}" is given twice in one block. Keep one, or add the "}}" that is missing between them.'
    # protobuf starts with the position and the whole line, which may be the whole file.
    detail = re.sub(r"(?s)^\d+:\d+ : ('.*?': )?", "", complaint)[:200].rstrip(".")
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
    fields = [field.name for field in kind.fields]
    return f'{kind.name} has no field "{name}".{suggest(name, fields) or _listing(fields)}'


def _listing(fields: Iterable[str]) -> str:
    plain = ", ".join(field for field in fields if not field.endswith("_param")) or "none"
    return f" Its fields are: {plain}. If it comes from a fork of Caffe, register a layer that has this option."


def _descriptors() -> Iterator[Any]:
    return (cls.DESCRIPTOR for cls in extensions.messages().values())
