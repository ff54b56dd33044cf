"""Rename a net's layers, blobs and parameters so that it can stand inside another net."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from torchdag.layers import InitialState, Input, Unroll
from torchdag.layers.composite import Composite
from torchdag.layers.definition import LayerDef, ParamSpec


def relocated(
    layers: Sequence[LayerDef], connected: Mapping[str, str], blob: Callable[[str], str], layer: Callable[[str], str]
) -> Iterator[LayerDef]:
    """The layers under new names, reading the `connected` blobs in place of those inputs."""
    current = dict(connected)  # until a layer rewrites one in place, which must not touch the outer net's blob
    for definition in layers:
        if isinstance(definition.layer, Input):
            shapes = dict(zip(definition.tops, definition.layer.top_shapes((), len(definition.tops)), strict=True))
            if left := tuple(top for top in definition.tops if top not in connected):
                declared = Input(shape=tuple(shapes[top] for top in left))
                yield replace(
                    definition,
                    name=layer(definition.name),
                    layer=declared,
                    tops=tuple(map(blob, left)),
                    loss_weights=(),
                )
        elif not (isinstance(definition.layer, InitialState) and definition.tops[0] in connected):
            bottoms = tuple(current.get(bottom) or blob(bottom) for bottom in definition.bottoms)
            current = {name: outer for name, outer in current.items() if name not in definition.tops}
            yield replace(
                definition, name=layer(definition.name), bottoms=bottoms, tops=tuple(map(blob, definition.tops))
            )


def with_own_params(definition: LayerDef, prefix: str) -> LayerDef:
    """Put a prefix before the other names that parameters go by: shared ones, and those of the layers in a step."""
    specs = tuple(replace(spec, name=spec.name and prefix + spec.name) for spec in definition.params)
    if isinstance(definition.layer, Composite):
        return replace(definition, layer=definition.layer.with_prefix(prefix), params=specs)
    if not isinstance(loop := definition.layer, Unroll):
        return replace(definition, params=specs)
    step = [
        replace(with_own_params(inner, prefix), name=prefix + (inner.name or inner.layer.type))
        for inner in loop.step.layers
    ]
    # A value with no name of its own goes by its layer's.
    summed = tuple(name.replace("@", f"@{prefix}", 1) for name in loop.summed)
    return replace(definition, layer=replace(loop, step=replace(loop.step, layers=tuple(step)), summed=summed))


def with_named_params(definition: LayerDef, counts: Mapping[str, int]) -> LayerDef:
    """Name the parameters of a layer in `counts`, so that a layer of another name can share them."""
    specs = definition.params + (ParamSpec(),) * (counts.get(definition.name, 0) - len(definition.params))
    named = (replace(spec, name=spec.name or f"{definition.name}/{index}") for index, spec in enumerate(specs))
    return replace(definition, params=tuple(named)) if definition.name in counts else definition
