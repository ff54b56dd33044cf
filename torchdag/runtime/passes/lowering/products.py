"""Convolutions as `gemm` on strided views of channels-last blobs, so that no window is copied.

Tensors have torch's axes: (N, C, ...) and (outputs, inputs, ...).
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from math import prod
from operator import floordiv, mul
from typing import NamedTuple

import torch
from torch import Tensor

from torchdag.dense import extent
from torchdag.runtime.trace.placeholders import apply

Sizes = Sequence[int]
_gemm = torch.ops.torchdag.gemm.default
MOST_PARTS = 16  # of a batch, whose weight gradients are summed apart
FEW_CHANNELS = 4
_LANES = 16  # in the widest vector


def new_channels_last(like: Tensor, shape: Sizes, dtype: torch.dtype | None = None) -> Tensor:
    channels, plane = shape[1], shape[2:]
    strides = [channels * prod(plane[axis:]) for axis in range(len(plane) + 1)]
    return like.new_empty_strided(shape, (strides[0], 1, *strides[1:]), dtype=dtype)


def channels_last(blob: Tensor) -> Tensor:
    return blob if blob.stride(1) == 1 or blob.shape[1] == 1 else new_channels_last(blob, blob.shape).copy_(blob)


def padded(blob: Tensor, before: Sizes, after: Sizes) -> Tensor:
    """The blob among zeros, with channels last. The zeros after one row are also those before the next."""
    if not any((*before, *after)):
        return channels_last(blob)
    (batch, channels, *plane), gaps = blob.shape, list(map(max, before, after))
    grid = (batch, channels, *map(sum, zip(plane, gaps, strict=True)))
    shape = (batch, channels, *map(sum, zip(plane, before, after, strict=True)))
    image, *steps = (channels * prod(grid[axis:]) for axis in range(2, len(grid) + 1))
    strides, inside = (image, 1, *steps), sum(map(mul, gaps, steps))
    origin = inside - sum(map(mul, before, steps))

    memory = blob.new_empty(max(origin + extent(shape, strides), batch * image))
    memory.as_strided(blob.shape, strides, inside).copy_(blob)
    for axis, gap in enumerate(gaps, 2):
        if gap:
            memory.as_strided((*grid[:axis], gap, *grid[axis + 1 :]), strides).fill_(0)
    if any(after):
        memory[batch * image :].fill_(0)
    return memory.as_strided(shape, strides, origin)


def as_source(bottom: Tensor, pad: Sizes, *, depthwise: bool) -> Tensor:
    """A bottom as convolutions read it. Interleaving an image's few channels is not worth a copy of its own."""
    if not any(pad) and not depthwise and bottom.shape[1] <= FEW_CHANNELS:
        return bottom
    return padded(bottom, pad, pad)


def _view(tensor: Tensor, *axes: tuple[int, int], shift: int = 0) -> Tensor:
    """A view of the tensor's memory, with a size and a stride for each axis."""
    sizes, strides = zip(*axes, strict=True)
    return tensor.as_strided(sizes, strides, tensor.storage_offset() + shift)


def _axes(tensor: Tensor, sizes: Sizes | None = None, steps: Sizes = ()) -> list[tuple[int, int]]:
    """The size and stride of each spatial axis, or of a walk along it."""
    strides = map(mul, tensor.stride()[2:], steps or itertools.repeat(1))
    return list(zip(sizes or tensor.shape[2:], strides, strict=True))


def _by_group(blob: Tensor, groups: int) -> Tensor:
    """The blob as (groups, N, ..., channels)."""
    width, step = blob.shape[1] // groups, blob.stride(1)
    return _view(blob, (groups, width * step), (blob.shape[0], blob.stride(0)), *_axes(blob), (width, step))


