"""Layers that pick items or elements by their values, or by those of another bottom."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.layers.base import Context, Layer, Shape, canonical_axis, require
from torchdag.layers.options import check_ints, check_optional_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import holds_indices, reshaped, widened


@register_layer
class ArgMax(Layer):
    """The indices of the `top_k` largest values along `axis`, or without it within each item. A tie goes to the last.

    `out_max_val` gives the values instead along an axis, and both without one.
    """

    top_k: int = 1
    axis: int | None = None
    out_max_val: bool = False

    option_blocks = ("argmax_param",)

    def __post_init__(self) -> None:
        check_ints(self, "top_k", least=1)
        check_optional_ints(self, "axis")

    def search_layout(self, shape: Shape) -> tuple[Shape, int]:
        """The shape in which the bottom is searched, and the axis."""
        if self.axis is not None:
            return shape, canonical_axis(self.axis, shape)
        require(shape, "the bottom needs a batch axis.")
        return (shape[0], prod(shape[1:])), 1

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shape, axis = self.search_layout(bottoms[0])
        require(self.top_k <= shape[axis], f"top_k {self.top_k} exceeds the {shape[axis]} values to choose from.")
        if self.axis is None:
            return [(shape[0], 1 + self.out_max_val, self.top_k, *[1] * (len(bottoms[0]) - 3))]
        return [(*shape[:axis], self.top_k, *shape[axis + 1 :])]

    def differentiable(self, bottom: int) -> bool:
        return self.out_max_val

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        shape, axis = self.search_layout(ctx.bottom_shapes[0])
        backwards = reshaped(bottom, shape).flip(axis)  # torch gives a tie to the first
        if self.top_k == 1:
            values, places = backwards.max(axis, keepdim=True)
        else:
            ordered = backwards.sort(dim=axis, descending=True, stable=True)
            values, places = (part.narrow(axis, 0, self.top_k) for part in ordered)
        places = shape[axis] - 1 - places
        ctx.save(places)
        if self.out_max_val and self.axis is not None:
            return values
        require(
            holds_indices(ctx.dtype, shape[axis]),
            f"{ctx.dtype} cannot hold the indices of {shape[axis]} values; use a wider dtype.",
        )
        top = places.to(ctx.dtype)
        return reshaped(torch.cat([top, values], 1) if self.out_max_val else top, ctx.top_shapes[0])

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (places,) = ctx.saved
        shape, axis = self.search_layout(ctx.bottom_shapes[0])
        values_diff = reshaped(top_diff[:, 1], places.shape) if self.axis is None else top_diff
        return reshaped(top_diff.new_zeros(shape).scatter_(axis, places, values_diff), ctx.bottom_shapes[0])


@register_layer
class BatchReindex(Layer):
    """The first bottom's items in the order that the second lists. One may come several times, or not at all."""

    bottom_count = (2, 2)
    index_bottoms = (1,)
    moves_data = True

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        items, order = bottoms
        require(items, "the first bottom needs a batch axis.")
        require(len(order) == 1, f"the indices must have 1 axis, not {len(order)}; Reshape can flatten them.")
        return [(*order, *items[1:])]

    def forward(self, ctx: Context, items: Tensor, order: Tensor) -> Tensor:
        places = kernels.indices(order, items.shape[0])
        ctx.save(places)
        return items.index_select(0, places)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        (places,) = ctx.saved
        terms = widened(top_diff)
        return terms.new_zeros(ctx.bottom_shapes[0]).index_add_(0, places, terms), None


@register_layer
class Filter(Layer):
    """Keeps, of each bottom but the last, the items for which the last is not 0."""

    bottom_count = (2, None)
    top_count = (1, None)
    index_bottoms = (-1,)
    moves_data = True
    dynamic = True

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        *blobs, selector = bottoms
        require(tops == len(blobs), f"it needs a top for each bottom but the last, so {len(blobs)}, not {tops}.")
        require(selector and prod(selector[1:]) == 1, f"the selector {selector} must hold one value for each item.")
        for shape in blobs:
            require(shape[:1] == selector[:1], f"the bottom {shape} must have the selector's {selector[0]} items.")
        return blobs

    def forward(self, ctx: Context, *bottoms: Tensor) -> Sequence[Tensor]:
        self.top_shapes(ctx.bottom_shapes, len(ctx.top_shapes))  # no plan checks a dynamic layer's bottoms
        kept = bottoms[-1].flatten().nonzero().flatten()
        ctx.save(kept)
        return [bottom.index_select(0, kept) for bottom in bottoms[:-1]]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Sequence[Tensor | None]:
        (kept,) = ctx.saved
        diffs = [
            top_diff.new_zeros(shape).index_copy_(0, kept, top_diff) if needed else None
            for top_diff, shape, needed in zip(top_diffs, ctx.bottom_shapes, ctx.needs_diff, strict=False)
        ]
        return [*diffs, None]
