"""Layers that normalise by statistics of the batch, of each sample, or of each element's neighbours."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Literal

import torch
from torch import Tensor

from torchdag import limits
from torchdag.layers.base import Context, Layer, Param, Shape, canonical_axis, require
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.options import check_choice, check_floats, check_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten, reshaped, scaled, wide_dtype, widened

NormRegion = Literal["ACROSS_CHANNELS", "WITHIN_CHANNEL"]


class ChannelNorm(Layer):
    """Normalises each channel, and may then apply a gain and a bias. Subclasses differ in the statistics they keep."""

    option_blocks = ()

    def uses_batch(self, training: bool) -> bool:
        """Whether it normalises by the batch's own statistics."""
        raise NotImplementedError

    def stored(self, params: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
        """The mean and the variance to use otherwise; None to leave the channels as they are."""
        raise NotImplementedError

    def remember(self, params: Sequence[Tensor], mean: Tensor, variance: Tensor, samples: int) -> None:
        """Takes a batch's mean and unbiased variance, over so many samples, into the statistics."""
        raise NotImplementedError

    @property
    def epsilon(self) -> float:
        """What is added to the variance."""
        raise NotImplementedError

    @property
    def gain_index(self) -> int | None:
        """Which parameter is the gain, if any. The next is the bias."""
        raise NotImplementedError

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(bottoms[0], "the bottom needs a batch axis.")
        return [bottoms[0]]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        if bottom.numel() == 0:
            return bottom
        batch, uses_batch, gain = _with_channels(bottom), self.uses_batch(ctx.training), self.gain_index
        if uses_batch:
            # With a momentum of 1, torch's running statistics are the batch's mean and its unbiased variance.
            mean, variance = (batch.new_zeros(batch.shape[1], dtype=wide_dtype(ctx.dtype)) for _ in range(2))
            top, _, inverse_std = torch.native_batch_norm(batch, None, None, mean, variance, True, 1, self.epsilon)
            samples = batch.numel() // batch.shape[1]
            # One sample has no variance.
            self.remember(ctx.params, mean, variance if samples > 1 else torch.zeros_like(variance), samples)
        elif (stored := self.stored([*map(widened, ctx.params)])) is not None:
            mean, variance = stored
            top, _, _ = torch.native_batch_norm(batch, None, None, mean, variance, False, 0, self.epsilon)
            inverse_std = torch.rsqrt(variance + self.epsilon)
        else:
            top, inverse_std = batch, None
        ctx.save(inverse_std, top if uses_batch or gain is not None else None)
        if gain is not None:
            top = torch.addcmul(_spread(ctx.params[gain + 1], top), top, _spread(ctx.params[gain], top))
        return reshaped(top, ctx.top_shapes[0])

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        if top_diff.numel() == 0:
            return top_diff
        diff, (inverse_std, normalised) = _with_channels(top_diff), ctx.saved
        if (gain := self.gain_index) is not None:
            other_axes = [0, *range(2, diff.dim())]
            if (gain_diff := ctx.param_diffs[gain]) is not None:
                gain_diff.add_(reshaped((diff * normalised).sum(other_axes), gain_diff.shape))
            if (bias_diff := ctx.param_diffs[gain + 1]) is not None:
                bias_diff.add_(reshaped(diff.sum(other_axes), bias_diff.shape))
            diff = diff * _spread(ctx.params[gain], diff)
        if self.uses_batch(ctx.training):
            # A gain needs the normalised blob anyway, so that stands in for the bottom: with a mean of 0, a deviation
            # of 1, and the real inverse deviation as the gain.
            zeros, ones = inverse_std.new_zeros(inverse_std.shape), inverse_std.new_ones(inverse_std.shape)
            diff, _, _ = aten.native_batch_norm_backward(
                diff, normalised, inverse_std, None, None, zeros, ones, True, self.epsilon, [True, False, False]
            )
        elif inverse_std is not None:
            diff = diff * _spread(inverse_std, diff)
        return reshaped(diff, ctx.bottom_shapes[0])


@register_layer
class BatchNorm(ChannelNorm):
    """Gives each channel a mean of 0 and a variance of 1. A Scale after it adds the learned factor and bias.

    Its three statistics are decaying sums of the batches' means, of their variances, and of ones. The third divides
    the other two. Without `use_global_stats` they are updated in training and used in testing.

    `scale_bias`, `scale_filler` or `bias_filler` makes it NVCaffe's, which has the factor and the bias as two more
    parameters. Its mean and variance are moving averages, which testing always uses, and the third statistic plays no
    part. Intel Caffe's `filler` changes nothing, as with that fork's plain engine.
    """

    use_global_stats: bool | None = None
    moving_average_fraction: float = 0.999
    eps: float = 1e-5
    scale_bias: bool = False
    scale_filler: Filler | None = None
    bias_filler: Filler | None = None
    filler: Filler | None = None

    def __post_init__(self) -> None:
        check_floats(self, "moving_average_fraction", "eps")
        fillers = ("scale_filler", "bias_filler", "filler")
        check_fillers(self, *(name for name in fillers if getattr(self, name) is not None))
        require(
            not (self.filler and self.is_nvcaffes),
            "with filler it is Intel Caffe's, whose own factor and bias are not supported; put a Scale after it.",
        )
        require(self.eps >= 0, f"eps must not be negative, but is {self.eps}.")

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        # Deploy files have values such as 999.982, which do no harm until training makes the statistics overflow.
        if ctx.training and self.uses_batch(ctx.training):
            fraction = self.moving_average_fraction
            require(0 <= fraction <= 1, f"to train, moving_average_fraction must be from 0 to 1, not {fraction}.")
        return super().forward(ctx, bottom)

    @property
    def is_nvcaffes(self) -> bool:
        return bool(self.scale_bias or self.scale_filler or self.bias_filler)

    @property
    def gain_index(self) -> int | None:
        return 3 if self.is_nvcaffes else None

    @property
    def epsilon(self) -> float:
        return max(self.eps, 1e-5) if self.is_nvcaffes else self.eps  # the least that cuDNN took

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        shape = bottoms[0][1:2] or (1,)
        per_channel = Param(shape, learned=False)
        if not self.is_nvcaffes:
            return [per_channel, per_channel, Param((1,), learned=False)]
        gain, bias = Param(shape, self.scale_filler or Filler(value=1)), Param(shape, self.bias_filler or Filler())
        return [per_channel, per_channel, Param((1,), Filler(value=1), learned=False), gain, bias]

    def uses_batch(self, training: bool) -> bool:
        if self.is_nvcaffes or self.use_global_stats is None:
            return training and not self.use_global_stats
        return not self.use_global_stats

    def stored(self, params: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        if self.is_nvcaffes:
            return params[0], params[1]
        mean_sum, variance_sum, weight = params
        share = weight.reciprocal().masked_fill(weight == 0, 0)
        return mean_sum * share, variance_sum * share

    def remember(self, params: Sequence[Tensor], mean: Tensor, variance: Tensor, samples: int) -> None:
        if self.is_nvcaffes:
            is_first = params[1] == 0  # the first batch replaces the zeros that the averages start as
            for average, new in zip(params, (mean, variance), strict=False):
                average.copy_(torch.where(is_first, new, new + (average - new) * self.moving_average_fraction))
            return
        for total in params:
            total.mul_(self.moving_average_fraction)
        mean_sum, variance_sum, weight = params
        mean_sum.add_(mean)
        variance_sum.add_(variance)
        weight.add_(1)


def _spread(per_channel: Tensor, blob: Tensor) -> Tensor:
    return reshaped(per_channel, (per_channel.numel(), *[1] * (blob.dim() - 2)))


def _with_channels(blob: Tensor) -> Tensor:
    return blob.unsqueeze(1) if blob.dim() == 1 else blob


@register_layer
class LayerNorm(Layer):
    """Gives the axes from `axis` on a mean of 0 and a variance of 1, then applies a gain and a bias of their shape."""

    axis: int = -1
    eps: float = 1e-5
    scale_term: bool = True
    bias_term: bool = True

    def __post_init__(self) -> None:
        check_ints(self, "axis")
        check_floats(self, "eps")
        require(self.eps >= 0, f"eps must not be negative, but is {self.eps}.")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        axis = canonical_axis(self.axis, bottoms[0])
        require(0 not in bottoms[0][axis:], f"the axes from axis {axis} on are empty, so they have no mean.")
        return [bottoms[0]]

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        shape = bottoms[0][self.axis :]
        gain = [Param(shape, Filler(value=1))] if self.scale_term else []
        return [*gain, Param(shape)] if self.bias_term else gain

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        rows = self._rows(bottom)
        normalised, _, inverse_std = aten.native_layer_norm(rows, rows.shape[1:], None, None, self.eps)
        ctx.save(normalised, inverse_std)
        top = reshaped(normalised, ctx.top_shapes[0])
        if self.scale_term and self.bias_term:
            return torch.addcmul(ctx.params[1], top, ctx.params[0])
        if self.scale_term:
            return top * ctx.params[0]
        return top + ctx.params[0] if self.bias_term else top

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor | None:
        normalised, inverse_std = ctx.saved
        diff = self._rows(top_diff)
        if self.scale_term and (gain_diff := ctx.param_diffs[0]) is not None:
            gain_diff.add_(reshaped((diff * normalised).sum(0), gain_diff.shape))
        if self.bias_term and (bias_diff := ctx.param_diffs[-1]) is not None:
            bias_diff.add_(reshaped(diff.sum(0), bias_diff.shape))
        if not ctx.needs_diff[0]:
            return None
        if self.scale_term:
            diff = diff * ctx.params[0].flatten()
        # As in BatchNorm, the normalised rows stand in for the bottom, with a mean of 0 and a deviation of 1.
        zeros, ones = inverse_std.new_zeros(inverse_std.shape), inverse_std.new_ones(inverse_std.shape)
        diff, _, _ = aten.native_layer_norm_backward(
            diff * inverse_std, normalised, diff.shape[1:], zeros, ones, None, None, [True, False, False]
        )
        return reshaped(diff, ctx.bottom_shapes[0])

    def _rows(self, blob: Tensor) -> Tensor:
        """(rows, features), widened because the CPU kernel rounds its statistics to the dtype of its input."""
        return reshaped(widened(blob), (prod(blob.shape[: self.axis]), prod(blob.shape[self.axis :])))


@register_layer
class MVN(Layer):
    """(x - mean) / (standard deviation + eps), over each channel of each item, or over the whole item.

    As in Caffe, axes of size 1 are added to a top that would have fewer than 4.
    """

    normalize_variance: bool = True
    across_channels: bool = False
    eps: float = 1e-9

    def __post_init__(self) -> None:
        check_floats(self, "eps")
        require(self.eps >= 0, f"eps must not be negative, but is {self.eps}.")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [(*bottoms[0], *[1] * (4 - len(bottoms[0])))]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        wide = reshaped(widened(bottom), ctx.top_shapes[0])
        centred = wide - self._mean(wide)
        if not self.normalize_variance:
            return centred
        deviation = self._mean(centred * centred).sqrt()
        top = centred / (deviation + self.eps)
        ctx.save(top, deviation)
        return top

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        wide = widened(top_diff)
        diff = wide - self._mean(wide)
        if self.normalize_variance:
            top, deviation = ctx.saved
            slope = (self._mean(wide * top) / deviation).masked_fill(deviation == 0, 0)
            diff = diff / (deviation + self.eps) - top * slope
        return reshaped(diff, ctx.bottom_shapes[0])

    def _mean(self, blob: Tensor) -> Tensor:
        return blob.mean(list(range(1 if self.across_channels else 2, blob.dim())), keepdim=True)


@register_layer
class LRN(Layer):
    """x / (k + alpha * the mean of the squares in a window around x) ** beta, over (N, C, H, W).

    The window is `local_size` channels, or a square of that side within a channel, where Caffe takes `k` to be 1.
    """

    local_size: int = 5
    alpha: float = 1.0
    beta: float = 0.75
    norm_region: NormRegion = "ACROSS_CHANNELS"
    k: float = 1.0

    def __post_init__(self) -> None:
        check_choice("norm_region", self.norm_region, NormRegion)
        check_ints(self, "local_size", least=1)
        check_floats(self, "alpha", "beta", "k")
        limits.WINDOW.check(self.local_size, "local_size")
        require(self.local_size % 2 == 1, f"local_size must be odd, not {self.local_size}.")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shape = bottoms[0]
        require(len(shape) == 4, f"the bottom must have the 4 axes (N, C, H, W), not {len(shape)}.")
        require(0 not in shape[1:], "only the batch axis of the bottom may be empty.")
        return [shape]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        wide = widened(bottom)  # Squares of ordinary activations overflow float16.
        base = self._window_mean(wide * wide, self.alpha) + (self.k if self.norm_region == "ACROSS_CHANNELS" else 1)
        ctx.save(bottom, base)
        return (wide * self._damping(base)).to(ctx.dtype)

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        bottom, base = ctx.saved
        direct = self._damping(base) * top_diff
        # Windows are symmetric: the elements whose base holds x are those in x's own window.
        through_base = self._window_mean(direct * bottom / base, -2 * self.alpha * self.beta)
        return (direct + through_base * bottom).to(ctx.dtype)

    def _damping(self, base: Tensor) -> Tensor:
        if self.beta == 0.75:  # The usual value, for which two roots are much faster than a power.
            root = base.rsqrt()
            return root * root.sqrt()
        return base.pow(-self.beta)

    def _window_mean(self, blob: Tensor, factor: float) -> Tensor:
        """`factor` times the mean of each window, in which places outside the blob count as zeros."""
        size = self.local_size
        if self.norm_region == "WITHIN_CHANNEL":
            return scaled(aten.avg_pool2d(blob, (size, size), (1, 1), (size // 2, size // 2), False, True), factor)
        channels = blob.shape[1]
        reach = min(size // 2, channels - 1)
        padded = torch.constant_pad_nd(blob, (0, 0, 0, 0, reach, reach))
        total = reduce(torch.add, (padded.narrow(1, start, channels) for start in range(2 * reach + 1)))
        return scaled(total, factor / size)
