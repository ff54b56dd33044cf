"""Keep the layers whose rules admit the net's phase, stages and level, and give each its own name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdag.errors import DefinitionError
from torchdag.graph.node import describe
from torchdag.layers.definition import LayerDef, Rule, State


def filter_layers(layers: Sequence[LayerDef], state: State) -> list[LayerDef]:
    return [layer for layer in layers if _is_included(layer, state)]


def _is_included(layer: LayerDef, state: State) -> bool:
    if layer.include and layer.exclude:
        raise DefinitionError(
            f"{describe(layer.name, layer.layer)} has both include and exclude rules; give only one kind."
        )
    if layer.include:
        return any(_holds(rule, state) for rule in layer.include)
    return not any(_holds(rule, state) for rule in layer.exclude)


def _holds(rule: Rule, state: State) -> bool:
    return (
        rule.phase in (None, state.phase)
        and (rule.min_level is None or state.level >= rule.min_level)
        and (rule.max_level is None or state.level <= rule.max_level)
        and all(stage in state.stages for stage in rule.stages)
        and not any(stage in state.stages for stage in rule.not_stages)
    )


def name_uniquely(layers: Sequence[LayerDef]) -> list[LayerDef]:
    """Parameters are found by layer name, so each layer needs its own. A missing one is the type."""
    names = unique_names([layer.name or layer.layer.type for layer in layers])
    return [
        layer if name == layer.name else replace(layer, name=name) for layer, name in zip(layers, names, strict=True)
    ]


def unique_names(stems: Sequence[str]) -> Iterator[str]:
    """A name for each stem. A repeated one gets the next free one of `#2`, `#3` and so on."""
    written = set(stems)
    seen: Counter[str] = Counter()
    for stem in stems:
        name = stem
        seen[stem] += 1
        if seen[stem] > 1:
            while (name := f"{stem}#{seen[stem]}") in written:
                seen[stem] += 1
        yield name
