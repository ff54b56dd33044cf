"""Pooling that weighs each element of a window by its share of the window's sum (Zeiler and Fergus, 2013)."""

from __future__ import annotations

from math import prod

import torch
from torch import Tensor

from torchdag.layers.base import Context, Shape
from torchdag.layers.tensors import aten, widened
from torchdag.layers.windows import Geometry, folded, padded, unfolded


def forward(ctx: Context, bottom: Tensor, geometry: Geometry) -> Tensor:
    """Training draws one element of each window, and testing gives the mean of that draw."""
    problem = "STOCHASTIC pooling takes the values for probabilities, but one is negative. Put a ReLU before it."
    aten._assert_async.msg((bottom < 0).any().logical_not(), problem)
    windows = _windows(ctx, bottom, geometry)
    if not ctx.training:
        top = (windows * windows).sum(-1, keepdim=True) * _inverse_sums(windows)
        ctx.save(bottom, top)
        return top.squeeze(-1)
    running = windows.cumsum(-1)
    share = 1 - ctx.uniform((*ctx.top_shapes[0], 1))  # never 0, which would draw a leading zero
    winners = (running >= share * running[..., -1:]).to(torch.uint8).argmax(-1, keepdim=True)
    ctx.save(winners)
    return windows.gather(-1, winners).squeeze(-1)


def backward(ctx: Context, top_diff: Tensor, geometry: Geometry) -> Tensor:
    top_diff = widened(top_diff).unsqueeze(-1)
    if ctx.training:
        (winners,) = ctx.saved
        diffs = top_diff.new_zeros(*ctx.top_shapes[0], prod(geometry.kernel)).scatter_(-1, winners, top_diff)
    else:
        bottom, top = ctx.saved
        windows = _windows(ctx, bottom, geometry)
        diffs = (2 * windows - top) * (top_diff * _inverse_sums(windows))
    overhang = _overhang(ctx, geometry)
    plane = tuple(size + extra for size, extra in zip(ctx.bottom_shapes[0][2:], overhang, strict=True))
    diff = folded(diffs.unflatten(-1, geometry.kernel), geometry, plane)
    return padded(diff, (0, 0), [-extra for extra in overhang])


def _windows(ctx: Context, bottom: Tensor, geometry: Geometry) -> Tensor:
    """(N, C, H', W', the places in a window). Those outside the bottom hold zeros, which weigh nothing."""
    return unfolded(padded(widened(bottom), (0, 0), _overhang(ctx, geometry)), geometry).flatten(-2)


def _overhang(ctx: Context, geometry: Geometry) -> Shape:
    """How far the last window reaches beyond the padding."""
    along = zip(ctx.bottom_shapes[0][2:], ctx.top_shapes[0][2:], *geometry, strict=True)
    return tuple(
        max((count - 1) * stride + kernel - size - 2 * pad, 0) for size, count, kernel, stride, pad, _ in along
    )


def _inverse_sums(windows: Tensor) -> Tensor:
    sums = windows.sum(-1, keepdim=True)
    # The floor keeps the inverse of a subnormal sum finite.
    return sums.clamp_min(torch.finfo(sums.dtype).tiny).reciprocal().masked_fill(sums <= 0, 0)
