"""Take the work that depends only on steady parameters out of the trace, so that it is done once for many runs."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from torchdag.runtime.passes.dead_calls import drop_dead_calls
from torchdag.runtime.trace.host import HOST
from torchdag.runtime.trace.ir import Buffer, Call, Item, Recipe, Trace, View
from torchdag.runtime.trace.sizes import Expr
from torchdag.runtime.trace.views import is_whole


def prepare_weights(trace: Trace) -> None:
    if not trace.steady:
        return
    writers: dict[Buffer, list[int]] = defaultdict(list)
    for position, item in enumerate(trace.calls):
        for buffer in {view.buffer for view in item.writes}:
            writers[buffer].append(position)
    fixed = _fixed_calls(trace, writers)
    read = [view.buffer for position, item in enumerate(trace.calls) if position not in fixed for view in item.reads]

    for buffer in dict.fromkeys(read):
        if buffer in writers and writers[buffer][0] in fixed:
            calls = _calls_for(buffer, writers, fixed)
            if any(view.buffer in trace.steady for call in calls for view in call.reads):
                trace.prepared[buffer] = _recipe(buffer, calls, trace)
    # Each run is now given these values. Other fixed calls stay while something else reads their results.
    stand_ins = {buffer: replace(buffer, given=True) for buffer in trace.prepared}
    trace.calls = [
        item if position in fixed else _reading(item, stand_ins) for position, item in enumerate(trace.calls)
    ]
    trace.prepared = {stand_ins[buffer]: recipe for buffer, recipe in trace.prepared.items()}
    trace.given += trace.prepared
    trace.names |= {buffer: f"prepared{index}" for index, buffer in enumerate(trace.prepared)}
    drop_dead_calls(trace)


def _fixed_calls(trace: Trace, writers: dict[Buffer, list[int]]) -> dict[int, Call]:
    """By position, the calls that give the same in every run, and whose results no other call sees half done."""
    lasting, fixed = trace.lasting_buffers(), dict[int, Call]()
    known = set(trace.steady)
    for position, item in enumerate(trace.calls):
        if isinstance(item, Call) and all(view.buffer in known for view in item.reads) and _can_move(item, lasting):
            fixed[position] = item
            known.update(view.buffer for view in item.writes)

    readers: dict[Buffer, list[int]] = defaultdict(list)
    for position, item in enumerate(trace.calls):
        for view in item.reads:
            readers[view.buffer].append(position)
    doubtful = list(known.difference(trace.steady))
    while doubtful:
        buffer = doubtful.pop()
        early = [position for position in readers[buffer] if position < writers[buffer][-1]]
        if not all(position in fixed for position in (*writers[buffer], *early)):
            for position in (*writers[buffer], *readers[buffer]):
                if call := fixed.pop(position, None):
                    doubtful += [view.buffer for view in (*call.reads, *call.writes) if view.buffer in writers]
    return fixed


def _can_move(call: Call, lasting: set[Buffer]) -> bool:
    return (
        call.op.namespace in ("aten", "torchdag")  # a user's op may draw random numbers, or read a variable
        and call.op is not HOST
        and not call.origin.chains
        and bool(call.writes)
        and all(not view.buffer.given and view.buffer not in lasting for view in call.writes)
        and all(view.buffer.device.type == "cpu" and type(view.buffer.size) is int for view in call.writes)
        and all(is_whole(view) for view in call.results if view)
        and not _has_open_size((*call.args.values(), *call.results))
    )


def _has_open_size(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_open_size, value))
    return isinstance(value, Expr)


def _calls_for(buffer: Buffer, writers: dict[Buffer, list[int]], fixed: dict[int, Call]) -> list[Call]:
    positions, pending = set[int](), [buffer]
    while pending:
        for position in set(writers.get(pending.pop(), ())) - positions:
            positions.add(position)
            pending += [view.buffer for view in fixed[position].reads]
    return [fixed[position] for position in sorted(positions)]


def _recipe(buffer: Buffer, calls: list[Call], trace: Trace) -> Recipe:
    numbers = {buffer: 0}

    def numbered(view: View) -> View:
        return view._replace(buffer=numbers.setdefault(view.buffer, len(numbers)))

    calls = [call.with_views(numbered) for call in calls]
    bases = [trace.params.get(buffer, buffer.size) for buffer in numbers]
    return Recipe(bases, calls, repr((bases, [(call.op, call.args, call.results) for call in calls])))


def _reading(item: Item, stand_ins: dict[Buffer, Buffer]) -> Item:
    if not any(view.buffer in stand_ins for view in item.reads):
        return item
    return item.with_views(lambda view: view._replace(buffer=stand_ins.get(view.buffer, view.buffer)))
