"""The layers that ports of YOLO took from Darknet."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag.layers.activations import softplus
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.options import check_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten, widened


@register_layer
class Mish(Layer):
    """x * tanh(log(1 + exp(x)))."""

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        ctx.save(bottom)
        return bottom * torch.tanh(softplus(bottom))

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        bottom = widened(ctx.saved[0])
        gate = torch.tanh(softplus(bottom))
        return top_diff * (gate + aten.tanh_backward(bottom * torch.sigmoid(bottom), gate))


@register_layer
class Reorg(Layer):
    """Trades `stride` by `stride` places for as many channels, or with `reverse` the other way.

    Only `reverse` is the usual depth-to-space. Without it, Darknet reads the bottom's memory as if it had the shape
    that `reverse` would give, and trained weights rely on that order.
    """

    stride: int
    reverse: bool = False

    moves_data = True

    def __post_init__(self) -> None:
        check_ints(self, "stride", least=1)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(len(bottoms[0]) == 4, "it needs images with 4 axes.")
        (batch, channels, height, width), stride = bottoms[0], self.stride
        require(channels % stride**2 == 0, f"the square of stride {stride} does not divide the {channels} channels.")
        if self.reverse:
            return [(batch, channels // stride**2, height * stride, width * stride)]
        require(height % stride == 0 and width % stride == 0, f"stride {stride} must divide the height and the width.")
        return [(batch, channels * stride**2, height // stride, width // stride)]

    def shuffle(self, bottom: Shape, to_space: bool) -> tuple[Shape, Shape]:
        """The six axes to see a blob as, and their new order."""
        (batch, channels, height, width), stride = bottom, self.stride
        if to_space:
            return (batch, stride, stride, channels // stride**2, height, width), (0, 3, 4, 1, 5, 2)
        return (batch, channels // stride**2, height, stride, width, stride), (0, 3, 5, 1, 2, 4)

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        shape, order = self.shuffle(ctx.bottom_shapes[0], to_space=self.reverse)
        return bottom.reshape(shape).permute(order).reshape(ctx.top_shapes[0])

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        shape, order = self.shuffle(ctx.bottom_shapes[0], to_space=not self.reverse)
        return top_diff.reshape(shape).permute(order).reshape(ctx.bottom_shapes[0])
