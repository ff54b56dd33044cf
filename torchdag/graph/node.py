"""The one record that the graph passes work on."""

from __future__ import annotations

from dataclasses import dataclass

from torchdag.layers import Input
from torchdag.layers.base import Layer
from torchdag.layers.definition import ParamSpec


@dataclass(frozen=True, eq=False)
class Node:
    """A layer wired to values. Unlike a blob name, a value is written once."""

    name: str
    layer: Layer
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    loss_weights: tuple[float, ...]  # one for each top
    propagate_down: tuple[bool, ...]  # one for each bottom
    param_specs: tuple[ParamSpec, ...] = ()
    training: bool = False

    @property
    def is_input(self) -> bool:
        return isinstance(self.layer, Input)

    def __str__(self) -> str:
        return describe(self.name, self.layer)


def describe(name: str, layer: Layer) -> str:
    return f'Layer "{name}" ({layer.type})'
