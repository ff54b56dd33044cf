"""The layers of Fast R-CNN and Faster R-CNN."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.errors import RunError
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.options import check_floats, check_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import reshaped, widened


@register_layer
class ROIPooling(Layer):
    """Cuts each region into `pooled_h` by `pooled_w` bins, and takes each bin's maximum, or 0 outside the map.

    The second bottom has a row for each region: its image's index, then xmin, ymin, xmax and ymax, inclusive.
    """

    pooled_h: int
    pooled_w: int
    spatial_scale: float = 1.0

    option_blocks = ("roi_pooling_param",)
    bottom_count = (2, 2)
    index_bottoms = (1,)
    replayable = False  # the bins' sizes depend on the regions

    def __post_init__(self) -> None:
        check_ints(self, "pooled_h", "pooled_w", least=1)
        check_floats(self, "spatial_scale")
        require(0 < self.spatial_scale < inf, f"spatial_scale must be above 0, not {self.spatial_scale}.")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [(region_count(*bottoms), bottoms[0][1], self.pooled_h, self.pooled_w)]

    def forward(self, ctx: Context, features: Tensor, regions: Tensor) -> Tensor:
        count, channels, *grid = ctx.top_shapes[0]
        pixels = features.permute(0, 2, 3, 1).contiguous().flatten(0, 2)
        firsts, widths, areas = self._bins(regions.reshape(count, 5), features.shape)
        top = pixels.new_zeros(len(firsts), channels)
        winners = torch.full_like(top, len(pixels), dtype=torch.int64)  # past the end, for an empty bin
        for area in areas[areas > 0].unique().tolist():
            bins = torch.nonzero(areas == area)[:, 0]
            within, width = torch.arange(area, device=ctx.device), widths[bins, None]
            members = firsts[bins, None] + within // width * features.shape[3] + within % width
            top[bins], best = pixels[members].max(1)
            winners[bins] = members.gather(1, best)
        ctx.save(winners)
        return top.view(count, *grid, channels).permute(0, 3, 1, 2)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        (winners,) = ctx.saved
        images, channels, height, width = ctx.bottom_shapes[0]
        by_bin = widened(top_diff).permute(0, 2, 3, 1).flatten(0, 2)
        diff = by_bin.new_zeros(images * height * width + 1, channels).scatter_add_(0, winners, by_bin)
        return diff[:-1].view(images, height, width, channels).permute(0, 3, 1, 2), None

    def _bins(self, regions: Tensor, features: Shape) -> Sequence[Tensor]:
        """Each bin's first pixel, counted through the whole batch, its width and its area."""
        images, _, height, width = features
        image, corners = images_and_corners(regions, images, self.spatial_scale)
        # The fork works in float32, whose rounding decides where some bins end.
        corners = rounded(corners.float() * self.spatial_scale)
        top, heights = _spans(corners[:, 1], corners[:, 3], self.pooled_h, height)
        left, widths = _spans(corners[:, 0], corners[:, 2], self.pooled_w, width)
        firsts = (image[:, None] * height + top)[:, :, None] * width + left[:, None]
        areas = heights[:, :, None] * widths[:, None]
        return firsts.flatten(), widths[:, None].expand_as(areas).flatten(), areas.flatten()


def region_count(features: Shape, regions: Shape) -> int:
    require(len(features) == 4, f"the feature map needs 4 axes, not {len(features)}.")
    require(
        prod(regions[1:]) == 5 or regions[-1:] == (5,),
        f"the regions must be rows of 5 numbers (image, xmin, ymin, xmax, ymax), not of shape {regions}.",
    )
    return prod(regions) // 5


def images_and_corners(regions: Tensor, images: int, scale: float) -> tuple[Tensor, Tensor]:
    """The checked columns of (regions, 5). The corners are not yet scaled, but stay finite when they are."""
    image, corners = kernels.indices(regions[:, 0], images), regions[:, 1:]
    if not (corners.float() * scale).isfinite().all():
        raise RunError("A region has a corner that is not finite. Check the layer or the input that gives them.")
    return image, corners


def rounded(values: Tensor) -> Tensor:
    """As in C, where halves go away from zero. torch.round sends them to even."""
    return (values.double() + 0.5 * values.sign()).trunc().to(values.dtype)


def _spans(first: Tensor, last: Tensor, bins: int, size: int) -> tuple[Tensor, Tensor]:
    """Where each region's bins start along one axis, and their lengths inside the map."""
    # A divisor that is a tensor, because CUDA would multiply by a number's inverse, which rounds otherwise.
    bin_size = (last - first + 1).clamp(min=1) / torch.full_like(first, bins)
    edges = bin_size[:, None] * torch.arange(bins + 1, device=first.device)
    starts = (first[:, None] + edges[:, :-1].floor()).clamp(0, size).long()
    ends = (first[:, None] + edges[:, 1:].ceil()).clamp(0, size).long()
    return starts, ends - starts


@register_layer
class SmoothL1Loss(Layer):
    """The sum of outside * f(inside * (prediction - target)) over the batch size; the two weights are optional.

    f(x) is (sigma * x)^2 / 2 where |x| < 1 / sigma^2, and goes on in straight lines beyond.
    """

    sigma: float = 1.0

    option_blocks = ("loss_param", "smooth_l1_loss_param")  # the first, so that a normalization is refused
    bottom_count = (2, 4)
    is_loss = True

    def __post_init__(self) -> None:
        check_floats(self, "sigma")
        require(0 < self.sigma < inf, f"sigma must be above 0, not {self.sigma}.")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(all(bottoms), "the bottoms need a batch axis.")
        first, *others = [(shape[0], prod(shape[1:])) for shape in bottoms]
        require(
            all(other == first for other in others),
            "the bottoms must agree in batch size and in the number of values for each item.",
        )
        return [()]

    def forward(self, ctx: Context, prediction: Tensor, *others: Tensor) -> Tensor:
        target, *weights = (reshaped(other, prediction.shape) for other in others)
        error = widened(prediction) - target
        ctx.save(error, *weights)
        losses, _ = self._losses_and_slopes(_times(error, weights[:1]))
        return _times(losses, weights[1:]).sum() / max(prediction.shape[0], 1)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor]:
        error, *weights = ctx.saved
        inside, outside = weights[:1], weights[1:]
        losses, slopes = self._losses_and_slopes(_times(error, inside))
        scale = widened(top_diff) / max(error.shape[0], 1)
        weighted_diff = _times(slopes * scale, outside)
        error_diff = _times(weighted_diff, inside)
        diffs = [error_diff, -error_diff, weighted_diff * error, losses * scale]
        return [reshaped(diff, shape) for diff, shape in zip(diffs, ctx.bottom_shapes, strict=False)]

    def _losses_and_slopes(self, error: Tensor) -> tuple[Tensor, Tensor]:
        slopes = (error * self.sigma**2).clamp(-1, 1)
        return slopes * (error - slopes * (0.5 / self.sigma**2)), slopes


def _times(values: Tensor, weights: Sequence[Tensor]) -> Tensor:
    return values * weights[0] if weights else values
