"""The twins of max pooling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def _window_parts(window: Sequence[int], bottom: Tensor, top: Tensor) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """For each place in the window, the part of the bottom there, and the part of the top whose windows have one."""

    def along(axis: int) -> Iterator[tuple[slice, slice]]:
        kernel, stride, pad = window[axis::2]
        for shift in range(-pad, kernel - pad):
            first = max(0, -(shift // stride))
            end = max(first, min(top.shape[2 + axis], (bottom.shape[2 + axis] - 1 - shift) // stride + 1))
            yield slice(first * stride + shift, end * stride + shift, stride), slice(first, end)

    for (rows, top_rows), (columns, top_columns) in itertools.product(along(0), along(1)):
        yield (slice(None), slice(None), rows, columns), (slice(None), slice(None), top_rows, top_columns)


def max_pool(bottom: Tensor, window: Sequence[int], out: Tensor, winners: Tensor | None) -> None:
    """``window`` is the height and width of the kernel, stride and pad.

    A float32 winner is its place in the window, and an int64 one its index in the plane.
    """
    out.fill_(torch.finfo(torch.float32).min)
    winners = torch.empty_like(out) if winners is None else winners
    winners.fill_(-1)
    indices = torch.arange(bottom.shape[2:].numel(), device=bottom.device).view(1, 1, *bottom.shape[2:])
    for place, (source, part) in enumerate(_window_parts(window, bottom, out)):
        values = bottom[source]
        wins = (winners[part] < 0) | (values > out[part]) | values.isnan()
        winners[part] = torch.where(wins, indices[source] if winners.dtype == torch.int64 else place, winners[part])
        out[part] = values.where(wins, out[part])


def max_pool_backward(top_diff: Tensor, winners: Tensor, window: Sequence[int], out: Tensor) -> None:
    out.zero_()
    if winners.dtype == torch.int64:
        diffs = top_diff.masked_fill(winners == -1, 0)
        out.view(*out.shape[:2], -1).scatter_add_(2, winners.masked_fill(winners == -1, 0).flatten(2), diffs.flatten(2))
        return
    for place, (source, part) in enumerate(_window_parts(window, out, top_diff)):
        out[source] += top_diff[part].masked_fill(winners[part] != place, 0)
