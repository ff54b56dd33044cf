"""Pooling with Caffe's output sizes and divisors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torchdag.layers import stochastic_pooling
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.options import check_choice, check_ints, check_optional_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten, holds_indices
from torchdag.layers.windows import Geometry, padded

PoolMethod = Literal["MAX", "AVE", "STOCHASTIC"]
RoundMode = Literal["CEIL", "FLOOR"]


class _TorchPooling(NamedTuple):
    """How torch's pooling gives Caffe's. In the common cases `border` and `missing` are zeros."""

    kernel: Shape
    stride: Shape
    pad: Shape
    ceil_mode: bool
    border: Shape
    """Padding that we add to the bottom, because torch refuses more than half a kernel."""
    missing: Shape
    """Caffe's windows less torch's: one that starts beyond the bottom, or minus those inside `border`."""


@register_layer
class Pooling(Layer):
    """The maximum, the mean or a random element of each window of (N, C, H, W).

    A second top of MAX is each winner's index in its plane. `ceil_mode` is the forks' form of `round_mode`.
    """

    pool: PoolMethod = "MAX"
    kernel_size: int | None = None
    stride: int = 1
    pad: int = 0
    global_pooling: bool = False
    round_mode: RoundMode = "CEIL"
    ceil_mode: bool | None = None
    kernel_h: int | None = None
    kernel_w: int | None = None
    stride_h: int | None = None
    stride_w: int | None = None
    pad_h: int | None = None
    pad_w: int | None = None

    top_count = (1, 2)

    def __post_init__(self) -> None:
        check_choice("pool", self.pool, PoolMethod)
        check_choice("round_mode", self.round_mode, RoundMode)
        require(
            not (self.ceil_mode and self.round_mode == "FLOOR"), "ceil_mode contradicts round_mode FLOOR; keep one."
        )
        if self.pool == "STOCHASTIC":
            object.__setattr__(self, "random", True)
        check_ints(self, "stride", least=1)
        check_ints(self, "pad", least=0)
        check_optional_ints(self, "kernel_size", "kernel_h", "kernel_w", "stride_h", "stride_w", least=1)
        check_optional_ints(self, "pad_h", "pad_w", least=0)
        kernel, stride, pad = self.window()
        if self.global_pooling:
            require((kernel, stride, pad) == ((0, 0), (1, 1), (0, 0)), "global_pooling takes no kernel, stride or pad.")
        else:
            require(all(kernel), "give kernel_size, or kernel_h and kernel_w, or set global_pooling.")
            require(pad[0] < kernel[0] and pad[1] < kernel[1], f"pad {pad} must be smaller than the kernel {kernel}.")

    def window(self) -> tuple[Shape, Shape, Shape]:
        """The kernel, stride and pad as (height, width). A kernel that is not given is zeros."""

        def pair(name: str, stem: str, default: int) -> Shape:
            square = getattr(self, name) or default
            height, width = getattr(self, f"{stem}_h"), getattr(self, f"{stem}_w")
            if height is None and width is None:
                return (square, square)
            require(height is not None and width is not None, f"give both {stem}_h and {stem}_w.")
            require(square == default, f"give {name} or {stem}_h and {stem}_w, not both.")
            return (height, width)

        return pair("kernel_size", "kernel", 0), pair("stride", "stride", 1), pair("pad", "pad", 0)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shape = bottoms[0]
        require(len(shape) == 4, f"the bottom must have the 4 axes (N, C, H, W), not {len(shape)}.")
        require(0 not in shape[1:], "only the batch axis of the bottom may be empty.")
        require(tops == 1 or self.pool == "MAX", "only MAX pooling has a second top.")
        if self.global_pooling:
            return [(*shape[:2], 1, 1)] * tops
        kernel, stride, pad = self.window()
        Geometry(kernel, stride, pad, (1, 1)).check_size(shape)
        sizes = _window_counts(shape[2:], kernel, stride, pad, self._rounds_up, drop_outside=any(pad))
        require(
            all(size >= 1 for size in sizes),
            f"the kernel {kernel} does not fit the bottom; add pad or use global_pooling.",
        )
        return [(*shape[:2], *sizes)] * tops

    @property
    def _rounds_up(self) -> bool:
        return self.round_mode == "CEIL" if self.ceil_mode is None else self.ceil_mode

    def _geometry(self, ctx: Context) -> Geometry:
        kernel, stride, pad = self.window()
        return Geometry(ctx.bottom_shapes[0][2:] if self.global_pooling else kernel, stride, pad, (1, 1))

    def _for_torch(self, ctx: Context) -> _TorchPooling:
        plane, wanted = ctx.bottom_shapes[0][2:], ctx.top_shapes[0][2:]
        kernel, stride, pad, _ = self._geometry(ctx)
        border: Shape = (0, 0)
        if 2 * pad[0] > kernel[0] or 2 * pad[1] > kernel[1]:
            border, pad = pad, border
            plane = _bordered(plane, border)
        ceil_mode = self._rounds_up and not self.global_pooling
        counts = _window_counts(plane, kernel, stride, pad, ceil_mode, drop_outside=True)
        return _TorchPooling(kernel, stride, pad, ceil_mode, border, (wanted[0] - counts[0], wanted[1] - counts[1]))

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor | Sequence[Tensor]:
        if self.pool == "STOCHASTIC":
            return stochastic_pooling.forward(ctx, bottom, self._geometry(ctx))
        if self.global_pooling and self.pool == "AVE":
            return bottom.mean((2, 3), keepdim=True)
        kernel, stride, pad, ceil_mode, border, missing = self._for_torch(ctx)
        if self.pool == "AVE":
            top = aten.avg_pool2d(padded(bottom, border, border), kernel, stride, pad, ceil_mode, True)
            return padded(top, (0, 0), missing)
        bordered = padded(bottom, border, border, -torch.inf)
        if self.global_pooling:
            top, winners = aten.adaptive_max_pool2d(bordered, (1, 1))
        else:
            top, winners = aten.max_pool2d_with_indices(bordered, kernel, stride, pad, (1, 1), ceil_mode)
        ctx.save(winners)
        lowest = max(torch.finfo(ctx.dtype).min, torch.finfo(torch.float32).min)
        top = padded(top, (0, 0), missing, lowest)
        if len(ctx.top_shapes) == 1:
            return top
        return top, padded(_mask(ctx, winners, border), (0, 0), missing, -1)

    def backward(self, ctx: Context, top_diff: Tensor, mask_diff: Tensor | None = None) -> Tensor:
        if self.pool == "STOCHASTIC":
            return stochastic_pooling.backward(ctx, top_diff, self._geometry(ctx))
        shape = ctx.bottom_shapes[0]
        if self.global_pooling and self.pool == "AVE":
            return (top_diff * (1 / (shape[2] * shape[3]))).expand(shape)
        kernel, stride, pad, ceil_mode, border, missing = self._for_torch(ctx)
        top_diff = padded(top_diff, (0, 0), (-missing[0], -missing[1]))
        bordered_shape = (*shape[:2], *_bordered(shape[2:], border))
        if self.pool == "AVE":
            bordered = _stand_in(ctx, bordered_shape, top_diff)
            diff = aten.avg_pool2d_backward(top_diff, bordered, kernel, stride, pad, ceil_mode, True, None)
        elif self.global_pooling:
            (winners,) = ctx.saved
            diff = aten.adaptive_max_pool2d_backward(top_diff, _stand_in(ctx, shape, winners), winners)
        else:
            (winners,) = ctx.saved
            bordered = _stand_in(ctx, bordered_shape, winners)
            diff = aten.max_pool2d_with_indices_backward(
                top_diff, bordered, kernel, stride, pad, (1, 1), ceil_mode, winners
            )
        crop = (-border[0], -border[1])
        return padded(diff, crop, crop)


def _window_counts(plane: Shape, kernel: Shape, stride: Shape, pad: Shape, ceil: bool, drop_outside: bool) -> Shape:
    """Windows along each axis. torch always drops a last one that starts beyond the bottom; Caffe only if it pads."""
    counts = []
    for size, extent, step, margin in zip(plane, kernel, stride, pad, strict=True):
        last = (size + 2 * margin - extent + (step - 1 if ceil else 0)) // step
        counts.append(last if drop_outside and last * step >= size + margin else last + 1)
    return tuple(counts)


def _bordered(plane: Shape, border: Shape) -> Shape:
    return (plane[0] + 2 * border[0], plane[1] + 2 * border[1])


def _mask(ctx: Context, winners: Tensor, border: Shape) -> Tensor:
    """torch's indices into the bordered plane as indices into the bottom's own."""
    height, width = ctx.bottom_shapes[0][2:]
    require(
        holds_indices(ctx.dtype, height * width),
        f"{ctx.dtype} cannot hold the mask's indices into a plane of {height} by {width}; use a wider dtype.",
    )
    if any(border):
        bordered_width = width + 2 * border[1]
        winners = (winners // bordered_width - border[0]) * width + winners % bordered_width - border[1]
    return winners.to(ctx.dtype)


def _stand_in(ctx: Context, shape: Shape, like: Tensor) -> Tensor:
    """ATen's backward takes the bottom only for its shape and layout, so the real one need not be kept."""
    layout = torch.channels_last if like.stride(1) == 1 and not like.is_contiguous() else torch.contiguous_format
    return torch.empty(shape, dtype=ctx.dtype, device=ctx.device, memory_format=layout)
