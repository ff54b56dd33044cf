"""Arithmetic on views: what the passes use in place of torch's view ops.

A size here may be an expression. Then `==` holds only for sizes that agree in every shape, and `<` leaves a guard.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch

from torchdag.dense import extent
from torchdag.runtime.trace.ir import Buffer, Clock, View


def new_view(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> View:
    """All of a new, contiguous buffer."""
    return View(Buffer(prod(shape) * dtype.itemsize, device), dtype, 0, shape, contiguous_strides(shape))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def per_axis(values: Sequence[int], axes: int) -> tuple[int, ...]:
    """ATen takes one value for all spatial axes, or one for each."""
    return tuple(values) * axes if len(values) == 1 else tuple(values)


def broadcast(view: View, shape: tuple[int, ...]) -> View:
    strides = (0 if size == 1 else stride for size, stride in zip(view.shape, view.strides, strict=True))
    return view._replace(shape=shape, strides=(0,) * (len(shape) - len(view.shape)) + tuple(strides))


def transposed(view: View) -> View:
    return view._replace(shape=view.shape[::-1], strides=view.strides[::-1])


def moved_axis(view: View, source: int, destination: int) -> View:
    axes = list(range(len(view.shape)))
    axes.insert(destination, axes.pop(source))
    return view._replace(shape=tuple(view.shape[it] for it in axes), strides=tuple(view.strides[it] for it in axes))


def merged(view: View) -> View | None:
    """The first two axes as one, where the strides allow that."""
    (outer, inner, *shape), (outer_stride, inner_stride, *strides) = view.shape, view.strides
    if outer != 1 and inner != 1 and 0 not in (outer, inner) and outer_stride != inner * inner_stride:
        return None
    return view._replace(
        shape=(outer * inner, *shape), strides=(inner_stride if inner not in (0, 1) else outer_stride, *strides)
    )


def is_contiguous(view: View) -> bool:
    return all(size == 1 or view.strides[axis] == prod(view.shape[axis + 1 :]) for axis, size in enumerate(view.shape))


def is_channels_last(view: View) -> bool:
    """Whether the view is (N, C, a plane), with each pixel's channels side by side."""
    return prod(view.shape[2:]) > 1 and view.shape[1] > 1 and view.strides[1] == 1


def is_whole(view: View) -> bool:
    """Whether the view covers each byte of its buffer once, over all frames."""
    axes = [*zip(view.strides, view.shape, strict=True), *((step, clock.count) for clock, step in view.moves)]
    axes, covered = [(stride, size) for stride, size in axes if size != 1], 1
    while axes:
        inner = next((axis for axis in axes if axis[0] == covered), None)
        if inner is None:
            return False
        axes.remove(inner)
        covered *= inner[1]
    return view.offset == 0 and covered * view.dtype.itemsize == view.buffer.size


def byte_range(view: View) -> tuple[int, int]:
    """From the view's first byte to past its last, over all frames."""
    count = extent(view.shape, view.strides)
    if count:
        count += sum((clock.count - 1) * stride for clock, stride in view.moves)
    return view.offset * view.dtype.itemsize, (view.offset + count) * view.dtype.itemsize


def step_of(view: View, clock: Clock) -> int:
    return next((stride for other, stride in view.moves if other is clock), 0)


def stacked(view: View, clock: Clock) -> View:
    """All of the view's frames, along a new first axis."""
    moves = tuple(move for move in view.moves if move[0] is not clock)
    return view._replace(shape=(clock.count, *view.shape), strides=(step_of(view, clock), *view.strides), moves=moves)


def frame_of(view: View, clock: Clock) -> View:
    """One frame of the view's first axis: the reverse of `stacked`."""
    moves = (*view.moves, (clock, view.strides[0])) if view.strides[0] else view.moves
    return view._replace(shape=view.shape[1:], strides=view.strides[1:], moves=moves)


def in_own_frame(view: View, clock: Clock) -> View:
    """The view once its buffer has a copy for each frame. The caller then multiplies the buffer's size."""
    size = view.buffer.size
    return view._replace(moves=(*view.moves, (clock, size // view.dtype.itemsize))) if size else view


def narrowed(view: View, axis: int, start: int, size: int) -> View:
    shape = (*view.shape[:axis], size, *view.shape[axis + 1 :])
    return view._replace(offset=view.offset + start * view.strides[axis], shape=shape)


def disjoint(one: View, two: View) -> bool:
    """Whether two views of one buffer are known to share no element, as the columns of a matrix do not.

    Views that move together are compared in the same frame.
    """
    if one.dtype != two.dtype or one.moves != two.moves:
        return False
    if (
        one.offset + extent(one.shape, one.strides) <= two.offset
        or two.offset + extent(two.shape, two.strides) <= one.offset
    ):
        return True
    for period in dict.fromkeys(stride for stride in (*one.strides, *two.strides) if stride not in (0, 1)):
        first, second = (
            sum((size - 1) * (stride % period) for size, stride in zip(view.shape, view.strides, strict=True))
            for view in (one, two)
        )
        if first < (two.offset - one.offset) % period < period - second:
            return True
    return False
