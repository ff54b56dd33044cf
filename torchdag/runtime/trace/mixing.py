"""Follow a batch's rows through recorded calls, to find a call by which one row affects another.

Under a mask, such a call would count the masked rows too. Sizes are those of the shape at hand, so this adds no guard.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, NoReturn

import torch

from torchdag.errors import RunError
from torchdag.runtime.trace.host import HOST
from torchdag.runtime.trace.ir import Buffer, Call, Item, View, all_calls, views_in
from torchdag.runtime.trace.schemas import aten, describe_op
from torchdag.runtime.trace.sizes import Number, assumptions
from torchdag.runtime.trace.stand_ins import MASK

# The last axes of a product's left and right factor, by its name. Those before them are batch axes.
_FACTORS = {
    **dict.fromkeys(["mm", "bmm"], ("self", "mat2")),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
# These work along `dim` in the named arguments only. The others, such as an index, go along with the result.
_READ_ALONG_DIM = ("self", "input", "tensors", "grad_output", "output")
_SCATTERS = ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill")


class RowsMixed(RunError):
    """A masked step computes one row from others."""


class Place(NamedTuple):
    """Where the rows lie in a tensor."""

    axis: int  # from the end, as broadcasting counts
    run: int  # how many neighbours along it are of one row; above 1 where the batch has been merged with later axes


class RowTracker:
    def __init__(self, batch: Number, remedy: str) -> None:
        self._batch, self._remedy = _number(batch), remedy
        # The bytes that hold rows, and how many lie from one row to the next. An earlier run's values share a buffer.
        self._strides: dict[Buffer, list[tuple[range, int]]] = {}

    def mark(self, view: View, axis: int) -> None:
        if len(view.shape) > axis and _number(view.shape[axis]) == self._batch:
            self._note(view, Place(axis - len(view.shape), 1))

    def has_rows(self, view: View) -> bool:
        return self._between_rows(view) is not None

    def follow(self, items: Iterable[Item]) -> None:
        """Raises RowsMixed. Where a call's rows cannot be told, it takes the results to have none."""
        for call in all_calls(items):
            if call.op is HOST or call.origin.type == MASK:
                continue
            read = [(name, view) for name, value in call.args.items() for view in views_in(value)]
            read = [(name, view) for name, view in read if self.has_rows(view) and view in call.reads]
            places = [(name, view, self._place(call, view)) for name, view in read if 0 not in _shape(view)]
            for result in call.writes if places else ():
                found = {self._in_result(call, name, view, place, result) for name, view, place in places} - {None}
                if len(found) > 1:
                    self.refuse(call)
                for place in filter(None, found):
                    self._note(result, place)

    def refuse(self, where: Call | str) -> NoReturn:
        if isinstance(where, Call):
            where = where.op.overloadpacket.__name__.strip("_")
        raise RowsMixed(f"It mixes the rows of the batch (in {where}), so masked rows would count. {self._remedy}")

    def _note(self, view: View, place: Place) -> None:
        stride = _number(view.strides[place.axis]) * place.run * view.dtype.itemsize
        if stride and self._batch > 1:
            self._strides.setdefault(view.buffer, []).append((_bytes(view), stride))

    def _between_rows(self, view: View) -> int | None:
        for span, stride in reversed(self._strides.get(view.buffer, ())):
            own = _bytes(view)
            if max(own.start, span.start) < min(own.stop, span.stop):
                return stride
        return None

    def _place(self, call: Call, view: View) -> Place:
        between_rows, shape = self._between_rows(view), _shape(view)
        assert between_rows is not None
        for axis in range(-len(shape), 0):
            stride = _number(view.strides[axis]) * view.dtype.itemsize
            if stride and between_rows % stride == 0 and (stride * shape[axis]) % (between_rows * self._batch) == 0:
                return Place(axis, between_rows // stride)
        self.refuse(call)  # the view has picked some of the rows

    def _in_result(self, call: Call, name: str, view: View, place: Place, result: View) -> Place | None:
        """Where the rows of one argument end up."""
        op, shape, out = call.op.overloadpacket.__name__.rstrip("_"), _shape(view), _shape(result)
        args, axis = describe_op(call.op).defaults | call.args, len(shape) + place.axis
        if torch.Tag.pointwise in call.op.tags or call.op is aten.copy_.default:
            return place
        if op in _FACTORS:
            if (name, place.axis) in zip(_FACTORS[op], (-1, -2), strict=True):
                self.refuse(call)
            return place
        if "batch_norm" in op and args.get("training", "no_training" not in op) and name == "input" and axis != 1:
            self.refuse(call)
        if op == "native_layer_norm" and -place.axis <= len(args["normalized_shape"]):
            self.refuse(call)
        if "_pad" in op and any(args.get("pad", args.get("padding", ()))[-2 * place.axis - 2 :][:2]):
            self.refuse(call)
        if op == "repeat":  # it lays whole batches end to end
            return place
        if op in ("index", "index_put"):
            return self._through_indices(call, name, place, result)
        if op in _SCATTERS and name != "self" and len(shape) != len(out):
            return None
        if op == "index_select" and name == "index":
            return Place(args["dim"] % len(out) - len(out), place.run)

        dims = args.get("dim", args.get("dims"))
        dims = [dim % len(shape) for dim in ([dims] if isinstance(dims, int) else dims or ())]
        if op == "stack":
            return Place(axis + (args["dim"] % len(out) <= axis) - len(out), place.run)
        if axis in dims and (name in _READ_ALONG_DIM or op in _SCATTERS):
            sizes = [_shape(part)[axis] for part in views_in(args.get("tensors")) if 0 not in _shape(part)]
            if op == "cat" and not any(size % (self._batch * place.run) for size in sizes):
                return place  # whole batches, as when two inputs share one pass through a layer
            self.refuse(call)
        if all(size % self._batch for written in call.writes for size in _shape(written)):
            self.refuse(call)
        if len(out) < len(shape):
            axis -= sum(dim < axis for dim in dims)
        keeps_axis = axis < len(out) and out[axis] == shape[place.axis]
        is_sure = axis == 0 or len(out) + len(dims) == len(shape) or len(out) == len(shape)
        return Place(axis - len(out), place.run) if keeps_axis and is_sure else None

    def _through_indices(self, call: Call, name: str, place: Place, result: View) -> Place | None:
        """As `_in_result`, for `x[indices]` and `x[indices] = values`."""
        rank, is_read = len(call.args["self"].shape), "values" not in call.args
        indices = {axis: index for axis, index in enumerate(call.args["indices"]) if index is not None}
        is_indexed = name == "self" and rank + place.axis in indices
        if is_indexed and len(indices) == 1:  # unlike x[arange(batch), label]
            self.refuse(call)
        if name == "self" and not is_read:
            return place
        if any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
            return None

        axes = _axes_of_selection(rank, indices)
        source = place.axis if name == "indices" else axes[place.axis] if name == "values" else rank + place.axis
        if is_indexed:  # the rows are where their index counts them
            counting = [axis for axis, size in enumerate(_shape(indices[source])) if size > 1]
            if len(counting) != 1 or self.has_rows(indices[source]):
                self.refuse(call)
            source = counting[0] - len(indices[source].shape)
        if is_read:
            return Place(axes.index(source) - len(axes), place.run)
        if source < 0:  # the rows go along the axis whose index counts them
            counting = [
                axis
                for axis, index in indices.items()
                if len(index.shape) >= -source and _shape(index)[source] == _shape(result)[axis] > 1
                if not self.has_rows(index)
            ]
            if len(indices) == 1 or not counting:
                self.refuse(call)
            source = counting[0]
        return Place(source - rank, place.run)


def _axes_of_selection(rank: int, indices: Mapping[int, View]) -> list[int]:
    """For each axis of `x[indices]`, the axis of x that it is, or else that of the indices, counted from their end."""
    kept = [axis for axis in range(rank) if axis not in indices]
    are_adjacent = max(indices) - min(indices) + 1 == len(indices)
    start = min(indices) if are_adjacent else 0
    return [*kept[:start], *range(-max(len(index.shape) for index in indices.values()), 0), *kept[start:]]


def _number(size: Number) -> int:
    return assumptions().value(size)


def _shape(view: View) -> list[int]:
    return [*map(_number, view.shape)]


def _bytes(view: View) -> range:
    """From a view's first byte to its last."""
    if any(_number(clock.count) == 0 for clock, _ in view.moves):
        return range(0)  # a frame of an empty sequence would seem to lie on its neighbours
    start, shape = _number(view.offset), _shape(view)
    last = start + sum((size - 1) * _number(stride) for size, stride in zip(shape, view.strides, strict=True))
    return range(0) if 0 in shape else range(start * view.dtype.itemsize, (last + 1) * view.dtype.itemsize)
