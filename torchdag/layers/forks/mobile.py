"""The layers of MobileNet and ShuffleNet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields

from torch import Tensor

from torchdag.layers.base import Context, Layer, Param, Shape, canonical_axis, require
from torchdag.layers.convolution import Convolution
from torchdag.layers.options import check_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten


@register_layer
class ReLU6(Layer):
    """min(max(x, 0), 6)."""

    option_blocks = ("relu6_param", "relu_param")  # the second, so that a negative_slope is refused

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        top = bottom.clamp(0, 6)
        ctx.save(top)
        return top

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (top,) = ctx.saved
        return aten.hardtanh_backward(top_diff, top, 0, 6)


@register_layer
class ConvolutionDepthwise(Convolution):
    """A Convolution with one group for each channel, whether or not `group` says so."""

    def as_convolution(self, shape: Shape) -> Convolution:
        channels = shape[canonical_axis(self.axis, shape)]
        require(self.group in (1, channels), f"group is {self.group}; remove it, or make it the {channels} channels.")
        require(
            channels and self.num_output % channels == 0,
            f"num_output is {self.num_output}; make it the {channels} channels, or a multiple of them.",
        )
        options = {field.name: getattr(self, field.name) for field in fields(Convolution)}
        options["group"] = channels
        return Convolution(**options)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return self.as_convolution(bottoms[0]).top_shapes(bottoms, tops)

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        return self.as_convolution(bottoms[0]).params(bottoms)

    def forward(self, ctx: Context, *bottoms: Tensor) -> Sequence[Tensor]:
        return self.as_convolution(ctx.bottom_shapes[0]).forward(ctx, *bottoms)

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Sequence[Tensor | None]:
        return self.as_convolution(ctx.bottom_shapes[0]).backward(ctx, *top_diffs)


@register_layer
class DepthwiseConvolution(ConvolutionDepthwise):
    """Another fork's name for ConvolutionDepthwise."""


@register_layer
class ShuffleChannel(Layer):
    """Interleaves `group` equal runs of channels: with 2 groups, 0 1 2 3 4 5 becomes 0 3 1 4 2 5."""

    group: int = 1

    moves_data = True

    def __post_init__(self) -> None:
        check_ints(self, "group", least=1)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        channels = bottoms[0][canonical_axis(1, bottoms[0])]
        require(channels % self.group == 0, f"group {self.group} does not divide the {channels} channels.")
        return [bottoms[0]]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        return _transposed_channels(bottom, self.group, bottom.shape[1] // self.group)

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        return _transposed_channels(top_diff, top_diff.shape[1] // self.group, self.group)


def _transposed_channels(blob: Tensor, rows: int, columns: int) -> Tensor:
    return blob.unflatten(1, (rows, columns)).transpose(1, 2).flatten(1, 2)
