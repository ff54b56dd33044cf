"""Have the first addition to a zeroed buffer write it instead, as with each parameter's diff in a training step."""

from __future__ import annotations

from dataclasses import replace

from torchdag.runtime.passes.gemm import GEMM
from torchdag.runtime.trace.ir import Buffer, Call, Item, Trace, View, copy_call
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import is_whole


def skip_zeroing(trace: Trace) -> None:
    items: dict[int, Item] = {}
    zeroed: dict[Buffer, int] = {}  # by the call at this position, and not touched since
    for position, item in enumerate(trace.calls):
        if isinstance(item, Call) and len(item.writes) == 1 and is_whole(target := item.writes[0]):
            if target.buffer in zeroed and (first := _without_zeros(item, target)):
                item = first
                del items[zeroed[target.buffer]]
            elif item.op is aten.zero_.default or (item.op is aten.fill_.Scalar and repr(item.args["value"]) == "0"):
                items[position], zeroed[target.buffer] = item, position
                continue
        for view in (*item.reads, *item.writes):
            zeroed.pop(view.buffer, None)
        items[position] = item
    trace.calls = list(items.values())


def _without_zeros(call: Call, target: View) -> Call | None:
    if sum(view.buffer is target.buffer for view in call.reads) != 1:
        return None
    if call.op is GEMM and call.args["start"] == target:
        return replace(call, args={**call.args, "start": None})
    if call.op is aten.addmm_.default and call.args["self"] == target:
        return replace(call, args={**call.args, "beta": 0})
    if call.op is aten.add_.Tensor and isinstance(call.args["other"], View) and call.args.get("alpha", 1) == 1:
        return copy_call(target, call.args["other"], call.origin)
    return None
