"""Convolution, its transpose and its windows, over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Param, Shape, canonical_axis, require
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.options import check_ints, check_optional_ints, check_repeated_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten, reshaped, widened
from torchdag.layers.windows import Geometry, from_columns, to_columns


class _Sliding(Layer):
    """Slides a kernel over the axes after `axis`.

    `kernel_size`, `stride`, `pad` and `dilation` take one value, or one for each spatial axis.
    """

    kernel_size: int | tuple[int, ...] = ()
    stride: int | tuple[int, ...] = ()
    pad: int | tuple[int, ...] = ()
    dilation: int | tuple[int, ...] = ()
    axis: int = 1
    kernel_h: int | None = None
    kernel_w: int | None = None
    stride_h: int | None = None
    stride_w: int | None = None
    pad_h: int | None = None
    pad_w: int | None = None

    option_blocks = ("convolution_param",)

    def __post_init__(self) -> None:
        check_ints(self, "axis")
        check_repeated_ints(self, "kernel_size", "stride", "dilation", least=1)
        check_repeated_ints(self, "pad", least=0)
        check_optional_ints(self, "kernel_h", "kernel_w", "stride_h", "stride_w", least=1)
        check_optional_ints(self, "pad_h", "pad_w", least=0)
        require(self.kernel_size or self.kernel_h or self.kernel_w, "give kernel_size, or kernel_h and kernel_w.")
        require((self.kernel_h is None) == (self.kernel_w is None), "give both kernel_h and kernel_w.")
        require((self.stride_h is None) == (self.stride_w is None), "give both stride_h and stride_w.")
        require(not (self.kernel_size and self.kernel_h), "give kernel_size or kernel_h and kernel_w, not both.")
        require(not (self.stride and self.stride_h), "give stride or stride_h and stride_w, not both.")
        require(not self.pad or (self.pad_h is None and self.pad_w is None), "give pad or pad_h and pad_w, not both.")

    def geometry(self, shape: Shape) -> Geometry:
        axes = len(shape) - canonical_axis(self.axis, shape) - 1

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

    def _top_shape(self, shape: Shape, channels: int) -> Shape:
        axis, geometry = canonical_axis(self.axis, shape), self.geometry(shape)
        require(0 not in shape[axis:], "only the batch axes of the bottom may be empty.")
        geometry.check_size(shape)
        sizes = map(self._top_size, shape[axis + 1 :], geometry.extent, geometry.stride, geometry.pad)
        return (*shape[:axis], channels, *sizes)

    def _top_size(self, size: int, extent: int, stride: int, pad: int) -> int:
        room = size + 2 * pad
        require(extent <= room, f"the kernel spans {extent}, but the padded bottom only {room}; add pad.")
        return (room - extent) // stride + 1

    def _batch_shape(self, shape: Sequence[int]) -> Shape:
        """The shape with exactly one axis before the channels, as torch wants it."""
        return (prod(shape[: self.axis]), *shape[self.axis :])

    def _batched(self, blob: Tensor) -> Tensor:
        return reshaped(blob, self._batch_shape(blob.shape))


@register_layer
class Convolution(_Sliding):
    """Slides filters over the axes after `axis`. Several bottoms share the filters, and each has its own top."""

    num_output: int
    group: int = 1
    bias_term: bool = True
    weight_filler: Filler = Filler("xavier")
    bias_filler: Filler = Filler()

    option_blocks = ("convolution_param",)
    bottom_count = (1, None)
    top_count = (1, None)

    def __post_init__(self) -> None:
        check_ints(self, "num_output", "group", least=1)
        check_fillers(self, "weight_filler", "bias_filler")
        super().__post_init__()
        require(self.num_output % self.group == 0, f"group {self.group} does not divide num_output {self.num_output}.")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shape = bottoms[0]
        require(tops == len(bottoms), f"it needs a top for each of its {len(bottoms)} bottoms, not {tops}.")
        require(all(other == shape for other in bottoms), "its bottoms must all have one shape.")
        top, channels = self._top_shape(shape, self.num_output), shape[self.axis]
        require(channels % self.group == 0, f"group {self.group} does not divide the {channels} channels.")
        return [top] * tops

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        shape = (*self._filter_channels(bottoms[0][self.axis]), *self.geometry(bottoms[0]).kernel)
        weight = Param(shape, self.weight_filler)
        return [weight, Param((self.num_output,), self.bias_filler)] if self.bias_term else [weight]

    def _filter_channels(self, channels: int) -> Shape:
        return self.num_output, channels // self.group

    def forward(self, ctx: Context, *bottoms: Tensor) -> Sequence[Tensor]:
        weight, bias = ctx.params[0], ctx.params[1] if self.bias_term else None
        batches = [self._batched(bottom) for bottom in bottoms]
        if self._torch_has_kernel(ctx):
            tops = [torch.convolution(batch, weight, bias, *self._arguments(ctx)) for batch in batches]
        else:
            tops = [self._by_columns(ctx, batch) for batch in batches]
            if bias is not None:
                tops = [top + bias.view(-1, *[1] * (weight.dim() - 2)) for top in tops]
        ctx.save(*batches)
        return [reshaped(top, ctx.top_shapes[0]) for top in tops]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Sequence[Tensor | None]:
        weight_diff = ctx.param_diffs[0]
        bias_diff = ctx.param_diffs[1] if self.bias_term else None
        gradients = self._torch_gradients if self._torch_has_kernel(ctx) else self._column_gradients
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

    def _by_columns(self, ctx: Context, batch: Tensor) -> Tensor:
        return _gathered(batch, ctx.params[0], self.geometry(ctx.bottom_shapes[0]), self.group)

    def _column_gradients(self, ctx: Context, top_diff: Tensor, batch: Tensor, wanted: list[bool]) -> Sequence[Any]:
        weight, geometry = ctx.params[0], self.geometry(ctx.bottom_shapes[0])
        return (
            _scattered(top_diff, weight, geometry, self.group, tuple(batch.shape)),
            _filter_gradient(batch, top_diff, geometry, self.group).reshape(weight.shape),
            top_diff.sum([0, *range(2, top_diff.dim())]),
        )

    def _torch_has_kernel(self, ctx: Context) -> bool:
        return 1 <= ctx.params[0].dim() - 2 <= 3

    def _arguments(self, ctx: Context) -> tuple[Shape, Shape, Shape, bool, Shape, int]:
        """ATen's stride, padding, dilation, transposed, output_padding and groups."""
        _, stride, pad, dilation = self.geometry(ctx.bottom_shapes[0])
        return stride, pad, dilation, False, (0,) * len(stride), self.group


