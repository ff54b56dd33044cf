"""The two enlargements that go by the name Upsample."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.options import check_optional_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import widened
from torchdag.layers.windows import padded


@register_layer
class Upsample(Layer):
    """With one bottom, as in the YOLO ports, it repeats each element `scale` times down and across.

    With the mask of a MAX Pooling as a second bottom, as in SegNet, it puts each element where the mask says, among
    zeros. Of several that name one place, the last stays. The top's size is `upsample_h` by `upsample_w`, or else the
    bottom's times the scale, less 1 where `pad_out_h` or `pad_out_w` is set.
    """

    scale: int | None = None
    scale_h: int | None = None
    scale_w: int | None = None
    pad_out_h: bool = False
    pad_out_w: bool = False
    upsample_h: int | None = None
    upsample_w: int | None = None

    bottom_count = (1, 2)
    index_bottoms = (1,)

    def __post_init__(self) -> None:
        check_optional_ints(self, "scale", "scale_h", "scale_w", "upsample_h", "upsample_w", least=1)
        require((self.scale_h is None) == (self.scale_w is None), "give both scale_h and scale_w.")
        require((self.upsample_h is None) == (self.upsample_w is None), "give both upsample_h and upsample_w.")
        require(not (self.scale and self.scale_h), "give scale or scale_h and scale_w, not both.")

    @property
    def scales(self) -> tuple[int, int]:
        return self.scale_h or self.scale or 2, self.scale_w or self.scale or 2

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shape, (down, across) = bottoms[0], self.scales
        require(len(shape) == 4 and 0 not in shape[1:], "it needs images with 4 axes.")
        require(bottoms[-1] == shape, "the mask must have the shape of the first bottom.")
        if len(bottoms) == 1:
            require(self.scale or self.scale_h, "give scale, or a pooling mask as a second bottom.")
            require(
                not (self.upsample_h or self.pad_out_h or self.pad_out_w),
                "upsample_h, upsample_w, pad_out_h and pad_out_w need a pooling mask as a second bottom.",
            )
        if self.upsample_h and self.upsample_w:
            return [(*shape[:2], self.upsample_h, self.upsample_w)]
        require(
            (down == 2 or not self.pad_out_h) and (across == 2 or not self.pad_out_w),
            "pad_out_h and pad_out_w need a scale of 2; give upsample_h and upsample_w instead.",
        )
        return [(*shape[:2], shape[2] * down - int(self.pad_out_h), shape[3] * across - int(self.pad_out_w))]

    def forward(self, ctx: Context, bottom: Tensor, mask: Tensor | None = None) -> Tensor:
        shape = ctx.top_shapes[0]
        if mask is None:
            return bottom[:, :, :, None, :, None].expand(self._blocks(ctx)).reshape(shape)
        area, elements = shape[2] * shape[3], bottom.flatten(2)
        places = kernels.indices(mask, area).flatten(2)
        # Each place learns which element is its own, counting from 1. A plain scatter would leave ties to chance.
        numbers = torch.arange(1, places.shape[2] + 1, device=ctx.device).expand(places.shape)
        sources = places.new_zeros((*shape[:2], area)).scatter_reduce(2, places, numbers, "amax")
        ctx.save(places, sources.gather(2, places) != numbers)
        return padded(elements, [1], [0]).gather(2, sources).reshape(shape)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        if len(ctx.bottom_shapes) == 1:
            return [widened(top_diff).reshape(self._blocks(ctx)).sum((3, 5))]
        places, is_overwritten = ctx.saved
        diff = top_diff.flatten(2).gather(2, places).masked_fill(is_overwritten, 0)
        return diff.reshape(ctx.bottom_shapes[0]), None

    def _blocks(self, ctx: Context) -> Shape:
        """The top's shape, with axes of their own for the copies."""
        (batch, channels, height, width), (down, across) = ctx.bottom_shapes[0], self.scales
        return batch, channels, height, down, width, across
