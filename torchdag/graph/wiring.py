"""Turn blob names, which layers may rewrite in place, into values that are written once.

The last writer's value carries the blob's name. An earlier one is called `blob@layer`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torchdag import limits
from torchdag.errors import DefinitionError, suggest
from torchdag.graph.node import Node, describe
from torchdag.layers import Split
from torchdag.layers.definition import LayerDef, NetDef


def wire(layers: Sequence[LayerDef], net: NetDef) -> tuple[list[Node], dict[str, str]]:
    """The nodes, and the blob name of each value that has one."""
    last_writers = {top: layer for layer in layers for top in layer.tops}
    current: dict[str, str] = {}
    writers: dict[str, str] = {}
    blob_names: dict[str, str] = {}
    nodes = []
    for layer in layers:
        for bottom in layer.bottoms:
            if bottom not in current:
                raise _unknown_bottom(layer, bottom, layers, net)
        bottoms = tuple(current[bottom] for bottom in layer.bottoms)
        tops = []
        for top in layer.tops:
            _check_top(layer, top, writers.get(top))
            value = top if last_writers[top] is layer else f"{top}@{layer.name}"
            while value != top and value in last_writers:
                value += "@"
            current[top], writers[top], blob_names[value] = value, layer.name, top
            tops.append(value)
        nodes.append(make_node(layer, bottoms, tuple(tops), training=(layer.phase or net.state.phase) == "train"))
    return nodes, blob_names


def make_node(layer: LayerDef, bottoms: tuple[str, ...], tops: tuple[str, ...], *, training: bool) -> Node:
    try:
        wired = layer.layer.placed(layer.bottoms, layer.tops, training)
    except DefinitionError as error:
        raise DefinitionError(f"{describe(layer.name, layer.layer)}: {error}") from None
    _check_counts(replace(layer, layer=wired))
    if layer.layer.is_loss:
        tops = tops or (f"@{layer.name}",)
    weights = layer.loss_weights or tuple(float(layer.layer.is_loss and index == 0) for index in range(len(tops)))
    propagate_down = layer.propagate_down or (True,) * len(bottoms)
    placement = layer.device, layer.chains
    options = layer.params, training, *placement
    return Node(layer.name, wired, bottoms, tops, weights, propagate_down, *options, bottom_names=layer.bottoms)


def _check_counts(layer: LayerDef) -> None:
    who = describe(layer.name, layer.layer)
    bottoms, tops = len(layer.bottoms), len(layer.tops) or int(layer.layer.is_loss)
    limits.BLOBS.check(bottoms + tops, who)
    for kind, count, (least, most) in (
        ("bottom", bottoms, layer.layer.bottom_count),
        ("top", tops, layer.layer.top_count),
    ):
        if count < least or (most is not None and count > most):
            allowed = least if least == most else f"at least {least}" if most is None else f"{least} to {most}"
            raise DefinitionError(f"{who} has {count} {kind}(s), but takes {allowed}.")
    for option, given, kind, count in (
        ("loss_weight", len(layer.loss_weights), "top", tops),
        ("propagate_down", len(layer.propagate_down), "bottom", bottoms),
    ):
        if given not in (0, count):
            raise DefinitionError(
                f"{who} has {given} {option} value(s) for {count} {kind}(s); give one for each {kind}, or none."
            )


def _check_top(layer: LayerDef, top: str, earlier_writer: str | None) -> None:
    if earlier_writer is None:
        return
    who = describe(layer.name, layer.layer)
    if earlier_writer == layer.name:
        raise DefinitionError(f'{who} names the top "{top}" twice; give each top its own name.')
    if top not in layer.bottoms:
        raise DefinitionError(
            f'{who} writes the top "{top}", which layer "{earlier_writer}" already wrote. '
            "Only a layer that reads a blob may rewrite it; rename one of the two."
        )
    if isinstance(layer.layer, Split):
        raise DefinitionError(f'{who} cannot work in place; give the top "{top}" a name of its own.')


def _unknown_bottom(reader: LayerDef, bottom: str, layers: Sequence[LayerDef], net: NetDef) -> DefinitionError:
    def writer_among(candidates: Sequence[LayerDef]) -> str | None:
        return next((layer.name for layer in candidates if bottom in layer.tops and bottom not in layer.bottoms), None)

    start = f'{describe(reader.name, reader.layer)} reads the bottom "{bottom}", '
    if (later := writer_among(layers)) is not None:
        return DefinitionError(
            f'{start}which layer "{later}" defines later. Reorder the layers so that "{later}" comes first.'
        )
    if (absent := writer_among(net.layers)) is not None:
        state = f"phase {net.state.phase}, level {net.state.level}, stages {list(net.state.stages)}"
        return DefinitionError(
            f'{start}but the rules of layer "{absent}", which writes it, leave it out in {state}. '
            "Load the net in another state, or give both layers the same rules."
        )
    known = [top for layer in layers for top in layer.tops if top != bottom]
    return DefinitionError(f"{start}which no layer writes.{suggest(bottom, known)}")
