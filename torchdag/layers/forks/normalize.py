"""SSD's L2 normalisation."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Param, Shape, canonical_axis, require
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.options import check_floats
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import reshaped, summed_to, widened


@register_layer
class Normalize(Layer):
    """scale * x / sqrt(sum(x * x) + eps), summed over the channels or, with `across_spatial`, over a whole item."""

    across_spatial: bool = True
    channel_shared: bool = True
    eps: float = 1e-10
    scale_filler: Filler | None = None  # ones

    option_blocks = ("norm_param",)

    def __post_init__(self) -> None:
        check_floats(self, "eps")
        require(self.eps >= 0, f"eps must not be negative, but is {self.eps}.")
        if self.scale_filler is not None:
            check_fillers(self, "scale_filler")

    def axes(self, shape: Shape) -> list[int]:
        """The axes that one norm spans."""
        return list(range(1, len(shape))) if self.across_spatial else [1]

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        channels = bottoms[0][canonical_axis(1, bottoms[0])]
        return [Param(() if self.channel_shared else (channels,), self.scale_filler or Filler(value=1))]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        wide = widened(bottom)
        inverse_norm = torch.rsqrt((wide * wide).sum(self.axes(bottom.shape), keepdim=True) + self.eps)
        ctx.save(bottom, inverse_norm)
        return wide * inverse_norm * _scale(ctx)

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        bottom, inverse_norm = ctx.saved
        unit, scale = widened(bottom) * inverse_norm, _scale(ctx)
        if (scale_diff := ctx.param_diffs[0]) is not None:
            scale_diff.add_(reshaped(summed_to(top_diff * unit, scale.shape), scale_diff.shape))
        unit_diff = widened(top_diff) * scale
        along_unit = (unit_diff * unit).sum(self.axes(bottom.shape), keepdim=True)
        return (unit_diff - unit * along_unit) * inverse_norm


def _scale(ctx: Context) -> Tensor:
    """The parameter, shaped to broadcast along the channels."""
    return ctx.params[0].reshape(ctx.params[0].numel(), *[1] * (len(ctx.bottom_shapes[0]) - 2))
