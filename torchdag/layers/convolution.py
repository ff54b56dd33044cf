"""Convolution over one, two or three spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.kernels import convolution as direct
from torchdag.layers.base import Context, Layer, Param, Shape, canonical_axis, require
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.options import check_ints, check_optional_ints, check_repeated_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten, is_direct, reshaped


class Geometry(NamedTuple):
    """A convolution's options, with one value for each spatial axis."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape


@register_layer
class Convolution(Layer):
    """Slides filters over the axes after `axis`. Several bottoms share the filters, and each has its own top.

    `kernel_size`, `stride`, `pad` and `dilation` take one value, or one for each spatial axis.
    """

    num_output: int
    kernel_size: int | tuple[int, ...] = ()
    stride: int | tuple[int, ...] = ()
    pad: int | tuple[int, ...] = ()
    dilation: int | tuple[int, ...] = ()
    group: int = 1
    bias_term: bool = True
    weight_filler: Filler = Filler("xavier")
    bias_filler: Filler = Filler()
    axis: int = 1
    kernel_h: int | None = None
    kernel_w: int | None = None
    stride_h: int | None = None
    stride_w: int | None = None
    pad_h: int | None = None
    pad_w: int | None = None

    bottom_count = (1, None)
    top_count = (1, None)

    def __post_init__(self) -> None:
        check_ints(self, "num_output", "group", least=1)
        check_ints(self, "axis")
        check_repeated_ints(self, "kernel_size", "stride", "dilation", least=1)
        check_repeated_ints(self, "pad", least=0)
        check_optional_ints(self, "kernel_h", "kernel_w", "stride_h", "stride_w", least=1)
        check_optional_ints(self, "pad_h", "pad_w", least=0)
        check_fillers(self, "weight_filler", "bias_filler")
        require(self.kernel_size or self.kernel_h or self.kernel_w, "give kernel_size, or kernel_h and kernel_w.")
        require((self.kernel_h is None) == (self.kernel_w is None), "give both kernel_h and kernel_w.")
        require((self.stride_h is None) == (self.stride_w is None), "give both stride_h and stride_w.")
        require(not (self.kernel_size and self.kernel_h), "give kernel_size or kernel_h and kernel_w, not both.")
        require(not (self.stride and self.stride_h), "give stride or stride_h and stride_w, not both.")
        require(not self.pad or (self.pad_h is None and self.pad_w is None), "give pad or pad_h and pad_w, not both.")
        require(self.num_output % self.group == 0, f"group {self.group} does not divide num_output {self.num_output}.")

    def geometry(self, shape: Shape) -> Geometry:
        axes = len(shape) - canonical_axis(self.axis, shape) - 1
        require(1 <= axes <= 3, f"it needs 1 to 3 spatial axes after axis {self.axis}, not {axes}.")

        def per_axis(name: str, default: int, height: int | None = None, width: int | None = None) -> Shape:
            if height is not None or width is not None:
                require(axes == 2, f"the _h and _w options need 2 spatial axes, not {axes}; use {name}.")
                return (height or default, width or default)
            values: Shape = getattr(self, name) or (default,)
            require(len(values) in (1, axes), f"{name} has {len(values)} values for {axes} spatial axes.")
            return values * (axes // len(values))

        return Geometry(
            kernel=per_axis("kernel_size", 1, self.kernel_h, self.kernel_w),
            stride=per_axis("stride", 1, self.stride_h, self.stride_w),
            pad=per_axis("pad", 0, self.pad_h, self.pad_w),
            dilation=per_axis("dilation", 1),
        )

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shape = bottoms[0]
        require(tops == len(bottoms), f"it needs a top for each of its {len(bottoms)} bottoms, not {tops}.")
        require(all(other == shape for other in bottoms), "its bottoms must all have one shape.")
        axis = canonical_axis(self.axis, shape)
        geometry = self.geometry(shape)
        require(0 not in shape[axis:], "only the batch axes of the bottom may be empty.")
        require(shape[axis] % self.group == 0, f"group {self.group} does not divide the {shape[axis]} channels.")
        sizes = []
        for size, kernel, stride, pad, dilation in zip(shape[axis + 1 :], *geometry, strict=True):
            extent, room = dilation * (kernel - 1) + 1, size + 2 * pad
            require(extent <= room, f"the kernel spans {extent}, but the padded bottom only {room}; add pad.")
            sizes.append((room - extent) // stride + 1)
        return [(*shape[:axis], self.num_output, *sizes)] * tops

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        shape = (self.num_output, bottoms[0][self.axis] // self.group, *self.geometry(bottoms[0]).kernel)
        weight = Param(shape, self.weight_filler)
        return [weight, Param((self.num_output,), self.bias_filler)] if self.bias_term else [weight]

    def forward(self, ctx: Context, *bottoms: Tensor) -> Sequence[Tensor]:
        _, stride, pad, dilation = self.geometry(ctx.bottom_shapes[0])
        weight, bias = ctx.params[0], ctx.params[1] if self.bias_term else None
        batches = [self._batched(bottom) for bottom in bottoms]
        if is_direct(ctx, "direct_convolution"):
            batches = [direct.padded(batch, pad, pad) for batch in batches]
            shape = (len(batches[0]), *ctx.top_shapes[0][self.axis :])
            kernel = direct.depthwise if self._is_depthwise(ctx) else direct.forward
            tops = [kernel(batch, weight, bias, shape, stride, dilation) for batch in batches]
        else:
            tops = [torch.convolution(batch, weight, bias, *self._arguments(ctx)) for batch in batches]
        ctx.save(*batches)
        return [reshaped(top, ctx.top_shapes[0]) for top in tops]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Sequence[Tensor | None]:
        weight_diff = ctx.param_diffs[0]
        bias_diff = ctx.param_diffs[1] if self.bias_term else None
        gradients = self._direct_gradients if is_direct(ctx, "direct_convolution") else self._torch_gradients
        bottom_diffs = []
        for batch, top_diff, needs_diff in zip(ctx.saved, top_diffs, ctx.needs_diff, strict=True):
            wanted = [needs_diff, weight_diff is not None, bias_diff is not None]
            batch_diff, weight_gradient, bias_gradient = gradients(ctx, self._batched(top_diff), batch, wanted)
            if weight_diff is not None:
                weight_diff.add_(weight_gradient)
            if bias_diff is not None:
                bias_diff.add_(bias_gradient)
            bottom_diffs.append(reshaped(batch_diff, ctx.bottom_shapes[0]) if needs_diff else None)
        return bottom_diffs

    def _torch_gradients(self, ctx: Context, top_diff: Tensor, batch: Tensor, wanted: list[bool]) -> Sequence[Any]:
        arguments = self._arguments(ctx)
        return aten.convolution_backward(top_diff, batch, ctx.params[0], [self.num_output], *arguments, wanted)

    def _direct_gradients(self, ctx: Context, top_diff: Tensor, padded: Tensor, wanted: list[bool]) -> Sequence[Any]:
        _, stride, pad, dilation = self.geometry(ctx.bottom_shapes[0])
        weight, shape = ctx.params[0], (len(padded), *ctx.bottom_shapes[0][self.axis :])
        top_diff = direct.channels_last(top_diff)
        if self._is_depthwise(ctx) or any(min(pair) > 1 for pair in zip(stride, dilation, strict=True)):
            inside = padded
            for axis, margin in enumerate(pad, 2):
                inside = inside.narrow(axis, margin, shape[axis])
            return self._torch_gradients(ctx, top_diff, direct.new_channels_last(inside, shape).copy_(inside), wanted)
        bias_gradient = top_diff.sum([0, *range(2, len(shape))]) if wanted[2] else None
        weight_gradient = (
            direct.weight_gradient(padded, top_diff, weight.shape, stride, dilation) if wanted[1] else None
        )
        diff = direct.bottom_diff(top_diff, weight, shape, stride, pad, dilation) if wanted[0] else None
        return diff, weight_gradient, bias_gradient

    def _is_depthwise(self, ctx: Context) -> bool:
        return 1 < self.group == self.num_output == ctx.bottom_shapes[0][self.axis]

    def _batched(self, blob: Tensor) -> Tensor:
        """The blob with exactly one axis before its channels, as torch wants it."""
        return reshaped(blob, (prod(blob.shape[: self.axis]), *blob.shape[self.axis :]))

    def _arguments(self, ctx: Context) -> tuple[Shape, Shape, Shape, bool, Shape, int]:
        """ATen's stride, padding, dilation, transposed, output_padding and groups."""
        _, stride, pad, dilation = self.geometry(ctx.bottom_shapes[0])
        return stride, pad, dilation, False, (0,) * len(stride), self.group