def forward(
    bottom: Tensor, weight: Tensor, bias: Tensor | None, shape: Sizes, stride: Sizes, dilation: Sizes
) -> Tensor:
    """The top of this shape, from a bottom that is already padded and a contiguous weight and bias."""
    (outputs, inputs, *kernel), groups = weight.shape, bottom.shape[1] // weight.shape[1]
    top, width, depth = new_channels_last(bottom, shape), outputs // groups, prod(weight.shape[1:])
    rows, step = ((bottom.shape[0], bottom.stride(0)), *_axes(bottom, shape[2:], stride)), bottom.stride(1)
    windows = _view(bottom, (groups, inputs * step), *rows, (inputs, step), *_axes(bottom, kernel, dilation))
    filters = _view(weight, (groups, width * depth), (inputs, prod(kernel)), *_axes(weight), (width, depth))
    _gemm(windows, filters, None, 0, _by_group(top, groups), shift=None if bias is None else bias.view(groups, width))
    return top


def is_depthwise(weight: Sizes, channels: int) -> bool:
    """Whether each of a bottom's channels has one filter to itself."""
    return weight[1] == 1 and 1 < weight[0] == channels


def depthwise(
    bottom: Tensor, weight: Tensor, bias: Tensor | None, shape: Sizes, stride: Sizes, dilation: Sizes
) -> Tensor:
    """`forward` with one filter for each channel. The channels are the columns, so that they fill the vectors."""
    top, rows = new_channels_last(bottom, shape), ((shape[0], bottom.stride(0)), *_axes(bottom, shape[2:], stride))
    windows = _view(bottom, (1, 0), *rows, *_axes(bottom, weight.shape[2:], dilation), (shape[1], 1))
    shift = None if bias is None else bias.unsqueeze(0)
    _gemm(windows, weight.movedim(0, -1), None, 0, _by_group(top, 1), shift=shift, depthwise=True)
    return top


