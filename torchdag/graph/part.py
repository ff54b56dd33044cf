"""The part of a definition that lies between the blobs which a caller will feed and those which they want.

This comes before wiring, and looks only at names, so the layers that it leaves out need not be known or valid.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from torchdag.errors import DefinitionError, suggest
from torchdag.graph.filtering import filter_layers, name_uniquely
from torchdag.layers import Input, Shape
from torchdag.layers.definition import LayerDef, NetDef


def take_part(net: NetDef, outputs: Sequence[str], shapes: Mapping[str, Shape]) -> NetDef:
    """The layers of the net's state that `outputs` need, or without those, all that can still be computed."""
    # Names come first, so that `conv#2` finds its weights even if `conv` is left out.
    layers = [replace(layer, include=(), exclude=()) for layer in name_uniquely(filter_layers(net.layers, net.state))]
    blobs = [top for layer in layers for top in layer.tops]
    for name in (*outputs, *shapes):
        if name not in blobs:
            raise DefinitionError(f'The {net.state.phase} net has no blob "{name}".{suggest(name, blobs)}')
    sources = {top for layer in layers if not layer.bottoms for top in layer.tops}
    if not outputs and (inner := [name for name in shapes if name not in sources]):
        raise DefinitionError(f'"{inner[0]}" lies inside the net. To start there, name the outputs too.')
    layers, lost = _fed_at(layers, shapes)
    for name in outputs:
        if name in lost:
            raise DefinitionError(
                f'"{name}" needs "{lost[name]}", whose layer an input has replaced. Give a shape for that blob too.'
            )
    return replace(net, layers=tuple(_needed_for(layers, outputs) if outputs else layers))


def _fed_at(layers: Sequence[LayerDef], shapes: Mapping[str, Shape]) -> tuple[list[LayerDef], dict[str, str]]:
    """The layers with inputs in place of the blobs in `shapes`; and each blob that this loses, with the cause."""
    # As in a feed, a name means the net's source of that blob if it has one, and otherwise its last writer.
    replaced = {top: layer for layer in layers for top in layer.tops if top in shapes}
    replaced |= {top: layer for layer in layers for top in layer.tops if top in shapes and not layer.bottoms}
    kept: list[LayerDef] = []
    lost: dict[str, str] = {}
    for layer in layers:
        fed = {top: shapes[top] for top in layer.tops if replaced.get(top) is layer}
        if fed and isinstance(layer.layer, Input):
            kept.append(_input(layer, _declared(layer) | fed))
        elif fed:
            kept = _apart_from(kept, fed)
            kept.append(_input(layer, fed))
            lost = {blob: cause for blob, cause in lost.items() if blob not in fed}
            lost.update((top, top) for top in layer.tops if top not in fed)
        elif causes := [lost[bottom] for bottom in layer.bottoms if bottom in lost]:
            lost.update(dict.fromkeys(layer.tops, causes[0]))
        else:
            kept.append(layer)
    return kept, lost


def _apart_from(layers: Sequence[LayerDef], blobs: Collection[str]) -> list[LayerDef]:
    """The layers with other names for their values of these blobs, which an Input cannot write in place."""

    def renamed(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(f"{name}@replaced" if name in blobs else name for name in names)

    return [replace(layer, bottoms=renamed(layer.bottoms), tops=renamed(layer.tops)) for layer in layers]


def _needed_for(layers: Sequence[LayerDef], outputs: Sequence[str]) -> list[LayerDef]:
    needed, kept = set(outputs), []
    for layer in reversed(layers):
        if needed.isdisjoint(layer.tops):
            continue
        if isinstance(layer.layer, Input):
            kept.append(_input(layer, {top: shape for top, shape in _declared(layer).items() if top in needed}))
        else:
            kept.append(layer)
        needed.update(layer.bottoms)
    return kept[::-1]


def _declared(layer: LayerDef) -> dict[str, Shape | None]:
    """An Input's shape for each top."""
    assert isinstance(layer.layer, Input)
    if not layer.layer.shape:
        return dict.fromkeys(layer.tops)
    return dict(zip(layer.tops, layer.layer.top_shapes((), len(layer.tops)), strict=True))


def _input(layer: LayerDef, shapes: Mapping[str, Shape | None]) -> LayerDef:
    """An Input in the layer's place."""
    given = tuple(shape for shape in shapes.values() if shape is not None)
    if given and (missing := [top for top, shape in shapes.items() if shape is None]):
        raise DefinitionError(f'The input "{missing[0]}" has no shape either. Give one for it too.')
    weights = dict(zip(layer.tops, layer.loss_weights, strict=False))
    loss_weights = tuple(weights.get(top, 0.0) for top in shapes) if weights else ()
    return LayerDef(layer.name, Input(shape=given), tops=tuple(shapes), loss_weights=loss_weights)
