"""Rules for the ops that join, pad, pick and move elements."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch._ops import OpOverload

from torchdag.runtime.trace.ir import View
from torchdag.runtime.trace.rules.arithmetic import broadcast_shape
from torchdag.runtime.trace.rules.table import (
    Shape,
    elementwise_order,
    new_result,
    rule,
    same_shape,
    samples_of,
    suggested_order,
)
from torchdag.runtime.trace.rules.views import axis_of, unsqueezed, viewed_as
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.sizes import Number, equal


@rule(
    "flip scatter.src scatter.value scatter_add scatter_reduce.two index_add index_copy index_fill.int_Scalar index_put"
)
def _like_first(op: OpOverload, view: View, *_: Any) -> View:
    """These allocate their result, and check their arguments when they are replayed."""
    keeps_order = op in (aten.flip.default, aten.index_put.default, aten.index_fill.int_Scalar)
    return new_result(view.shape, view, elementwise_order(view.shape, [view]) if keeps_order else None)


def _with_size(shape: Shape, dim: int, size: Number) -> list[Number]:
    result = list(shape)
    result[dim] = size
    return result


@rule("topk")
def _topk(op: OpOverload, view: View, k: Number, dim: int, *rest: Any) -> list[View] | None:
    shape = _with_size(view.shape, dim, k)
    if k > view.shape[dim]:
        return None
    return [new_result(shape, sample) for sample in samples_of(op, view, 1, dim, *rest)]


@rule("cat")
def _cat(op: OpOverload, parts: Sequence[View], dim: int) -> View | None:
    shape = _with_size(parts[0].shape, dim, sum(part.shape[dim] for part in parts))
    if not all(same_shape(_with_size(part.shape, dim, shape[dim]), shape) for part in parts):
        return None
    kinds = list({(part.dtype, part.buffer.device): part for part in parts}.values())
    orders = [suggested_order(part) for part in parts]
    return new_result(shape, samples_of(op, kinds, dim)[0], orders[0] if all(orders) else None)


@rule("stack")
def _stack(op: OpOverload, parts: Sequence[View], dim: int) -> View | None:
    """As torch does it, which decides the layout."""
    shape = parts[0].shape
    axis = axis_of(dim, len(shape) + 1)
    if not all(same_shape(part.shape, shape) for part in parts):
        return None
    if axis == len(shape):
        return _cat(aten.cat.default, [unsqueezed(part, axis) for part in parts], axis)
    joined = _cat(aten.cat.default, parts, axis)
    return joined and viewed_as(joined, [*shape[:axis], len(parts), *shape[axis:]])


@rule("roll")
def _roll(op: OpOverload, view: View, shifts: Any, dims: Sequence[int]) -> View:
    return new_result(view.shape, view, suggested_order(view) if dims else None)


@rule("constant_pad_nd")
def _pad(op: OpOverload, view: View, amounts: Sequence[Number], value: Any) -> View | None:
    shape = list(view.shape)
    for axis, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=False), 1):
        if len(amounts) % 2 or shape[-axis] + min(before, 0) + min(after, 0) <= 0:
            return None
        shape[-axis] += before + after
    return new_result(shape, view, suggested_order(view))


@rule("repeat")
def _repeat(op: OpOverload, view: View, counts: Sequence[Number]) -> View | None:
    shape = [1] * (len(counts) - len(view.shape)) + list(view.shape)
    return new_result([size * count for size, count in zip(shape, counts, strict=True)], view)


@rule("index_select")
def _index_select(op: OpOverload, view: View, dim: int, index: View) -> View | None:
    return new_result(_with_size(view.shape, dim, index.shape[0]), view) if len(index.shape) == 1 else None


@rule("index.Tensor")
def _index(op: OpOverload, view: View, indices: Sequence[View | None]) -> View | None:
    """The indices' shape takes the place of their axes if those are neighbours, and else comes first."""
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    if len(indices) > len(view.shape) or any(index.dtype not in (torch.int32, torch.int64) for index in used.values()):
        return None
    if (picked := broadcast_shape([*used.values()])) is None:
        return None
    rest = [size for axis, size in enumerate(view.shape) if axis not in used]
    place = min(used) if max(used) - min(used) < len(used) else 0
    return new_result([*rest[:place], *picked, *rest[place:]], view)


@rule("gather")
def _gather(op: OpOverload, view: View, dim: int, index: View, *_: Any) -> View:
    return new_result(index.shape, view)


@rule("embedding")
def _embedding(op: OpOverload, table: View, index: View, *_: Any) -> View | None:
    return new_result([*index.shape, table.shape[1]], table) if len(table.shape) == 2 else None


@rule("unfold_backward")
def _unfold_backward(op: OpOverload, diff: View, shape: Shape, *_: Any) -> View:
    return new_result(shape, diff)


@rule("slice_backward select_backward")
def _part_backward(op: OpOverload, diff: View, shape: Shape, *_: Any) -> View:
    return new_result(shape, diff)


@rule("reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d")
def _pad_with_edges(op: OpOverload, view: View, amounts: Sequence[Number]) -> View | None:
    return _pad(op, view, amounts, None)


@rule("reflection_pad1d_backward reflection_pad2d_backward replication_pad1d_backward replication_pad2d_backward")
def _edges_backward(op: OpOverload, diff: View, view: View, amounts: Sequence[Number]) -> View | None:
    padded = _pad(op, view, amounts, None)
    if padded is None or not same_shape(padded.shape, diff.shape):
        return None
    return new_result(view.shape, view, suggested_order(view) if len(amounts) == 4 else None)


@rule("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(op: OpOverload, view: View, factor: int) -> View | None:
    *batch, channels, height, width = view.shape
    if factor < 1 or channels == 1:  # the layout then depends on the stride of an axis of size 1
        return None
    if op is aten.pixel_shuffle.default:
        shape = [*batch, channels // factor**2, height * factor, width * factor]
    else:
        shape = [*batch, channels * factor**2, height // factor, width // factor]
    return new_result(shape, view, suggested_order(view)) if equal(prod(shape), prod(view.shape)) else None


@rule("glu")
def _glu(op: OpOverload, view: View, dim: int) -> View | None:
    half, odd = divmod(view.shape[dim], 2)
    return None if odd else new_result(_with_size(view.shape, dim, half), view)
