"""Add what a layer computes in a half type straight to the float32 diffs of its parameters.

A layer adds to zeros in the scope's dtype, and that part then joins the float32 total. The part would still lose small
terms, such as those of a row that a batch looks up a thousand times, and a loop would need a part for each frame.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch

from torchdag.runtime.passes.batching import is_accumulation
from torchdag.runtime.trace.ir import Buffer, Call, Item, Loop, Trace, View, all_calls, copy_call, map_calls
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import is_whole, new_view


def sum_in_float32(trace: Trace) -> None:
    """Move the additions from each part to its total. A product keeps its half factors, until it has been hoisted."""
    if not any(map(_joins_total, all_calls(trace.calls))):
        return
    users: dict[Buffer, list[Call]] = defaultdict(list)
    for call in all_calls(trace.calls):
        for buffer in {view.buffer for view in (*call.reads, *call.writes)}:
            users[buffer].append(call)
    for buffer in trace.lasting_buffers():
        users.pop(buffer, None)
    trace.calls = _without_parts(trace.calls, users)


def round_half_products(trace: Trace) -> None:
    """torch adds no product of half factors to a float32 total. The product alone is summed in float32, though."""

    def lower(call: Call) -> list[Call]:
        if call.op is not aten.addmm_.default or call.args["self"].dtype == call.args["mat1"].dtype:
            return [call]
        total, left, right = call.args["self"], call.args["mat1"], call.args["mat2"]
        product = new_view(total.shape, left.dtype, total.buffer.device)
        return [
            Call(aten.mm.default, {"self": left, "mat2": right}, (product,), call.origin),
            Call(
                aten.add_.Tensor, {"self": total, "other": product, "alpha": call.args.get("alpha", 1)}, (), call.origin
            ),
        ]

    trace.calls = map_calls(lower, trace.calls)


def _joins_total(call: Call) -> bool:
    """Whether the call adds all of a half buffer to a float32 tensor that is laid out alike."""
    if call.op is not aten.add_.Tensor or call.args.get("alpha", 1) != 1:
        return False
    total, part = call.args["self"], call.args["other"]
    return (
        isinstance(part, View)
        and part.dtype in (torch.bfloat16, torch.float16)
        and total.dtype == torch.float32
        and (part.shape, part.buffer.device) == (total.shape, total.buffer.device)
        and all(size == 1 or a == b for size, a, b in zip(part.shape, part.strides, total.strides, strict=True))
        and is_whole(part)
        and not (part.moves or part.buffer.given)
    )


def _without_parts(items: list[Item], users: dict[Buffer, list[Call]]) -> list[Item]:
    positions = {item: position for position, item in enumerate(items)}
    changes: dict[Item, list[Call]] = {}
    for join in items:
        if not (isinstance(join, Call) and _joins_total(join)):
            continue
        total, part = join.args["self"], join.args["other"]
        calls = users[part.buffer]
        if len(calls) < 2 or calls[-1] is not join or not all(call in positions for call in calls):
            continue
        first, *additions, _ = calls
        between = items[positions[first] : positions[join]]
        if (
            _zeroes(first, part)
            and all(is_accumulation(call, part.buffer) and call.args["self"].dtype == part.dtype for call in additions)
            and all(view.buffer is not total.buffer for item in between for view in (*item.reads, *item.writes))
        ):
            changes[first] = changes[join] = []
            changes |= {call: _added_to(total, call) for call in additions}

    result: list[Item] = []
    for item in items:
        if isinstance(item, Loop):
            result.append(replace(item, calls=_without_parts(item.calls, users)))
        else:
            result += changes.get(item, [item])
    return result


def _zeroes(call: Call, view: View) -> bool:
    return call.op is aten.fill_.Scalar and repr(call.args["value"]) == "0" and call.args["self"] == view


def _added_to(total: View, addition: Call) -> list[Call]:
    """The calls that make an addition to a part at the same place in the total."""
    place = addition.args["self"]
    target = total._replace(offset=total.offset + place.offset, shape=place.shape, strides=place.strides)
    args, calls = {**addition.args, "self": target}, []
    for name in ("other", "source"):  # the terms of add_ and of index_add_
        if isinstance(term := args.get(name), View) and term.dtype != total.dtype:
            args[name] = new_view(term.shape, total.dtype, term.buffer.device)
            calls.append(copy_call(args[name], term, addition.origin))
    return [*calls, replace(addition, args=args)]