def weight_gradient(bottom: Tensor, top_diff: Tensor, shape: Sizes, stride: Sizes, dilation: Sizes) -> Tensor:
    """The gradient of a weight of this shape, from the padded bottom."""
    (outputs, inputs, *kernel), batch = shape, bottom.shape[0]
    by_channel = is_depthwise(shape, bottom.shape[1])
    groups = 1 if by_channel else bottom.shape[1] // inputs
    parts = apply(_part_count, batch, top_diff.numel() // prod(shape)) if groups == 1 else 1
    share, width = apply(floordiv, batch, parts), outputs // groups

    def outer(blob: Tensor) -> tuple[int, int]:
        """Parts of the batch, which threads then work on apart, or else the groups."""
        return (parts, share * blob.stride(0)) if groups == 1 else (groups, blob.shape[1] // groups * blob.stride(1))

    pixels = (share, bottom.stride(0)), *_axes(bottom, top_diff.shape[2:], stride)
    channels = [(width, 1)] if by_channel else []
    windows = _view(
        bottom, outer(bottom), *_axes(bottom, kernel, dilation), (inputs, bottom.stride(1)), *pixels, *channels
    )
    diffs = _view(top_diff, outer(top_diff), (share, top_diff.stride(0)), *_axes(top_diff), (width, 1))
    sums = bottom.new_empty((parts * groups, *kernel, inputs, width))
    _gemm(windows, diffs, None, 0, sums, depthwise=by_channel)
    sums = sums.sum(0, keepdim=True) if parts > 1 else sums
    return sums.permute(0, -1, -2, *range(1, len(kernel) + 1)).flatten(0, 1)


def _part_count(batch: int, most: int) -> int:
    return next((count for count in range(min(most, MOST_PARTS), 1, -1) if batch % count == 0), 1)


class _Phase(NamedTuple):
    """Along one axis, every stride-th element of the bottom meets the same taps of the kernel."""

    start: int
    length: int
    first_tap: int
    taps: int
    lowest: int  # the first element of the top that `start` gets a diff from
    highest: int  # the last one that any does


def _phases(size: int, kernel: int, stride: int, pad: int, dilation: int) -> list[_Phase]:
    phases = []
    for start in range(min(stride, size)):
        reach, first_tap = divmod(start + pad, stride)
        count, taps = (size - start + stride - 1) // stride, len(range(first_tap, kernel, stride))
        phases.append(_Phase(start, count, first_tap, taps, reach - (taps - 1) * dilation, reach + count - 1))
    return phases


def bottom_diff(top_diff: Tensor, weight: Tensor, shape: Sizes, stride: Sizes, pad: Sizes, dilation: Sizes) -> Tensor:
    """The diff of a bottom of this shape. On each axis, the stride or the dilation must be 1."""
    diff, (inputs, *_, taps), columns = new_channels_last(top_diff, shape), weight.shape[1:], top_diff.shape[-1]
    gathered, scattered = shape[-1] * taps * -(-inputs // _LANES), columns * -(-taps * inputs // _LANES)
    if (inputs, stride[-1], dilation[-1], pad[-1]) != (shape[1], 1, 1, 0) or 2 * gathered < 3 * scattered:
        _gather(top_diff, weight, stride, pad, dilation, diff, add=False)
        return diff
    # Without padding, many of the windows over a narrow top would be zeros. So a row of the kernel counts as one wide
    # pixel, which each column of the top adds to the bottom. Columns that are `taps` apart do not overlap there.
    wide = weight.movedim(1, -1).contiguous().flatten(-2).movedim(-1, 1).unsqueeze(-1)
    diff.fill_(0)
    for first in range(min(taps, columns)):
        part = top_diff[..., first::taps]
        axes = (diff.shape[0], diff.stride(0)), (taps * inputs, 1), *_axes(diff)[:-1], (part.shape[-1], taps * inputs)
        _gather(part, wide, stride, pad, dilation, _view(diff, *axes, shift=first * inputs), add=True)
    return diff


def _gather(
    top_diff: Tensor, weight: Tensor, stride: Sizes, pad: Sizes, dilation: Sizes, diff: Tensor, add: bool
) -> None:
    """Each element of the bottom's diff is a window of the top's, times the flipped kernel."""
    inputs, groups = weight.shape[1], diff.shape[1] // weight.shape[1]
    width, by_channel = weight.shape[0] // groups, is_depthwise(weight.shape, diff.shape[1])
    phases = list(map(_phases, diff.shape[2:], weight.shape[2:], stride, pad, dilation))
    before = [max([0, *(-phase.lowest for phase in along if phase.taps)]) for along in phases]
    after = [
        max([0, *(phase.highest + 1 - size for phase in along if phase.taps)])
        for along, size in zip(phases, top_diff.shape[2:], strict=True)
    ]
    source = padded(top_diff, before, after)
    for combination in itertools.product(*phases):
        starts, counts, first_taps, taps, lowest, _ = zip(*combination, strict=True)
        rows = (groups, inputs), (diff.shape[0], diff.stride(0)), *_axes(diff, counts, stride)
        out = _view(diff, *rows, (inputs, 1), shift=sum(map(mul, starts, diff.stride()[2:])))
        if 0 in taps:
            out.fill_(0)
            continue
        rows = (groups, width), (source.shape[0], source.stride(0)), *_axes(source, counts)
        shift = sum(map(mul, map(sum, zip(lowest, before, strict=True)), source.stride()[2:]))
        windows = _view(source, *rows, (width, 1), *_axes(source, taps, dilation), shift=shift)
        depth = (width, weight.stride(0)), *_axes(weight, taps, stride)
        shift = sum(map(mul, first_taps, weight.stride()[2:]))
        filters = _view(weight, (groups, width * weight.stride(0)), *depth, (inputs, weight.stride(1)), shift=shift)
        if by_channel:  # the groups take the place of their single columns
            windows, filters, out = (it.transpose(0, -1) for it in (windows.unsqueeze(-1), filters, out))
        _gemm(windows, filters, out if add else None, len(taps), out, depthwise=by_channel)
