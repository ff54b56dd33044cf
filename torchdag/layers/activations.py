"""Layers whose top has the bottom's shape, and which have no parameters."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, canonical_axis, require
from torchdag.layers.broadcasting import broadcast_shape
from torchdag.layers.options import check_floats, check_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten


@register_layer
class ReLU(Layer):
    """max(x, 0) + negative_slope * min(x, 0)."""

    negative_slope: float = 0.0

    option_blocks = ("relu_param",)

    def __post_init__(self) -> None:
        check_floats(self, "negative_slope")

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        top = torch.relu(bottom) if self.negative_slope == 0 else aten.leaky_relu(bottom, self.negative_slope)
        # The top tells the bottom's sign unless the slope flips it, and saving it lets the layer run in place.
        ctx.save(top if self.negative_slope >= 0 else bottom)
        return top

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (signed,) = ctx.saved
        if self.negative_slope == 0:
            return aten.threshold_backward(top_diff, signed, 0)
        return aten.leaky_relu_backward(top_diff, signed, self.negative_slope, False)


@register_layer
class Sigmoid(Layer):
    """1 / (1 + exp(-x))."""

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        top = torch.sigmoid(bottom)
        ctx.save(top)
        return top

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (top,) = ctx.saved
        return aten.sigmoid_backward(top_diff, top)


@register_layer
class TanH(Layer):
    """The hyperbolic tangent."""

    option_blocks = ("tanh_param",)

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        top = torch.tanh(bottom)
        ctx.save(top)
        return top

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (top,) = ctx.saved
        return aten.tanh_backward(top_diff, top)


@register_layer
class Dropout(Layer):
    """In training, zeroes each element with probability `dropout_ratio` and scales the rest to keep the mean."""

    dropout_ratio: float = 0.5

    random = True

    def __post_init__(self) -> None:
        check_floats(self, "dropout_ratio")
        require(0 <= self.dropout_ratio < 1, f"dropout_ratio must be at least 0 and below 1, not {self.dropout_ratio}.")

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        if not ctx.training or self.dropout_ratio == 0:
            return bottom
        kept = ctx.uniform(ctx.bottom_shapes[0]) >= self.dropout_ratio
        ctx.save(kept)
        return bottom * kept * (1 / (1 - self.dropout_ratio))

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        if not ctx.training or self.dropout_ratio == 0:
            return top_diff
        (kept,) = ctx.saved
        return top_diff * kept * (1 / (1 - self.dropout_ratio))


@register_layer
class Softmax(Layer):
    """exp(x), normalised to sum to 1 along an axis.

    A second bottom is a mask that broadcasts to the first. Where it is 0, the top and the diff are 0.
    """

    axis: int = 1

    bottom_count = (1, 2)
    index_bottoms = (1,)

    def __post_init__(self) -> None:
        check_ints(self, "axis")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        canonical_axis(self.axis, bottoms[0])
        require(
            broadcast_shape(bottoms, "the scores and the mask") == bottoms[0],
            f"the mask {bottoms[-1]} must broadcast to the scores {bottoms[0]}, but would enlarge them.",
        )
        return [bottoms[0]]

    def forward(self, ctx: Context, bottom: Tensor, mask: Tensor | None = None) -> Tensor:
        masked = None if mask is None else mask == 0
        # The second fill clears the NaNs of a row that is masked throughout.
        top = _filled(torch.softmax(_filled(bottom, masked, -inf), self.axis), masked, 0)
        ctx.save(top, masked)
        return top

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor | Sequence[Tensor | None]:
        top, masked = ctx.saved
        # A top of 0 does not stop an infinite diff, such as that of its logarithm, from spreading over the row.
        diff = aten._softmax_backward_data(_filled(top_diff, masked, 0), top, self.axis, ctx.dtype)
        return diff if masked is None else (_filled(diff, masked, 0), None)


def _filled(blob: Tensor, places: Tensor | None, value: float) -> Tensor:
    return blob if places is None else blob.masked_fill(places, value)