@register_layer
class Deconvolution(Convolution):
    """The transpose of a convolution: each element of the bottom adds a scaled filter to the top.

    The weights are (channels, num_output / group, kernel...), and `pad` is cut off the top.
    """

    def _top_size(self, size: int, extent: int, stride: int, pad: int) -> int:
        whole = (size - 1) * stride + extent
        require(whole > 2 * pad, f"pad {pad} on both sides leaves nothing of the top's {whole} entries; lower it.")
        return whole - 2 * pad

    def _filter_channels(self, channels: int) -> Shape:
        return channels, self.num_output // self.group

    def _by_columns(self, ctx: Context, batch: Tensor) -> Tensor:
        shape = self._batch_shape(ctx.top_shapes[0])
        return _scattered(batch, ctx.params[0], self.geometry(ctx.bottom_shapes[0]), self.group, shape)

    def _column_gradients(self, ctx: Context, top_diff: Tensor, batch: Tensor, wanted: list[bool]) -> Sequence[Any]:
        weight, geometry = ctx.params[0], self.geometry(ctx.bottom_shapes[0])
        return (
            _gathered(top_diff, weight, geometry, self.group),
            _filter_gradient(top_diff, batch, geometry, self.group).reshape(weight.shape),
            top_diff.sum([0, *range(2, top_diff.dim())]),
        )

    def _arguments(self, ctx: Context) -> tuple[Shape, Shape, Shape, bool, Shape, int]:
        stride, pad, dilation, _, output_padding, groups = super()._arguments(ctx)
        return stride, pad, dilation, True, output_padding, groups


@register_layer
class Im2col(_Sliding):
    """Lays each window of a convolution out along the channel axis.

    It shares its block with Convolution, so it takes the options that describe filters too. They change nothing.
    """

    num_output: int | None = None
    group: int = 1
    bias_term: bool = True
    weight_filler: Filler = Filler()
    bias_filler: Filler = Filler()

    option_blocks = ("convolution_param",)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        places = prod(self.geometry(bottoms[0]).kernel)
        return [self._top_shape(bottoms[0], bottoms[0][self.axis] * places)]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        return reshaped(to_columns(self._batched(bottom), self.geometry(ctx.bottom_shapes[0])), ctx.top_shapes[0])

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        shape = ctx.bottom_shapes[0]
        columns = widened(self._batched(top_diff))
        return reshaped(from_columns(columns, self.geometry(shape), self._batch_shape(shape)), shape)


# For the numbers of spatial axes that torch has no kernel for. A deconvolution swaps the roles of the first two.


def _gathered(blob: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """Each filter's product with each window of the blob."""
    columns = to_columns(widened(blob), geometry)
    products = _filters(weight, groups) @ _by_group(columns, groups)
    return products.reshape(blob.shape[0], weight.shape[0], *columns.shape[2:])


def _scattered(products: Tensor, weight: Tensor, geometry: Geometry, groups: int, shape: Shape) -> Tensor:
    """The transpose of `_gathered`, where the blob has this shape."""
    columns = _filters(weight, groups).mT @ _by_group(widened(products), groups)
    return from_columns(
        columns.reshape(shape[0], shape[1] * prod(geometry.kernel), *products.shape[2:]), geometry, shape
    )


def _filter_gradient(blob: Tensor, products: Tensor, geometry: Geometry, groups: int) -> Tensor:
    columns = to_columns(widened(blob), geometry)
    return (_by_group(widened(products), groups) @ _by_group(columns, groups).mT).sum(0)


def _filters(weight: Tensor, groups: int) -> Tensor:
    return widened(weight).reshape(groups, weight.shape[0] // groups, -1)


def _by_group(blob: Tensor, groups: int) -> Tensor:
    return blob.reshape(blob.shape[0], groups, blob.shape[1] // groups, prod(blob.shape[2:]))
