"""Fold a call into the only one that reads its result, where one kernel can do the work of both."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from torchdag.runtime.trace.ir import Buffer, Call, Item, Loop, Trace, View, all_calls
from torchdag.runtime.trace.schemas import aten


def fold_sums(trace: Trace) -> None:
    uses = Counter(view.buffer for call in all_calls(trace.calls) for view in (*call.reads, *call.writes))
    uses.update(trace.lasting_buffers())
    trace.calls = _fold(trace.calls, uses)


def _fold(items: list[Item], uses: Counter[Buffer]) -> list[Item]:
    result: dict[int, Item] = {}
    makers: dict[View, tuple[int, Call]] = {}
    last_writes: dict[Buffer, int] = {}
    for position, item in enumerate(items):
        if isinstance(item, Loop):
            item = replace(item, calls=_fold(item.calls, uses))
        elif rule := _RULES.get(item.op):
            for made, maker in [makers[view] for view in item.reads if view in makers]:
                is_unchanged = all(last_writes.get(view.buffer, -1) < made for view in maker.reads)
                if is_unchanged and (folded := rule(maker, item)):
                    item = folded
                    del result[made]
                    break
        if isinstance(item, Call) and item.op in (aten.mm.default, aten.sum.dim_IntList):
            makers.update((view, (position, item)) for view in item.writes if uses[view.buffer] == 2)
        last_writes.update((view.buffer, position) for view in item.writes)
        result[position] = item
    return list(result.values())


def _product_and_addition(first: Call, second: Call) -> Call | None:
    (product,), (out,) = first.writes, second.writes
    others = [view for view in second.reads if view != product]
    if (
        first.op is not aten.mm.default
        or second.args.get("alpha", 1) != 1
        or out.buffer.device.type != "cpu"  # elsewhere the product would start with a copy
        or len(others) != 1
        or any((view.shape, view.dtype) != (product.shape, product.dtype) for view in (*others, out))
        or any(view.strides[-1] != 1 for view in (*others, out))
    ):
        return None
    args = {"self": others[0], "mat1": first.args["self"], "mat2": first.args["mat2"]}
    return Call(aten.addmm.default, args, (out,), first.origin)


def _two_sums(first: Call, second: Call) -> Call | None:
    """One sum in place of two, as when a bias's diff is summed over the batch and then over the frames."""
    if first.op is not second.op or any(call.args.keys() != {"self", "dim"} for call in (first, second)):
        return None
    axes = range(len(first.args["self"].shape))
    if not (first.args["dim"] and second.args["dim"] and first.writes[0].shape):
        return None
    left = [axis for axis in axes if axis not in {axes[dim] for dim in first.args["dim"]}]
    kept = set(left) - {left[dim] for dim in second.args["dim"]}
    return replace(second, args={"self": first.args["self"], "dim": [axis for axis in axes if axis not in kept]})


_RULES = {aten.add.Tensor: _product_and_addition, aten.sum.dim_IntList: _two_sums}
