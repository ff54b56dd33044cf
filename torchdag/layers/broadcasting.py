"""Layers whose bottoms broadcast against each other by NumPy's rules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import as_terms, summed_to


@register_layer
class Add(Layer):
    """The sum of the bottoms."""

    bottom_count = (2, None)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [broadcast_shape(bottoms, "the shapes")]

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tensor:
        return reduce(torch.add, as_terms(bottoms))

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        return [summed_to(top_diff, shape) if ctx.needs_diff[i] else None for i, shape in enumerate(ctx.bottom_shapes)]


@register_layer
class Multiply(Layer):
    """The product of the bottoms, element by element."""

    bottom_count = (2, None)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [broadcast_shape(bottoms, "the shapes")]

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tensor:
        ctx.save(*bottoms)
        return reduce(torch.mul, bottoms)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        diffs: list[Tensor | None] = []
        for i, shape in enumerate(ctx.bottom_shapes):
            others = ctx.saved[:i] + ctx.saved[i + 1 :]
            diffs.append(summed_to(reduce(torch.mul, others, top_diff), shape) if ctx.needs_diff[i] else None)
        return diffs


@register_layer
class MatMul(Layer):
    """The matrix product over the last two axes of two bottoms, each transposed first if its option says so."""

    transpose_a: bool = False
    transpose_b: bool = False

    option_blocks = ("matmul_param",)
    bottom_count = (2, 2)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        a, b = bottoms
        require(len(a) >= 2 and len(b) >= 2, "each bottom needs at least 2 axes; Reshape can add one to a vector.")
        rows, a_inner = (a[-1], a[-2]) if self.transpose_a else a[-2:]
        b_inner, columns = (b[-1], b[-2]) if self.transpose_b else b[-2:]
        require(
            a_inner == b_inner,
            f"the first factor has {a_inner} columns, but the second has {b_inner} rows; "
            "check transpose_a and transpose_b.",
        )
        return [(*broadcast_shape([a[:-2], b[:-2]], "the leading axes"), rows, columns)]

    def forward(self, ctx: Context, a: Tensor, b: Tensor) -> Tensor:
        left, right = a.mT if self.transpose_a else a, b.mT if self.transpose_b else b
        ctx.save(left, right)
        return torch.matmul(left, right)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        left, right = ctx.saved
        a_factors = (right, top_diff.mT) if self.transpose_a else (top_diff, right.mT)
        b_factors = (top_diff.mT, left) if self.transpose_b else (left.mT, top_diff)
        a_diff = _summed_product(a_factors, ctx.bottom_shapes[0]) if ctx.needs_diff[0] else None
        b_diff = _summed_product(b_factors, ctx.bottom_shapes[1]) if ctx.needs_diff[1] else None
        return a_diff, b_diff


def broadcast_shape(shapes: Sequence[Shape], what: str) -> Shape:
    """The shape to which all of them broadcast. `what` names them in the error."""
    result = []
    for axis, sizes in enumerate(zip_longest(*map(reversed, shapes), fillvalue=1), 1):
        size, *others = [size for size in sizes if size != 1] or [1]
        require(
            all(other == size for other in others),
            f"{what} {' and '.join(map(str, shapes))} do not broadcast: "
            f"on axis {-axis}, the sizes other than 1 must be equal.",
        )
        result.append(size)
    return tuple(reversed(result))


def _summed_product(factors: Sequence[Tensor], shape: Shape) -> Tensor:
    """The product of two factors, summed down to `shape`."""
    left, right = factors
    if len(shape) == 2:  # The whole batch shares this matrix, so one product can sum over the batch too.
        return torch.mm(left.mT.flatten(0, -2).t(), right.flatten(0, -2))
    return summed_to(torch.matmul(left, right), shape)
