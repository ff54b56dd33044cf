"""Rules that turn a call on one frame into calls on all frames at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchdag.runtime.trace.ir import Buffer, Call, Clock, View, copy_call
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import broadcast, is_contiguous, merged, new_view, stacked, step_of, transposed

_ours = torch.ops.torchdag
_ALSO_ELEMENTWISE = {
    *(aten.copy_.default, aten.fill_.Scalar, aten.zero_.default, aten._prelu_kernel.default),
    _ours.split_backward.default,
}
_ROW_BY_ROW = {_ours.normalize_rows.default, _ours.normalize_rows_backward.default}
_ALONG_DIMS = {
    *(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.cat.default, aten.linalg_vector_norm.default),
    *(aten._softmax.default, aten._softmax_backward_data.default),
    *(aten._log_softmax.default, aten._log_softmax_backward_data.default),
}


def is_elementwise(call: Call) -> bool:
    """Whether each element of the call's one result depends only on the same element of its broadcast arguments."""
    tagged = torch.Tag.pointwise in call.op.tags and call.op.overloadpacket not in (aten.masked_fill, aten.masked_fill_)
    return len(call.writes) == 1 and (tagged or call.op in _ALSO_ELEMENTWISE or call.op is aten.masked_fill.Scalar)


def is_accumulation(call: Call, buffer: Buffer) -> bool:
    """Whether all that the call does with the buffer is to add to it."""
    return (
        call.op in (aten.add_.Tensor, aten.addmm_.default, aten.index_add_.default)
        and call.args.get("beta", 1) == 1
        and call.args["self"].buffer is buffer
        and sum(view.buffer is buffer for view in call.reads) == 1
    )


def batched(call: Call, clock: Clock) -> list[Call] | None:
    """The calls that do the work of all frames, or None where there is no rule.

    What the call writes must move with the clock, unless the call only adds to it.
    """
    if any(0 in view.shape for view in (*call.reads, *call.writes)):
        return None
    batch = _Batch(call, clock)
    if call.op in _ROW_BY_ROW and all(map(batch.moves, call.writes)):
        return [call.with_views(batch.stacked)]
    if len(call.writes) != 1:
        return None
    if not batch.moves(call.writes[0]):
        rule = _ACCUMULATIONS.get(call.op)
    elif is_elementwise(call):
        rule = _elementwise
    else:
        rule = _RULES.get(call.op)
    last = rule(batch, dict(call.args)) if rule else None
    return [*batch.preparation, last] if last else None


class _Batch:
    """A call that is being batched, and the calls that must come before the batched one."""

    def __init__(self, call: Call, clock: Clock) -> None:
        self.call, self.clock = call, clock
        self.preparation: list[Call] = []

    def moves(self, view: View) -> bool:
        return bool(step_of(view, self.clock))

    def stacked(self, view: View) -> View:
        return stacked(view, self.clock)

    def rows(self, view: View) -> View:
        """The first axes of all frames, end to end. This may take a copy."""
        frames = self.stacked(view)
        if (rows := merged(frames)) is None or 0 in frames.strides[:2]:
            dense = new_view(frames.shape, view.dtype, view.buffer.device)
            self.preparation.append(copy_call(dense, frames, self.call.origin))
            rows = merged(dense)
        assert rows is not None
        return rows

    def into_rows(self, args: dict[str, Any]) -> Call | None:
        rows = merged(self.stacked(self.call.writes[0]))
        return None if rows is None else self.with_args(args, rows)

    def with_args(self, args: dict[str, Any], *results: View) -> Call:
        return Call(self.call.op, args, results, self.call.origin)


def _elementwise(batch: _Batch, args: dict[str, Any]) -> Call | None:
    call = batch.call
    shape = call.writes[0].shape
    # A tensor with no axes counts for less in type promotion, and may lie on the CPU.
    kinds = {(view.dtype, view.buffer.device) for view in call.reads if view.dtype != torch.bool}
    if len(kinds) > 1 and shape and any(not view.shape for view in call.reads):
        return None
    return call.with_views(lambda view: batch.stacked(broadcast(view, shape)))


def _along_dims(batch: _Batch, args: dict[str, Any]) -> Call | None:
    axes = len(batch.call.reads[0].shape)
    dim = args.get("dim", 0 if batch.call.op is aten.cat.default else None)
    if not axes or any(len(view.shape) != axes for view in batch.call.reads):
        return None
    shifted = dim % axes + 1 if isinstance(dim, int) else [axis % axes + 1 for axis in dim or range(axes)]
    call = batch.call.with_views(batch.stacked)
    return Call(call.op, {**call.args, "dim": shifted}, call.results, call.origin)


def _indices(batch: _Batch, args: dict[str, Any]) -> Call | None:
    return batch.call.with_views(batch.stacked) if is_contiguous(batch.stacked(args["out"])) else None


def _product(batch: _Batch, args: dict[str, Any]) -> Call | None:
    left = "self" if batch.call.op is aten.mm.default else "mat1"
    if batch.moves(args["mat2"]):
        return None
    args[left] = batch.rows(args[left])
    if left == "mat1":
        start = broadcast(args["self"], batch.call.writes[0].shape)
        if batch.moves(start) or start.strides[0]:
            args["self"] = batch.rows(start)
    return batch.into_rows(args)


def _lookup(batch: _Batch, args: dict[str, Any]) -> Call | None:
    if args["dim"] != 0 or batch.moves(args["self"]) or not (args["index"].shape and args["self"].shape):
        return None
    return batch.into_rows({**args, "index": batch.rows(args["index"])})


def _add_sum(batch: _Batch, args: dict[str, Any]) -> Call | None:
    if not (isinstance(other := args["other"], View) and other.dtype.is_floating_point):
        return None
    total = new_view(other.shape, other.dtype, other.buffer.device)
    batch.preparation.append(
        Call(aten.sum.dim_IntList, {"self": batch.stacked(other), "dim": [0]}, (total,), batch.call.origin)
    )
    return batch.with_args({**args, "other": total})


def _add_product(batch: _Batch, args: dict[str, Any]) -> Call:
    left = transposed(batch.rows(transposed(args["mat1"])))
    return batch.with_args({**args, "mat1": left, "mat2": batch.rows(args["mat2"])})


def _add_rows(batch: _Batch, args: dict[str, Any]) -> Call | None:
    if args["dim"] != 0 or not (args["index"].shape and args["source"].shape):
        return None
    return batch.with_args({**args, "index": batch.rows(args["index"]), "source": batch.rows(args["source"])})


Rule = Callable[[_Batch, dict[str, Any]], Call | None]
_RULES: dict[Any, Rule] = {
    **dict.fromkeys(_ALONG_DIMS, _along_dims),
    aten.mm.default: _product,
    aten.addmm.default: _product,
    aten.index_select.default: _lookup,
    _ours.indices.default: _indices,
    _ours.masked_places.default: _indices,
}
_ACCUMULATIONS: dict[Any, Rule] = {
    aten.add_.Tensor: _add_sum,
    aten.addmm_.default: _add_product,
    aten.index_add_.default: _add_rows,
}
