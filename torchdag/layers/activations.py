"""Activation functions, Dropout and Softmax. Each top has its bottom's shape."""

from __future__ import annotations

from collections.abc import Sequence
from math import copysign, inf

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.layers.base import Context, Layer, Param, Shape, canonical_axis, require
from torchdag.layers.broadcasting import broadcast_shape
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.options import check_floats, check_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten, reshaped, scaled, summed_to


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
class PReLU(Layer):
    """A ReLU whose negative slope is learned, for each channel or for all. It starts at 0.25 without a `filler`."""

    filler: Filler | None = None
    channel_shared: bool = False

    option_blocks = ("prelu_param",)

    def __post_init__(self) -> None:
        if self.filler is not None:
            check_fillers(self, "filler")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(len(bottoms[0]) >= 2, "the bottom needs a batch axis and a channel axis.")
        return [bottoms[0]]

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        return [Param(() if self.channel_shared else (bottoms[0][1],), self.filler or Filler(value=0.25))]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        ctx.save(bottom)
        return aten._prelu_kernel(bottom, self._slopes(ctx))

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (bottom,), slopes = ctx.saved, self._slopes(ctx)
        if (slope_diff := ctx.param_diffs[0]) is not None:
            slope_diff.add_(reshaped(summed_to(top_diff * bottom.clamp_max(0), slopes.shape), slope_diff.shape))
        return torch.where(bottom > 0, top_diff, top_diff * slopes)

    def _slopes(self, ctx: Context) -> Tensor:
        return reshaped(ctx.params[0], (ctx.params[0].numel(), *[1] * (len(ctx.bottom_shapes[0]) - 2)))


@register_layer
class ELU(Layer):
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""

    alpha: float = 1.0

    def __post_init__(self) -> None:
        check_floats(self, "alpha")

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        ctx.save(bottom)
        return aten.elu(bottom, self.alpha)

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (bottom,) = ctx.saved
        # The slope is also top + alpha, but that sum loses its digits as the top nears -alpha.
        return torch.where(bottom > 0, top_diff, top_diff * scaled(bottom.exp(), self.alpha))


@register_layer
class BNLL(Layer):
    """log(1 + exp(x)), also called softplus."""

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        ctx.save(bottom)
        return softplus(bottom)

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (bottom,) = ctx.saved
        return top_diff * torch.sigmoid(bottom)


@register_layer
class Swish(Layer):
    """x * sigmoid(beta * x)."""

    beta: float = 1.0

    def __post_init__(self) -> None:
        check_floats(self, "beta")

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        ctx.save(bottom)
        return bottom * torch.sigmoid(scaled(bottom, self.beta))

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (bottom,) = ctx.saved
        gate = torch.sigmoid(scaled(bottom, self.beta))
        return top_diff * torch.add(gate, aten.sigmoid_backward(bottom, gate), alpha=self.beta)


@register_layer
class Clip(Layer):
    """x, held from `min` to `max`. The diff passes within these bounds and on them."""

    min: float
    max: float

    def __post_init__(self) -> None:
        check_floats(self, "min", "max")
        require(self.min <= self.max, f"min ({self.min}) must not exceed max ({self.max}).")

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        ctx.save(bottom)
        return self._clipped(bottom)

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (bottom,) = ctx.saved
        return top_diff.masked_fill(self._clipped(bottom) != bottom, 0)

    def _clipped(self, blob: Tensor) -> Tensor:
        largest = torch.finfo(blob.dtype).max  # torch refuses a finite bound beyond it
        low, high = (bound if abs(bound) <= largest else copysign(inf, bound) for bound in (self.min, self.max))
        return blob.clamp(low, high)


@register_layer
class Threshold(Layer):
    """1 where x is above `threshold`, and 0 elsewhere."""

    threshold: float = 0.0

    def __post_init__(self) -> None:
        check_floats(self, "threshold")

    def differentiable(self, bottom: int) -> bool:
        return False

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        return (bottom > self.threshold).to(ctx.dtype)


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
    """In training, zeroes each element with probability `dropout_ratio` and scales the rest to keep the mean.

    Without `scale_train`, an option of the Faster R-CNN fork, testing scales down to that mean instead.
    With Bayesian SegNet's `sample_weights_test`, it drops in testing too.
    """

    dropout_ratio: float = 0.5
    scale_train: bool = True
    sample_weights_test: bool = False

    random = True

    def __post_init__(self) -> None:
        check_floats(self, "dropout_ratio")
        require(0 <= self.dropout_ratio < 1, f"dropout_ratio must be at least 0 and below 1, not {self.dropout_ratio}.")

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        drops = (ctx.training or self.sample_weights_test) and self.dropout_ratio > 0
        ctx.save(ctx.uniform(ctx.bottom_shapes[0]) >= self.dropout_ratio if drops else None)
        return self._thinned(ctx, bottom)

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        return self._thinned(ctx, top_diff)

    def _thinned(self, ctx: Context, blob: Tensor) -> Tensor:
        (kept,), share = ctx.saved, 1 - self.dropout_ratio
        if kept is None:
            return blob if self.scale_train else scaled(blob, share)
        return blob * kept * (1 / share) if self.scale_train else blob * kept


@register_layer
class Softmax(Layer):
    """exp(x), normalised to sum to 1 along an axis.

    A second bottom is a mask that broadcasts to the first. Where it is 0, the top and the diff are 0. A mask that is
    meant to be added is refused: it cannot be told from this kind in a batch in which it hides nothing.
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
        masked = None if mask is None else kernels.masked_places(mask)
        # The second fill clears the NaNs of a row that is masked throughout.
        top = _filled(torch.softmax(_filled(bottom, masked, -inf), self.axis), masked, 0)
        ctx.save(top, masked)
        return top

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor | Sequence[Tensor | None]:
        top, masked = ctx.saved
        # A top of 0 does not stop an infinite diff, such as that of its logarithm, from spreading over the row.
        diff = aten._softmax_backward_data(_filled(top_diff, masked, 0), top, self.axis, ctx.dtype)
        return diff if masked is None else (_filled(diff, masked, 0), None)


def softplus(blob: Tensor) -> Tensor:
    return aten.softplus(blob, 1, 40)  # above 40 the result is x itself, even in float64


def _filled(blob: Tensor, places: Tensor | None, value: float) -> Tensor:
    return blob if places is None else blob.masked_fill(places, value)
