"""Drop a copy by having its source computed where the copy would have put it."""

from __future__ import annotations

from dataclasses import dataclass

from torchdag.runtime.trace.ir import Buffer, Call, Clock, Item, Loop, Trace, View, map_calls, map_views, owns_result
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import is_whole, step_of


@dataclass
class _Use:
    """What happens to a buffer, by the positions of calls."""

    first: int
    last: int = 0
    last_write: int = -1
    writes: int = 0
    owner: View | None = None  # the result, if a call allocates it


def elide_copies(trace: Trace) -> None:
    uses: dict[Buffer, _Use] = {}
    copies: list[tuple[Call, int, list[_Span]]] = []
    _survey(trace.calls, 0, [], uses, copies)
    kept, returned = set(trace.kept_buffers()), {view.buffer for view in trace.returned}
    homes: dict[Buffer, View] = {}  # where a buffer's first element went
    dropped = set()

    for call, position, loops in copies:
        target, source = call.args["self"], call.args["src"]
        if not isinstance(source, View) or source.buffer in homes or source.buffer.given or source.buffer in returned:
            continue
        old, new = uses[source.buffer], uses[target.buffer]
        is_clone = new.writes == 1 and is_whole(target)
        if (
            not target.buffer.given
            and target.buffer is not source.buffer
            and (target.buffer.assembled or is_clone)
            and _same_layout(source, target)
            and old.last_write < position
            and all(_keeps_frames_apart(source, target, old, loop) for loop in loops)
            and not (source.buffer in kept and target.buffer in returned)  # what is returned is the caller's
            and (old.owner is None or (is_clone and old.owner[2:] == target[2:]))
        ):
            moves = tuple(move for move in target.moves if not step_of(source, move[0]))
            homes[source.buffer] = target._replace(moves=moves)
            dropped.add(call)
            new.first, new.last, new.owner = min(old.first, new.first), max(old.last, new.last), old.owner
            if source.buffer in kept:
                kept.add(target.buffer)

    def relocate(view: View) -> View:
        while (home := homes.get(view.buffer)) is not None:
            unit, size = home.dtype.itemsize, view.dtype.itemsize
            moves = tuple((clock, stride * unit // size) for clock, stride in home.moves)
            view = view._replace(
                buffer=home.buffer, offset=view.offset + home.offset * unit // size, moves=view.moves + moves
            )
        return view

    def rewrite(call: Call) -> list[Call]:
        if call in dropped:
            return []
        if any(view.buffer in homes for view in (*call.reads, *call.writes)):
            return [call.with_views(relocate)]
        return [call]

    trace.calls = map_calls(rewrite, trace.calls)
    trace.kept = {name: map_views(relocate, value) for name, value in trace.kept.items()}


@dataclass
class _Span:
    """The positions of a loop's calls."""

    clock: Clock
    first: int
    end: int = 0


def _survey(
    items: list[Item],
    position: int,
    loops: list[_Span],
    uses: dict[Buffer, _Use],
    copies: list[tuple[Call, int, list[_Span]]],
) -> int:
    """Adds the items' buffers to `uses` and their copies to `copies`. Returns the position after the items."""
    for item in items:
        if isinstance(item, Loop):
            span = _Span(item.clock, position)
            span.end = position = _survey(item.calls, position, [*loops, span], uses, copies)
            continue
        for view in (*item.reads, *item.writes):
            uses.setdefault(view.buffer, _Use(position)).last = position
        for view in item.writes:
            use = uses[view.buffer]
            use.last_write, use.writes = position, use.writes + 1
            if owns_result(item):
                use.owner = view
        if item.op is aten.copy_.default:
            copies.append((item, position, loops))
        position += 1
    return position


def _same_layout(source: View, target: View) -> bool:
    return (
        (source.dtype, source.shape, source.buffer.device) == (target.dtype, target.shape, target.buffer.device)
        and all(size == 1 or a == b for size, a, b in zip(source.shape, source.strides, target.strides, strict=True))
        and is_whole(source)
    )


def _keeps_frames_apart(source: View, target: View, use: _Use, loop: _Span) -> bool:
    """Whether the source has the target's frames, or is made anew in each frame."""
    if step := step_of(source, loop.clock):
        return step == step_of(target, loop.clock)
    return loop.first <= use.first and use.last < loop.end
