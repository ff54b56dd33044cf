"""Have a product apply the bias, batch norm, shortcut and activation after it, while its sums are in registers."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload

from torchdag.runtime.passes.fusion.expressions import Assignment, Expression, as_assignment
from torchdag.runtime.passes.gemm import GEMM
from torchdag.runtime.passes.lowering.winograd import WINOGRAD
from torchdag.runtime.trace.ir import Buffer, Call, Item, Trace, View, copy_call
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import new_view

STAGES = ("scale", "shift", "start", "slope", "low", "high")  # the arguments of a product, in the order that they apply
# No division: by 0 it would make the scale and the shift infinite, and their sum NaN.
_OPS = {"add": aten.add.Tensor, "sub": aten.sub.Tensor, "mul": aten.mul.Tensor}


def fuse_epilogues(trace: Trace) -> None:
    if not any(isinstance(item, Call) and item.op in (GEMM, WINOGRAD) for item in trace.calls):
        return
    last_uses = {view.buffer: item for item in trace.calls for view in (*item.reads, *item.writes)}
    lasting = trace.lasting_buffers()
    result: dict[Item, None] = {}
    makers: dict[Buffer, Call] = {}  # the products whose results nothing has touched since, the latest last
    written: dict[Buffer, int] = {}  # when each was last written

    for position, original in enumerate(trace.calls):
        item = original
        read = {view.buffer for view in item.reads}.intersection(makers)
        if read and isinstance(item, Call) and (assignment := as_assignment(item)):
            buffer = max(read, key=written.__getitem__)
            product = makers[buffer]
            is_needed_later = buffer.given or buffer in lasting or last_uses[buffer] is not item
            can_wait = all(it.buffer is buffer or written.get(it.buffer, -1) < written[buffer] for it in product.reads)
            is_alike = product.origin.kind == item.origin.kind and not (product.origin.chains or item.origin.chains)
            if can_wait and is_alike and (merged := _merge(product, assignment, is_needed_later)):
                del result[product]
                result |= dict.fromkeys(merged[:-1])
                item = merged[-1]
        for view in (*original.reads, *original.writes):
            makers.pop(view.buffer, None)
        written.update((view.buffer, position) for view in item.writes)
        if isinstance(item, Call) and item.op in (GEMM, WINOGRAD):
            makers[item.args["out"].buffer] = item
        result[item] = None
    trace.calls = list(result)


def _merge(product: Call, assignment: Assignment, is_needed_later: bool) -> list[Call] | None:
    """The calls that work out the numbers for each column, and then the product that makes the assignment too."""
    sums, target = product.args["out"], assignment.target
    source, *others = {view for view in assignment.reads if view.buffer is sums.buffer}
    if others or assignment.summed or target.dtype != torch.float32 or source.offset != sums.offset:
        return None
    if (target != source and is_needed_later) or (steps := _match_axes(sums, source)) is None:
        return None
    epilogue = _Epilogue(product, source, steps)
    if not epilogue.absorb(assignment.value):
        return None
    out = epilogue.args["out"] = epilogue.as_matrix(target)
    merged = replace(product, args=epilogue.args)
    # Sums overwrite their start as they go. Winograd's kernel may have to begin again, so it needs the start intact.
    start = epilogue.args["start"] if product.op is GEMM else None
    clashes = [view for view in merged.reads if view.buffer is out.buffer]
    if not _has_dense_columns(out) or (clashes and (clashes != [out] or start != out)):
        return None
    return [*epilogue.calls, merged]


def _match_axes(sums: View, source: View) -> list[tuple[int, int]] | None:
    """For each axis of the product's result: the source's axis that it runs along, and in steps of how many.

    None unless the two views have the same elements. Groups and their columns share one axis of the source.
    """
    axes, (groups, *_, columns) = list(zip(source.shape, source.strides, strict=True)), sums.shape
    is_joined = sums.strides[0] == columns and (groups * columns, 1) in axes
    steps = []
    for index, axis in enumerate(zip(sums.shape, sums.strides, strict=True)):
        if axis[0] == 1:
            steps.append((0, 0))
        elif is_joined and index in (0, len(sums.shape) - 1):
            steps.append((axes.index((groups * columns, 1)), axis[1]))
        elif axis in axes:
            steps.append((axes.index(axis), 1))
        else:
            return None
    return steps if axes and len({axis for axis, step in steps if step}) == len(axes) else None


def _has_dense_columns(matrix: View) -> bool:
    return matrix.shape[-1] == 1 or matrix.strides[-1] == 1


class _Epilogue:
    """The arguments of a product while it takes on one operation after the other."""

    def __init__(self, product: Call, source: View, steps: list[tuple[int, int]]) -> None:
        self.args: dict[str, Any] = dict(product.args)
        self.calls: list[Call] = []
        self._source, self._steps, self._origin = source, steps, product.origin
        if self.args["start"] and not self.args.get("shift") and (bias := self._row_of(self.args["start"])):
            self.args |= {"start": None, "shift": bias}

    def as_matrix(self, view: View) -> View:
        """An operand of the assignment, with the axes of the product's result."""
        strides = tuple(view.strides[axis] * step for axis, step in self._steps)
        return view._replace(shape=self.args["out"].shape, strides=strides)

    def absorb(self, value: Expression) -> bool:
        """Whether the expression is the source under operations that fit, in the order of the stages."""
        match value:
            case View():
                return value == self._source
            case ("relu", inner):
                return self.absorb(inner) and self._set("low", 0.0)
            case ("maximum" | "minimum" as name, inner, int() | float() as bound) if not math.isnan(bound):
                return self.absorb(inner) and self._set("low" if name == "maximum" else "high", float(bound))
            case ("where", ("gt", sign, 0), inner, ("mul", scaled, slope)) if sign == inner == scaled:
                row = None if self._has_source(slope) else self._per_column(slope)
                return row is not None and self.absorb(inner) and self._set("slope", self._in_memory(row))
            case ("mul_add", first, second, third):
                return self.absorb(("add", ("mul", first, second), third))
            case ("add" | "mul" as name, first, second) if not self._has_source(first):
                return self.absorb(second) and self._apply(name, first)
            case ("add" | "mul" | "sub" as name, first, second):
                return self.absorb(first) and self._apply(name, second)
        return False

    def _has_source(self, value: Expression) -> bool:
        if isinstance(value, View):
            return value == self._source
        return isinstance(value, tuple) and any(map(self._has_source, value))

    def _apply(self, name: str, operand: Expression) -> bool:
        if self._has_source(operand) or self._has_any(STAGES[3:]):
            return False
        row = self._per_column(operand)
        if row is None:
            matrix = self.as_matrix(operand) if isinstance(operand, View) and operand.dtype == torch.float32 else None
            return name == "add" and matrix is not None and _has_dense_columns(matrix) and self._set("start", matrix)
        scale, shift = self.args.get("scale"), self.args.get("shift")
        if name in ("add", "sub"):
            is_first = shift is None and name == "add"
            self.args["shift"] = self._in_memory(row) if is_first else self._compute(_OPS[name], shift or 0.0, row)
            return True
        if self.args["start"]:
            return False
        self.args["scale"] = self._in_memory(row) if scale is None else self._compute(_OPS[name], scale, row)
        self.args["shift"] = shift and self._compute(_OPS[name], shift, row)
        return True

    def _set(self, stage: str, value: Any) -> bool:
        if self._has_any(STAGES[STAGES.index(stage) :]):
            return False
        self.args[stage] = value
        return True

    def _has_any(self, stages: tuple[str, ...]) -> bool:
        return any(self.args.get(stage) is not None for stage in stages)

    def _per_column(self, operand: Expression) -> View | float | None:
        """The operand as a number, or as a row for each group, if it is the same in all rows."""
        if isinstance(operand, View):
            return self._row_of(self.as_matrix(operand)) if operand.dtype == torch.float32 else None
        return operand if isinstance(operand, int | float) else None

    def _row_of(self, matrix: View) -> View | None:
        if any(size != 1 and stride != 0 for size, stride in zip(matrix.shape[1:-1], matrix.strides[1:], strict=False)):
            return None
        (groups, *_, columns), (between, *_, step) = matrix.shape, matrix.strides
        return matrix._replace(shape=(groups, columns), strides=(between, step))

    def _new_row(self) -> View:
        out = self.args["out"]
        return new_view((out.shape[0], out.shape[-1]), out.dtype, out.buffer.device)

    def _in_memory(self, row: View | float) -> View:
        if isinstance(row, View) and _has_dense_columns(row):
            return row
        result = self._new_row()
        if isinstance(row, View):
            self.calls.append(copy_call(result, row, self._origin))
        else:
            self.calls.append(Call(aten.fill_.Scalar, {"self": result, "value": row}, (), self._origin))
        return result

    def _compute(self, op: OpOverload, first: View | float, second: View | float) -> View:
        result = self._new_row()
        self.calls.append(Call(op, {"self": self._in_memory(first), "other": second}, (result,), self._origin))
        return result
