"""One message for all that a net names and torchdag lacks, so that nobody finds them one run at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher
from string import digits

from torchdag.errors import suggest
from torchdag.formats.schema import Message
from torchdag.layers.registry import layer_types


def describe_unknown(net: Message, block_lines: Mapping[str, int] | None = None) -> str:
    """Lists the net's unknown layer types, and the given unknown blocks. Empty when there are none."""
    users: dict[str, list[str]] = {}
    for layer in net.layer:
        if layer.type and layer.type not in layer_types():
            users.setdefault(layer.type, []).append(layer.name)
    lines = []
    for kind, names in users.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f'  layer type "{kind}", in layer "{names[0]}"{others}.{_typo_hint(kind, layer_types())}')
    fields = net.DESCRIPTOR.fields_by_name["layer"].message_type.fields
    blocks = [field.name for field in fields if field.name.endswith("_param")]
    for block, line in (block_lines or {}).items():
        lines.append(f'  option block "{block}", on line {line}.{_typo_hint(block, blocks)}')
    if not lines:
        return ""
    remedy = (
        "To add a layer, subclass torchdag.Layer and decorate it with @torchdag.register_layer before loading "
        "the net. The fields of a class MyLayer are read from the block my_layer_param."
    )
    return "\n".join(["the net uses what torchdag does not know:", *lines, remedy])


def _typo_hint(name: str, known: Iterable[str]) -> str:
    """Stricter than `suggest`: PReLU is no misspelling of ReLU, and taking it for one would change the net."""

    def is_typo(candidate: str) -> bool:
        given, meant = (word.lower().removesuffix("_param") for word in (name, candidate))
        is_relative = given in meant or meant.rstrip(digits) in given
        # One other letter in five, which scores 0.8, makes another layer: QReLU and PReLU.
        return given == meant or (not is_relative and SequenceMatcher(None, given, meant).ratio() > 0.8)

    return suggest(name, filter(is_typo, known))
