"""Layers that stand for torch code. The runtime traces that code, and runs its ops as a net inside the layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Param, Shape


class Operator(Layer):
    """One of the ops inside a composite layer, as a net's table and picture show it."""

    kind: str
    shapes: tuple[Shape, ...]
    param_shapes: tuple[Shape, ...]

    bottom_count = top_count = (0, None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", self.kind)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return self.shapes

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        return [Param(shape) for shape in self.param_shapes]


class Outline(NamedTuple):
    """What a composite layer comes to for the shapes that a net declares."""

    top_shapes: list[Shape]
    sources: list[frozenset[int]]  # for each top, the bottoms whose numbers it needs
    leads_to: list[frozenset[int]]  # for each top, the other tops that are computed from it
    operators: list[tuple[str, Operator, tuple[str, ...], tuple[str, ...]]]  # each with a name, bottoms and tops
    results: list[str]  # the blob inside that each top is
    learning: frozenset[str]  # the blobs inside whose diffs a parameter needs
    labels: frozenset[int]  # the bottoms of floats that it only turns into whole numbers


class Holding(NamedTuple):
    """One of a composite layer's parameters, as the torch model has it."""

    slot: tuple[str, int]  # the name of the layer that it goes by, and its position there
    name: str  # within its module
    keys: tuple[str, ...]  # in a state dict
    dtype: torch.dtype | None  # if it is not a floating-point one


class Composite(Layer):
    """A layer with no forward or backward of its own."""

    bottom_count, top_count = (0, None), (1, None)
    option_blocks = ()
    random = True

    def outline(self, bottoms: Sequence[Shape], names: Sequence[str]) -> Outline:
        """Inside it, the bottoms go by these names."""
        raise NotImplementedError

    def holdings(self) -> Sequence[Holding]:
        raise NotImplementedError

    def with_prefix(self, prefix: str) -> Composite:
        """The layer with a prefix before the names of its parameters."""
        raise NotImplementedError

    def restricted(self, bottoms: Sequence[bool], tops: Sequence[bool]) -> Composite:
        """The layer with only some of its bottoms and tops."""
        raise NotImplementedError

    def trace(self, ctx: Context, bottoms: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        """What the tracer has captured, and the tensors for its inputs: the bottoms, and then the parameters."""
        raise NotImplementedError
