"""Layers whose every value is a weighted sum of some pixels of a region: R-FCN's and Cascade R-CNN's."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, isfinite

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.forks.rcnn import images_and_corners, region_count, rounded
from torchdag.layers.options import check_floats, check_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import wide_dtype, widened


class _RegionSums(Layer):
    """The top is a sparse matrix times the pixels, so the diff is that matrix's transpose times the top's diff."""

    spatial_scale: float

    bottom_count = (2, 2)
    index_bottoms = (1,)
    replayable = False  # which pixels count depends on the regions

    def __post_init__(self) -> None:
        check_floats(self, "spatial_scale")
        require(0 < self.spatial_scale < inf, f"spatial_scale must be above 0, not {self.spatial_scale}.")

    def terms(self, image: Tensor, corners: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
        """The matrix's rows, columns and weights, in tensors that broadcast.

        A row is a place of the top, counted by region, y and x. A column is a pixel, counted by image, group of
        channels, y and x. With g groups, channel c belongs to group c % g.
        """
        raise NotImplementedError

    def forward(self, ctx: Context, features: Tensor, regions: Tensor) -> Tensor:
        count, channels, *grid = ctx.top_shapes[0]
        ctx.save(regions)
        pixels = widened(features).reshape(self._by_channel(ctx)).transpose(1, 2).contiguous().flatten(0, 1)
        return (self._matrix(ctx, regions) @ pixels).view(count, *grid, channels).permute(0, 3, 1, 2)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        images, channels, pixels = self._by_channel(ctx)
        by_place = widened(top_diff).permute(0, 2, 3, 1).contiguous().flatten(0, 2)
        diff = self._matrix(ctx, *ctx.saved).t() @ by_place
        return diff.view(images, pixels, channels).transpose(1, 2).reshape(ctx.bottom_shapes[0]), None

    def _by_channel(self, ctx: Context) -> Shape:
        """The feature map as (images, the top's channels, the pixels of all groups)."""
        (images, given, height, width), channels = ctx.bottom_shapes[0], ctx.top_shapes[0][1]
        return images, channels, given // max(channels, 1) * height * width

    def _matrix(self, ctx: Context, regions: Tensor) -> Tensor:
        (images, _, pixels), (count, _, rows, columns) = self._by_channel(ctx), ctx.top_shapes[0]
        image, corners = images_and_corners(regions.reshape(count, 5), images, self.spatial_scale)
        terms = self.terms(image, corners.to(wide_dtype(ctx.dtype)), *ctx.bottom_shapes[0][2:])
        places, sources, weights = (term.flatten() for term in torch.broadcast_tensors(*terms))
        used = weights != 0
        size = count * rows * columns, images * pixels
        return torch.sparse_coo_tensor(
            torch.stack([places, sources])[:, used], weights[used], size, check_invariants=True
        )


@register_layer
class PSROIPooling(_RegionSums):
    """Cuts each region into `group_size` by `group_size` bins. Each averages its own channels, or is 0 outside the map.

    Bin (y, x) of the top's channel c reads channel (c * group_size + y) * group_size + x.
    """

    output_dim: int
    group_size: int

    option_blocks = ("psroi_pooling_param",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ints(self, "output_dim", "group_size", least=1)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        count, channels = region_count(*bottoms), self.output_dim * self.group_size**2
        require(bottoms[0][1] == channels, f"the feature map needs output_dim * group_size^2 = {channels} channels.")
        return [(count, self.output_dim, self.group_size, self.group_size)]

    def terms(self, image: Tensor, corners: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
        top, heights = self._spans(corners[:, 1], corners[:, 3], height)
        left, widths = self._spans(corners[:, 0], corners[:, 2], width)
        groups = torch.arange(self.group_size**2, device=image.device).view(self.group_size, self.group_size)
        planes = image[:, None, None] * self.group_size**2 + groups
        firsts = ((planes * height + top[:, :, None]) * width + left[:, None]).flatten()
        areas = (heights[:, :, None] * widths[:, None]).flatten()

        bins = torch.repeat_interleave(areas)  # each bin's number, once for each of its pixels
        within = torch.arange(len(bins), device=image.device) - (areas.cumsum(0) - areas)[bins]
        row_length = widths[:, None].expand_as(planes).flatten()[bins]
        return (
            bins,
            firsts[bins] + within // row_length * width + within % row_length,
            1 / areas[bins].to(corners.dtype),
        )

    def _spans(self, first: Tensor, last: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """Where each region's bins start along one axis, and their lengths inside the map."""
        # The fork works in float32, whose rounding decides where some bins end. See ROIPooling for the divisor.
        start, end = rounded(first.float()) * self.spatial_scale, (rounded(last.float()) + 1) * self.spatial_scale
        bin_size = (end - start).clamp(min=0.1) / torch.full_like(start, self.group_size)
        edges = bin_size[:, None] * torch.arange(self.group_size + 1, device=start.device) + start[:, None]
        starts, ends = edges[:, :-1].floor().clamp(0, size).long(), edges[:, 1:].ceil().clamp(0, size).long()
        return starts, ends - starts


@register_layer
class ROIAlign(_RegionSums):
    """Interpolates the map at the corners of each region's `pooled_h` by `pooled_w` bins, as in Cascade R-CNN.

    So the top has one more row and column than there are bins. Points outside the map, and empty regions, give 0.
    `pad_ratio` first widens a region on each side by that share of its size.
    """

    pooled_h: int
    pooled_w: int
    spatial_scale: float = 1.0
    pad_ratio: float = 0.0

    option_blocks = ("roi_pooling_param",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ints(self, "pooled_h", "pooled_w", least=1)
        check_floats(self, "pad_ratio")
        require(isfinite(self.pad_ratio), f"pad_ratio must be finite, not {self.pad_ratio}.")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        count = region_count(*bottoms)
        require(0 not in bottoms[0][2:], "the feature map has no pixels to interpolate.")
        return [(count, bottoms[0][1], self.pooled_h + 1, self.pooled_w + 1)]

    def terms(self, image: Tensor, corners: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
        ys, y_weights = self._neighbours(corners[:, 1], corners[:, 3], self.pooled_h, height)
        xs, x_weights = self._neighbours(corners[:, 0], corners[:, 2], self.pooled_w, width)
        # These have the axes region, y, x, upper or lower neighbour, and left or right neighbour.
        sources = (image[:, None, None] * height + ys)[:, :, None, :, None] * width + xs[:, None, :, None, :]
        weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
        places = torch.arange(sources.numel() // 4, device=image.device).view(*sources.shape[:3], 1, 1)
        return places, sources, weights

    def _neighbours(self, first: Tensor, last: Tensor, bins: int, size: int) -> tuple[Tensor, Tensor]:
        """Along one axis, the pixels on both sides of each point, and their weights: (regions, points, 2)."""
        pad = (last - first + 1) * self.pad_ratio
        start, end = (first - pad) * self.spatial_scale - 0.5, (last + pad) * self.spatial_scale - 0.5
        bin_size = (end - start) / torch.full_like(start, bins)
        points = bin_size[:, None] * torch.arange(bins + 1, device=start.device) + start[:, None]
        counts = (end > start)[:, None] & (points >= -0.5) & (points <= size - 0.5)
        points = points.where(counts, 0).clamp(0, size - 1)
        before, share = points.long(), points.frac()
        pixels = torch.stack([before, (before + 1).clamp(max=size - 1)], 2)
        return pixels, torch.stack([1 - share, share], 2) * counts[:, :, None]
