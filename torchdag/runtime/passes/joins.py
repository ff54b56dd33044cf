"""Compute the parts of a concatenated or padded blob where they lie in it.

This pass turns the joining into copies, and has later calls read the copies. Fusion then drops the originals.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torchdag.runtime.passes.batching import is_elementwise
from torchdag.runtime.trace.ir import Buffer, Call, Item, Trace, View, copy_call, map_calls
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import disjoint, narrowed

MOST_PARTS = 32  # beyond this, one call for all of them is cheaper


def join_in_place(trace: Trace) -> None:
    trace.calls = map_calls(_as_copies, trace.calls)
    _read_copies(trace)


def _as_copies(call: Call) -> Iterable[Call]:
    if call.op is aten.cat.default:
        parts, whole = call.args["tensors"], call.writes[0]
        if len(parts) <= MOST_PARTS and all(len(part.shape) == len(whole.shape) for part in parts):
            return _concatenate(call, whole)
    if call.op is aten.constant_pad_nd.default and min(call.args["pad"], default=0) >= 0:
        return _pad(call, call.writes[0])
    return [call]


def _concatenate(call: Call, whole: View) -> Iterator[Call]:
    axis, start = call.args.get("dim", 0) % len(whole.shape), 0
    for part in call.args["tensors"]:
        yield copy_call(narrowed(whole, axis, start, part.shape[axis]), part, call.origin)
        start += part.shape[axis]


def _pad(call: Call, inside: View) -> Iterator[Call]:
    source, amounts = call.args["self"], call.args["pad"]
    for axis, before, after in zip(reversed(range(len(source.shape))), amounts[::2], amounts[1::2], strict=False):
        for start, size in ((0, before), (before + source.shape[axis], after)):
            if size:
                border = {"self": narrowed(inside, axis, start, size), "value": call.args.get("value", 0)}
                yield Call(aten.fill_.Scalar, border, (), call.origin)
        inside = narrowed(inside, axis, before, source.shape[axis])
    yield copy_call(inside, source, call.origin)


def _read_copies(trace: Trace) -> None:
    """Have the calls after a copy read it in place of its source, if they are element-wise and neither changes."""
    items: list[Item] = trace.calls
    users: dict[Buffer, list[int]] = defaultdict(list)
    for position, item in enumerate(items):
        for buffer in {view.buffer for view in (*item.reads, *item.writes)}:
            users[buffer].append(position)
    lasting = {*trace.given, *trace.lasting_buffers()}

    for position, item in enumerate(items):
        if not isinstance(item, Call) or item.op is not aten.copy_.default:
            continue
        target, source = item.args["self"], item.args["src"]
        if not isinstance(source, View) or source.buffer in lasting or target.buffer.given or 0 in target.shape:
            continue
        readers = [later for later in users[source.buffer] if later > position]
        if (
            (source.dtype, source.shape, source.buffer.device) == (target.dtype, target.shape, target.buffer.device)
            and source.buffer is not target.buffer
            and all(_only_reads(items[later], source) for later in readers)
            and all(
                view.buffer is not target.buffer or (not view.moves and disjoint(view, target))
                for later in users[target.buffer]
                if later > position
                for view in items[later].writes
            )
        ):
            for later in readers:
                items[later] = items[later].with_views(lambda view: target if view == source else view)  # noqa: B023
            users[source.buffer] = [earlier for earlier in users[source.buffer] if earlier <= position]
            users[target.buffer] += readers


def _only_reads(item: Item, source: View) -> bool:
    return (
        isinstance(item, Call)
        and is_elementwise(item)
        and item.writes[0].buffer is not source.buffer
        and all(view == source for view in item.reads if view.buffer is source.buffer)
    )
