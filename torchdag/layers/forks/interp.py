"""The bilinear resizing of DeepLab and PSPNet."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.options import check_ints, check_optional_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten, widened


@register_layer
class Interp(Layer):
    """Resizes with the corners aligned: to `height` and `width`, by factors, or to the size of a second bottom.

    Negative `pad_beg` and `pad_end` first crop both spatial axes. `use_blob_size` only insists on the second bottom.
    """

    height: int | None = None
    width: int | None = None
    zoom_factor: int | None = None
    shrink_factor: int | None = None
    pad_beg: int = 0
    pad_end: int = 0
    use_blob_size: bool = False

    bottom_count = (1, 2)

    def __post_init__(self) -> None:
        check_optional_ints(self, "height", "width", "zoom_factor", "shrink_factor", least=1)
        check_ints(self, "pad_beg", "pad_end")
        require((self.height is None) == (self.width is None), "give both height and width.")
        require(
            self.pad_beg <= 0 and self.pad_end <= 0,
            f"pad_beg and pad_end can only crop; make them 0 or negative, not {self.pad_beg} and {self.pad_end}.",
        )

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def cropped_size(self, shape: Shape) -> tuple[int, int]:
        margin = self.pad_beg + self.pad_end
        return shape[2] + margin, shape[3] + margin

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(all(len(shape) == 4 and 0 not in shape[1:] for shape in bottoms), "it needs images with 4 axes.")
        size: Shape = self.cropped_size(bottoms[0])
        require(min(size) > 0, f"pad_beg {self.pad_beg} and pad_end {self.pad_end} leave nothing; crop less.")
        require(len(bottoms) == 2 or not self.use_blob_size, "use_blob_size needs a second bottom of the wanted size.")
        ways = [self.height, self.zoom_factor or self.shrink_factor, len(bottoms) == 2]
        require(
            sum(map(bool, ways)) == 1,
            "give the size in exactly one way: height and width, zoom_factor and/or shrink_factor, or a second bottom.",
        )
        if self.height and self.width:
            size = (self.height, self.width)
        elif len(bottoms) == 2:
            size = bottoms[1][2:]
        else:
            size = tuple((side - 1) // (self.shrink_factor or 1) * (self.zoom_factor or 1) + 1 for side in size)
        return [(*bottoms[0][:2], *size)]

    def forward(self, ctx: Context, bottom: Tensor, *_sized: Tensor) -> Tensor:
        # In a half type, torch would round the sampling weights too.
        return aten.upsample_bilinear2d(widened(self._cropped(bottom)), ctx.top_shapes[0][2:], True)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        shape = ctx.bottom_shapes[0]
        cropped_shape = (*shape[:2], *self.cropped_size(shape))
        diff = aten.upsample_bilinear2d_backward(widened(top_diff), top_diff.shape[2:], cropped_shape, True)
        if cropped_shape != shape:
            diff = torch.constant_pad_nd(diff, [-self.pad_beg, -self.pad_end] * 2)
        return [diff, None][: len(ctx.bottom_shapes)]

    def _cropped(self, blob: Tensor) -> Tensor:
        height, width = self.cropped_size(blob.shape)
        return blob.narrow(2, -self.pad_beg, height).narrow(3, -self.pad_beg, width)
