"""What each of ATen's view ops makes of a view. A rule takes the op's arguments. None leaves the op to torch."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from torchdag.runtime.trace.ir import View
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.sizes import Number, assumptions, equal
from torchdag.runtime.trace.views import contiguous_strides, narrowed

_TO_THE_END = 2**63 - 1  # what `x[1:]` passes as the end


def axis_of(dim: int, rank: int) -> int:
    """The axis counted from the front. The IndexError leaves the op to torch, which has the message."""
    return range(rank)[dim]


def _with_axes(view: View, axes: Sequence[tuple[Number, Number]]) -> View:
    """The view with these sizes and strides."""
    axis = assumptions().axis
    return view._replace(shape=tuple(axis(size) for size, _ in axes), strides=tuple(stride for _, stride in axes))


def _axes(view: View) -> list[tuple[Number, Number]]:
    return list(zip(view.shape, view.strides, strict=True))


def viewed_as(view: View, sizes: Sequence[Number]) -> View | None:
    count = prod(view.shape)
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes = [count // -prod(sizes) if size == -1 else size for size in sizes]
    shape = tuple(map(assumptions().axis, sizes))
    if any(size < 0 for size in shape) or not equal(prod(shape), count):
        return None
    if count in (0, 1):
        return view._replace(shape=shape, strides=contiguous_strides(shape))
    # Each run of the old axes that lie end to end must become a run of new ones.
    runs: list[tuple[Number, Number]] = []
    for size, stride in _axes(view):
        if size != 1:
            runs.append((size * runs.pop()[0] if runs and equal(runs[-1][1], size * stride) else size, stride))
    strides, (length, stride), done = [], runs.pop(), 1
    for size in reversed(shape):
        if size != 1 and runs and done >= length:
            if not equal(done, length):
                return None
            (length, stride), done = runs.pop(), 1
        strides.append(done * stride)
        done *= size
    return None if runs else view._replace(shape=shape, strides=tuple(reversed(strides)))


def _expand(view: View, sizes: Sequence[Number], implicit: bool) -> View | None:
    added = len(sizes) - len(view.shape)
    if added < 0 or any(size < 0 for size in sizes[:added]):
        return None
    axes = [(size, 0) for size in sizes[:added]]
    for wanted, (size, stride) in zip(sizes[added:], _axes(view), strict=True):
        if wanted == -1 or equal(wanted, size):
            axes.append((size, stride))
        elif size == 1 and wanted >= 0:
            axes.append((wanted, 0))
        else:
            return None
    return _with_axes(view, axes)


def _permute(view: View, dims: Sequence[int]) -> View | None:
    order = [axis_of(dim, len(view.shape)) for dim in dims]
    if sorted(order) != list(range(len(view.shape))):
        return None
    return view._replace(shape=tuple(view.shape[i] for i in order), strides=tuple(view.strides[i] for i in order))


def _transpose(view: View, first: int, second: int) -> View | None:
    order = list(range(len(view.shape)))
    order[first], order[second] = order[second], order[first]
    return _permute(view, order)


def _select(view: View, dim: int, index: Number) -> View | None:
    axes = _axes(view)
    size, stride = axes.pop(dim)
    if index < 0:
        index += size
    return _with_axes(view._replace(offset=view.offset + index * stride), axes) if 0 <= index < size else None


def _slice(view: View, dim: int, start: Number, end: Number, step: Number) -> View | None:
    axes = _axes(view)
    size, stride = axes[dim]

    def clamped(index: Number, least: Number) -> Number:
        return min(max(index + size if index < 0 else index, least), size)

    if step <= 0:
        return None
    start = 0 if start is None else clamped(start, 0)
    end = size if end is None or end == _TO_THE_END else clamped(end, start)
    axes[dim] = (end - start + step - 1) // step, stride * step
    return _with_axes(view._replace(offset=view.offset + start * stride), axes)


def _squeeze(view: View, dims: int | Sequence[int] | None = None) -> View:
    rank = len(view.shape)
    chosen = range(rank) if dims is None else [axis_of(dim, rank) for dim in ([dims] if type(dims) is int else dims)]  # type: ignore[union-attr]
    return _with_axes(view, [axis for index, axis in enumerate(_axes(view)) if axis[0] != 1 or index not in chosen])


def unsqueezed(view: View, dim: int) -> View:
    axes, dim = _axes(view), axis_of(dim, len(view.shape) + 1)
    axes.insert(dim, (1, prod(axes[dim]) if dim < len(axes) else 1))
    return _with_axes(view, axes)


def _as_strided(view: View, sizes: Sequence[Number], strides: Sequence[Number], offset: Number = None) -> View | None:
    view = view._replace(offset=view.offset if offset is None else offset)
    if len(sizes) != len(strides) or any(number < 0 for number in (view.offset, *sizes, *strides)):
        return None
    view = _with_axes(view, list(zip(sizes, strides, strict=True)))
    last = view.offset + sum((size - 1) * stride for size, stride in _axes(view))
    if 0 not in view.shape and last * view.dtype.itemsize >= view.buffer.size:
        raise RuntimeError("as_strided reaches beyond the tensor's memory")
    return view


def _unfold(view: View, dim: int, size: Number, step: Number) -> View | None:
    axes = _axes(view)
    length, stride = axes[dim]
    if not 0 <= size <= length or step <= 0:
        return None
    axes[dim] = (length - size) // step + 1, stride * step
    return _with_axes(view, [*axes, (size, stride)])


def _diagonal(view: View, offset: int, first: int, second: int) -> View | None:
    axes, dims = _axes(view), [axis_of(dim, len(view.shape)) for dim in (first, second)]
    if offset or dims[0] == dims[1]:
        return None
    lengths, strides = zip(*(axes[dim] for dim in dims), strict=True)
    return _with_axes(view, [*(axis for dim, axis in enumerate(axes) if dim not in dims), (min(lengths), sum(strides))])


def _split_with_sizes(view: View, sizes: Sequence[Number], dim: int) -> list[View] | None:
    dim, start, parts = axis_of(dim, len(view.shape)), 0, []
    if any(size < 0 for size in sizes) or not equal(sum(sizes), view.shape[dim]):
        return None
    for size in sizes:
        parts.append(narrowed(view, dim, start, assumptions().axis(size)))
        start += size
    return parts


def _split(view: View, size: Number, dim: int) -> list[View] | None:
    if size <= 0 or view.shape[dim] == 0:
        return None
    count = assumptions().fixed((view.shape[dim] + size - 1) // size)
    return _split_with_sizes(view, [*[size] * (count - 1), view.shape[dim] - size * (count - 1)], dim)


def _unbind(view: View, dim: int) -> list[Any]:
    return [_select(view, dim, index) for index in range(assumptions().fixed(view.shape[dim]))]


VIEW_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.alias.default, aten.detach.default), lambda view: view),
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), viewed_as),
    **dict.fromkeys((aten.as_strided.default, aten._reshape_alias.default), _as_strided),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    **dict.fromkeys((aten.split.Tensor, aten.unsafe_split.Tensor), _split),
    aten.t.default: lambda view: _transpose(view, 0, -1) if len(view.shape) <= 2 else None,
    aten.expand.default: _expand,
    aten.permute.default: _permute,
    aten.transpose.int: _transpose,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.unsqueeze.default: unsqueezed,
    aten.diagonal.default: _diagonal,
    aten.unfold.default: _unfold,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.unbind.int: _unbind,
}
