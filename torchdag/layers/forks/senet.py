"""The gate and shortcut of Squeeze-and-Excitation nets."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import reshaped, summed_to


@register_layer
class Axpy(Layer):
    """(a, x, y) -> a * x + y, where `a` has one factor for each channel of each item."""

    bottom_count = (3, 3)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        a, x, y = bottoms
        require(len(x) >= 2 and x == y, "the second and third bottoms need one shape, (N, C, ...).")
        require(a in (x[:2], _gate_shape(x)), f"the first bottom must be {x[:2]} or {_gate_shape(x)}.")
        return [x]

    def forward(self, ctx: Context, a: Tensor, x: Tensor, y: Tensor) -> Tensor:
        gate = reshaped(a, _gate_shape(x.shape))
        ctx.save(gate, x)
        return torch.addcmul(y, x, gate)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor]:
        gate, x = ctx.saved
        return reshaped(summed_to(top_diff * x, gate.shape), ctx.bottom_shapes[0]), top_diff * gate, top_diff


def _gate_shape(shape: Shape) -> Shape:
    return (*shape[:2], *[1] * (len(shape) - 2))
