"""Give each of two threads half of a loop's rows, for all frames.

Where a frame's products are small, waking a second thread for each costs about as much as that thread saves. But the
rows of a batch seldom depend on each other, so each half can run from the first frame to the last without waiting.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

from torchdag.runtime.passes.fusion.codegen import FUSED
from torchdag.runtime.passes.gemm import GEMM
from torchdag.runtime.passes.hoist import LEAST_MATRIX
from torchdag.runtime.trace.ir import Buffer, Call, Clock, Item, Loop, Trace, View
from torchdag.runtime.trace.sizes import Number, varies

LEAST_ROWS = 8
MOST_WEIGHTS = 1 << 17  # of a product; beyond this, threads do better to share its columns, and may be more than two


def split_rows(trace: Trace) -> None:
    trace.calls = _split_all(trace.calls)


def _split_all(items: list[Item]) -> list[Item]:
    return [
        _in_halves(item) or replace(item, calls=_split_all(item.calls)) if isinstance(item, Loop) else item
        for item in items
    ]


def _in_halves(loop: Loop) -> Loop | None:
    calls = [call for call in loop.calls if isinstance(call, Call) and call.op in (GEMM, FUSED)]
    products = [call for call in calls if call.op is GEMM]
    if len(calls) < len(loop.calls) or not all(map(_is_small, products)):
        return None
    # Without a product, only a matrix for each row is enough work to share.
    shapes = [shape for call in calls if call.op is FUSED and len(shape := _row_views(call)[0].shape) == 3]
    matrices = [shape for shape in shapes if not varies(size := shape[1] * shape[2]) and size >= LEAST_MATRIX]
    if not products and not (matrices and prod(matrices[0]) <= MOST_WEIGHTS):
        return None
    rows = products[0].args["out"].shape[1] if products else matrices[0][0]
    written = {view.buffer for view in loop.writes}
    widths: dict[Buffer, tuple[Number, object]] = {}
    axes = [_row_axis(call, rows, written, widths) for call in calls]
    if None in axes or rows < LEAST_ROWS:
        return None

    halves: list[Item] = []
    for start, count in ((0, rows // 2), (rows // 2, rows - rows // 2)):
        clock = Clock(loop.clock.count)
        parts = [_part(call, axis or 0, rows, start, count) for call, axis in zip(calls, axes, strict=True)]
        halves.append(Loop(clock, loop.reverse, [part.with_views(_retimed(loop.clock, clock)) for part in parts]))
    return Loop(Clock(1), False, halves, side_by_side=True)


def _is_small(product: Call) -> bool:
    weights = product.args["b"]
    return len(product.args["out"].shape) == len(weights.shape) == 3 and prod(weights.shape) <= MOST_WEIGHTS


def _row_views(call: Call) -> list[View]:
    """The views that have the rows, which all but a product's weights do."""
    if call.op is GEMM:
        return [view for name in ("out", "a", "start") if (view := call.args[name]) is not None]
    return [*call.args["outputs"], *call.args["inputs"], *call.args["sums"]]


def _row_axis(
    call: Call, rows: Number, written: set[Buffer], widths: dict[Buffer, tuple[Number, object]]
) -> int | None:
    """The axis along which the call can be cut, so that each part keeps to its own rows of all that the loop writes.

    `widths` collects the length of a row in each such buffer, which all calls must agree on.
    """
    sums_all_rows = any(len(view.shape) == 1 for view in call.args.get("sums", ()))
    if sums_all_rows or (call.op is GEMM and call.args["b"].buffer in written):
        return None
    views = _row_views(call)
    for axis in [1] if call.op is GEMM else range(len(views[0].shape)):
        found = [(view, _row_width(view, axis, rows)) for view in views if view.buffer in written]
        if all(
            it is not None and widths.setdefault(view.buffer, (it, view.dtype)) == (it, view.dtype)
            for view, it in found
        ):
            return axis
    return None


def _row_width(view: View, axis: int, rows: Number) -> Number | None:
    """The length of a row, if in every frame the buffer is blocks of `rows` rows, and the axis walks one block."""
    each = _quotient(view.shape[axis], rows)  # a fused call may have merged the rows with their elements
    if each is None or varies(each) or varies(view.strides[axis]) or not (width := each * view.strides[axis]):
        return None
    block = rows * width
    reach = (each - 1) * view.strides[axis]
    for other, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if other != axis and _quotient(stride, block) is None:
            reach += (size - 1) * stride
    column = view.offset % width
    is_aligned = all(
        _quotient(it, block) is not None for it in (view.offset - column, *(step for _, step in view.moves))
    )
    return width if is_aligned and column + reach < width else None


def _quotient(dividend: Number, divisor: Number) -> Number | None:
    """None unless it is whole for every shape."""
    quotient = dividend // divisor
    return quotient if quotient * divisor == dividend else None


def _part(call: Call, axis: int, rows: Number, start: Number, count: Number) -> Call:
    def narrow(view: View) -> View:
        each = view.shape[axis] // rows
        shape = (*view.shape[:axis], count * each, *view.shape[axis + 1 :])
        return view._replace(offset=view.offset + start * each * view.strides[axis], shape=shape)

    part = call.with_views(narrow)
    return replace(part, args={**part.args, "b": call.args["b"]}) if call.op is GEMM else part


def _retimed(old: Clock, new: Clock) -> Callable[[View], View]:
    return lambda view: view._replace(moves=tuple((new if clock is old else clock, step) for clock, step in view.moves))
