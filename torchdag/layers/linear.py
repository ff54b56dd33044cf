"""Layers that multiply by a weight matrix, or look up its rows."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.layers.base import Context, Layer, Param, Shape, canonical_axis
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.options import check_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import reshaped


@register_layer
class InnerProduct(Layer):
    """A fully connected layer over all axes from `axis` on.

    The weights are (num_output, inputs), or (inputs, num_output) with `transpose`.
    """

    num_output: int
    bias_term: bool = True
    weight_filler: Filler = Filler("xavier")
    bias_filler: Filler = Filler()
    axis: int = 1
    transpose: bool = False

    def __post_init__(self) -> None:
        check_ints(self, "num_output", least=1)
        check_ints(self, "axis")
        check_fillers(self, "weight_filler", "bias_filler")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [(*bottoms[0][: canonical_axis(self.axis, bottoms[0])], self.num_output)]

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        inputs = prod(bottoms[0][self.axis :])
        weight = Param((inputs, self.num_output) if self.transpose else (self.num_output, inputs), self.weight_filler)
        return [weight, Param((self.num_output,), self.bias_filler)] if self.bias_term else [weight]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        rows = reshaped(bottom, (prod(bottom.shape[: self.axis]), prod(bottom.shape[self.axis :])))
        ctx.save(rows)
        weight = ctx.params[0] if self.transpose else ctx.params[0].t()
        top = torch.addmm(ctx.params[1], rows, weight) if self.bias_term else torch.mm(rows, weight)
        return reshaped(top, ctx.top_shapes[0])

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor | None:
        (rows,) = ctx.saved
        diff_rows = reshaped(top_diff, (prod(top_diff.shape[:-1]), self.num_output))
        if (weight_diff := ctx.param_diffs[0]) is not None:
            left, right = (rows, diff_rows) if self.transpose else (diff_rows, rows)
            weight_diff.addmm_(left.t(), right)
        if self.bias_term and (bias_diff := ctx.param_diffs[1]) is not None:
            bias_diff.add_(diff_rows.sum(0))
        if not ctx.needs_diff[0]:
            return None
        weight = ctx.params[0].t() if self.transpose else ctx.params[0]
        return reshaped(torch.mm(diff_rows, weight), ctx.bottom_shapes[0])


@register_layer
class Embed(Layer):
    """Replaces each index by its row of an (input_dim, num_output) table."""

    num_output: int
    input_dim: int
    bias_term: bool = True
    weight_filler: Filler = Filler("gaussian")
    bias_filler: Filler = Filler()

    index_bottoms = (0,)

    def __post_init__(self) -> None:
        check_ints(self, "num_output", "input_dim", least=1)
        check_fillers(self, "weight_filler", "bias_filler")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [(*bottoms[0], self.num_output)]

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        table = Param((self.input_dim, self.num_output), self.weight_filler)
        return [table, Param((self.num_output,), self.bias_filler)] if self.bias_term else [table]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        index = reshaped(kernels.indices(bottom, self.input_dim), (bottom.numel(),))
        ctx.save(index)
        rows = ctx.params[0].index_select(0, index)
        return reshaped(rows + ctx.params[1] if self.bias_term else rows, ctx.top_shapes[0])

    def backward(self, ctx: Context, top_diff: Tensor) -> None:
        (index,) = ctx.saved
        diff_rows = reshaped(top_diff, (prod(ctx.bottom_shapes[0]), self.num_output))
        if (table_diff := ctx.param_diffs[0]) is not None:
            table_diff.index_add_(0, index, diff_rows)
        if self.bias_term and (bias_diff := ctx.param_diffs[1]) is not None:
            bias_diff.add_(diff_rows.sum(0))
