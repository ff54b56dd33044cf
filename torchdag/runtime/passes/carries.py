"""Let a loop overwrite its state, where nothing reads the states of earlier frames."""

from __future__ import annotations

from collections import defaultdict

from torchdag.dense import extent
from torchdag.runtime.passes.batching import is_elementwise
from torchdag.runtime.trace.ir import Buffer, Call, Item, Loop, Trace, View


def carry_in_place(trace: Trace) -> None:
    if not any(isinstance(item, Loop) for item in trace.calls):
        return
    users: dict[Buffer, list[Item]] = defaultdict(list)
    for item in trace.calls:
        for buffer in {view.buffer for view in (*item.reads, *item.writes) if view.buffer.assembled}:
            users[buffer].append(item)
    lasting = trace.lasting_buffers()
    states = {
        buffer: Buffer(size, buffer.device)
        for buffer, items in users.items()
        if buffer not in lasting and (size := _state_size(buffer, items)) != 0
    }

    def in_place(view: View) -> View:
        return view._replace(buffer=states[view.buffer], offset=0, moves=()) if view.buffer in states else view

    changed = {item for buffer in states for item in users[buffer]}
    trace.calls = [item.with_views(in_place) if item in changed else item for item in trace.calls]
    trace.names |= {state: trace.names[buffer] for buffer, state in states.items() if buffer in trace.names}


def _state_size(buffer: Buffer, users: list[Item]) -> int:
    """The bytes of one state, if one call gives the first, one loop goes through them, and others take the last."""
    if len(users) < 2:
        return 0
    first, loop, *rest = users
    if not (isinstance(first, Call) and isinstance(loop, Loop) and len(first.writes) == 1):
        return 0
    state = first.writes[0]
    step, count = extent(state.shape, state.strides), loop.clock.count
    start, end, present, following = (count * step, 0, step, 0) if loop.reverse else (0, count * step, 0, step)

    def places(views: list[View], moves: tuple[object, ...]) -> set[int | None]:
        """Where those of the views start that are of this buffer; None for one that is not a whole state."""
        return {
            view.offset
            if (view.dtype, view.moves, extent(view.shape, view.strides)) == (state.dtype, moves, step)
            else None
            for view in views
            if view.buffer is buffer
        }

    if places(first.writes, ()) != {start} or places(first.reads, ()):
        return 0
    if any(places(item.writes, ()) or places(item.reads, ()) != {end} for item in rest):
        return 0
    is_overwritten, moves = False, ((loop.clock, step),)
    for item in loop.calls:
        read, written = places(item.reads, moves), places(item.writes, moves)
        if not written <= {following} or not read <= {following if is_overwritten else present}:
            return 0
        if read and written and not is_overwritten and not _is_safe_in_place(item, buffer):
            return 0
        is_overwritten |= bool(written)
    return step * state.dtype.itemsize if is_overwritten else 0


def _is_safe_in_place(item: Item, buffer: Buffer) -> bool:
    layouts = {(view.shape, view.strides) for view in (*item.reads, *item.writes) if view.buffer is buffer}
    return isinstance(item, Call) and is_elementwise(item) and len(layouts) == 1
