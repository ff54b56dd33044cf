"""One message for all that a net names and torchdag lacks, so that nobody finds them one run at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from itertools import islice
from string import digits
from typing import Any, NamedTuple

from torchdag.errors import DefinitionError, suggest
from torchdag.formats.schema import Message
from torchdag.graph.open_inputs import GIVE_A_SHAPE
from torchdag.layers.base import Layer
from torchdag.layers.definition import LayerDef
from torchdag.layers.registry import layer_types

_MOST_LISTED = 100  # far more than any fork's net has


class Unknown(NamedTuple):
    """One use of a layer type, a field or a value that torchdag lacks."""

    what: str
    hint: str
    layer: str | None  # its name; None outside the layers
    line: int | None = None
    is_local: bool = True  # it can only change what that layer computes, so a net without the layer is sound
    place: str = ""  # that layer's `place_of`


def place_of(layer: Message) -> str:
    """What tells layers of one name apart, such as the data layers of two phases. An upgrade leaves it as it is."""
    return str([list(layer.top), list(layer.include), list(layer.exclude)])


class Unread(Layer):
    """Holds the place of a layer that cannot be read, until it is known whether the caller needs that."""

    unknown: tuple[Unknown, ...] = ()
    problem: str = ""  # if it is not that something is unknown


def refuse_unread(layers: Sequence[LayerDef]) -> None:
    unread = [layer.layer for layer in layers if isinstance(layer.layer, Unread)]
    if unknown := list(dict.fromkeys(use for layer in unread for use in layer.unknown)):
        raise DefinitionError(f"{describe_unknown(unknown)}\n{_ways_out(layers)}")
    if unread:
        raise DefinitionError(unread[0].problem)


def unknown_types(net: Message) -> list[Unknown]:
    kinds = dict.fromkeys(layer.type for layer in net.layer if layer.type and layer.type not in layer_types())
    hints = {kind: _typo_hint(kind, layer_types()) for kind in kinds}
    users = [layer for layer in net.layer if layer.type in hints]
    return [Unknown(f'layer type "{it.type}"', hints[it.type], it.name, place=place_of(it)) for it in users]


def describe_unknown(unknown: Iterable[Unknown]) -> str:
    uses: dict[str, list[Unknown]] = {}
    for use in unknown:
        uses.setdefault(use.what, []).append(use)
    lines = ["the net uses what torchdag does not know:"]
    for what, (first, *others) in islice(uses.items(), _MOST_LISTED):
        line = f", on line {first.line}" if first.line else ""
        layer = f', in layer "{first.layer}"' if first.layer else ""
        lines.append(f"  {what[:200]}{line}{layer}{f' and {len(others)} more' if others else ''}.{first.hint}")
    if len(uses) > _MOST_LISTED:
        lines.append(f"  and {len(uses) - _MOST_LISTED} more.")
    return "\n".join(lines)


def field_hint(kind: Any, name: str) -> str:
    """For a field that the message `kind` lacks. Like `suggest`, it starts with a space unless it is empty."""
    if (typo := _typo_hint(name, kind.fields_by_name)) or name.endswith("_param"):
        return typo
    return f" Its fields are: {', '.join(it.name for it in kind.fields if not it.name.endswith('_param')) or 'none'}."


def value_hint(enum: Any, value: str) -> str:
    names = ", ".join(value.name for value in enum.values)
    if enum.full_name.endswith("V1LayerParameter.LayerType"):
        return (
            f'{value} is not a type of the old V1 format ("layers"), which has only {names}. '
            'For any other, write each layer of the net as layer { type: "..." }.'
        )
    return f"{value} is not a value of this option. Use one of {names}, without quotes."


def _ways_out(layers: Sequence[LayerDef]) -> str:
    """Its examples are this net's own blobs: what the first unknown layer reads, and what an unknown source writes."""
    unread = [layer for layer in layers if isinstance(layer.layer, Unread)]
    read = next((list(layer.bottoms) for layer in unread if layer.bottoms), ["fc7"])
    fed = next((layer.tops[0] for layer in unread if layer.tops and not layer.bottoms), "data")
    return (
        f"To load only the layers that some blobs need, name those: pass outputs={read} to Net.load, or "
        f"-blobs {','.join(read)} on the command line.\n"
        "To feed a blob in place of the layer that writes it, such as a data layer, give its shape: "
        f"{GIVE_A_SHAPE.format(fed)}.\n"
        "To add a layer or an option, subclass torchdag.Layer and decorate it with @torchdag.register_layer before "
        "loading the net. The fields of a class MyLayer are read from the block my_layer_param."
    )


def _typo_hint(name: str, known: Iterable[str]) -> str:
    """Stricter than `suggest`: PReLU is no misspelling of ReLU, and taking it for one would change the net."""

    def is_typo(candidate: str) -> bool:
        given, meant = (word.lower().removesuffix("_param") for word in (name, candidate))
        if abs(len(given) - len(meant)) > 1:
            return False
        is_relative = given in meant or meant.rstrip(digits) in given
        longer = max(len(given), len(meant))
        common = sum(block.size for block in SequenceMatcher(None, given, meant).get_matching_blocks())
        # A typo is one slip. In a short name even that makes another layer: QReLU and PReLU.
        return given == meant or (not is_relative and longer > 5 and common == longer - 1)

    return suggest(name, filter(is_typo, known))
