"""Turn a trace into a tape: give each buffer a home, and each call the overload that writes there."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from torchdag.runtime.plan.memory import Life, place, place_in_order
from torchdag.runtime.plan.schedule import Access, accesses, dependencies, pasts
from torchdag.runtime.replay.tape import Instruction, Release, Repeat, Tape
from torchdag.runtime.trace.ir import (
    NO_ORIGIN,
    Buffer,
    Call,
    Item,
    Loop,
    Trace,
    View,
    all_calls,
    copy_call,
    map_calls,
    map_views,
    owns_result,
)
from torchdag.runtime.trace.schemas import aten, out_form
from torchdag.runtime.trace.views import is_whole, new_view


class Assembly:
    """A trace's tape, and where on it the kept values lie.

    A buffer is given, or made by a call that allocates, or lies in an arena: one that stays in the scope with the kept
    values, or a scratch one that goes back to the pool when the run ends.
    """

    def __init__(self, trace: Trace, *, reuse_memory: bool, concurrent: bool) -> None:
        self.bases: list[tuple[int, torch.device]] = []
        self.homes: dict[Buffer, tuple[int, int]] = {}  # base and offset in bytes
        self.after: list[list[int]] = []  # if it is `concurrent`: for each task, those that it waits for

        items = map_calls(_with_own_results, trace.calls)
        kept, returned = trace.kept_buffers(), {view.buffer: view for view in trace.returned}
        lasting = {*kept, *returned}
        lives = _lives(items, lasting)
        made = {view.buffer: None for call in all_calls(items) if owns_result(call) for view in call.results if view}
        for buffer in (*trace.given, *made, *(buffer for buffer in returned if buffer not in made)):
            self.homes[buffer] = self._add_base(buffer.size, buffer.device), 0
        self._owners = {base: buffer for buffer, (base, _) in self.homes.items()}

        arenas: dict[tuple[torch.device, bool], dict[Buffer, Life]] = defaultdict(dict)
        for buffer, life in lives.items():
            if buffer not in self.homes:
                arenas[buffer.device, buffer in lasting][buffer] = life
        order = _order(items) if concurrent and reuse_memory else None
        pooled = []
        for (device, _), group in arenas.items():
            offsets, size = place_in_order(group, *order) if order else place(group, reuse=reuse_memory)
            pooled.append(self._add_base(size, device))
            self.homes.update((buffer, (pooled[-1], offset)) for buffer, offset in offsets.items())

        self._dying, self._position = defaultdict(list), 0
        for buffer in made:
            if buffer not in lasting:
                self._dying[lives[buffer].last].append(self.homes[buffer][0])
        tasks: list[tuple[Instruction, Item | None]] = []
        for buffer, view in returned.items():
            if buffer not in made:
                options = {"size": view.shape, "stride": view.strides, "dtype": view.dtype, "device": buffer.device}
                tasks.append((Call(aten.empty_strided.default, options, (self.locate(view),), NO_ORIGIN), None))
        tasks += self._instructions(items)
        if concurrent:
            self.after = dependencies([self._accesses(*task) for task in tasks])

        # A run returns the caller's tensors, and then the bases that hold what is kept.
        kept_bases = {base: index for index, base in enumerate(dict.fromkeys(self.homes[buffer][0] for buffer in kept))}
        ends = [*(self.homes[buffer][0] for buffer in returned), *kept_bases]
        self.tape = Tape(self.bases, [task for task, _ in tasks], len(trace.given), pooled, ends)
        self.kept_bases = [self.bases[base] for base in kept_bases]

        def among_kept(view: View) -> View:
            view = self.locate(view)
            return view._replace(buffer=kept_bases[view.buffer])

        self.kept = {name: map_views(among_kept, value) for name, value in trace.kept.items()}

    def locate(self, view: View) -> View:
        base, start = self.homes[view.buffer]
        return View(base, view.dtype, view.offset + start // view.dtype.itemsize, *view[3:])

    def _add_base(self, size: int, device: torch.device) -> int:
        self.bases.append((size, device))
        return len(self.bases) - 1

    def _instructions(self, items: list[Item]) -> list[tuple[Instruction, Item | None]]:
        """Each item's instruction, and then a release of what dies with it. Positions count as in `_lives`."""
        result: list[tuple[Instruction, Item | None]] = []
        for item in items:
            if isinstance(item, Loop):
                body = [instruction for instruction, _ in self._instructions(item.calls)]
                result.append((Repeat(item.clock, item.reverse, body, item.side_by_side), item))
            else:
                result.append((_in_out_form(item.with_views(self.locate)), item))
            result += [(Release([base]), None) for base in self._dying.get(self._position, ())]
            self._position += 1
        return result

    def _accesses(self, task: Instruction, item: Item | None) -> list[Access]:
        """What a task touches. Buffers share a place only where their tasks wait for each other anyway."""
        if item is None:
            bases = task.bases if isinstance(task, Release) else [view.buffer for view in task.writes]  # type: ignore[union-attr]
            return [Access(self._owners[base], writes=True) for base in bases]
        return _touched(item)


def _touched(item: Item) -> list[Access]:
    chains = {name for call in all_calls([item]) for name in call.origin.chains}
    return accesses(item.reads, item.writes) + [Access(name, writes=True) for name in chains]


def _order(items: list[Item]) -> tuple[dict[Buffer, list[int]], list[int]]:
    """For each buffer the items that touch it, and for each item those that it follows anyway."""
    touched = list(map(_touched, items))
    users: dict[Any, list[int]] = defaultdict(list)
    for index, found in enumerate(touched):
        for access in found:
            users[access.place].append(index)
    return users, pasts(dependencies(touched))


def _with_own_results(call: Call) -> list[Call]:
    """A call that allocates cannot make just a part of a buffer, so such a result is copied there."""
    if not owns_result(call):
        return [call]
    results, copies = list(call.results), []
    for index, view in enumerate(call.results):
        if view is not None and (view.moves or not is_whole(view)):
            results[index] = own = new_view(view.shape, view.dtype, view.buffer.device)
            copies.append(copy_call(view, own, call.origin))
    return [Call(call.op, call.args, tuple(results), call.origin), *copies]


def _lives(items: list[Item], lasting: set[Buffer]) -> dict[Buffer, Life]:
    """When each buffer is first and last used. Each call takes one position, and each loop one after its calls."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    loops: list[tuple[Loop, int, int]] = []

    def visit(items: list[Item], position: int) -> int:
        for item in items:
            if isinstance(item, Loop):
                start, position = position, visit(item.calls, position)
                loops.append((item, start, position))
            else:
                for view in (*item.reads, *item.writes):
                    first.setdefault(view.buffer, position)
                    last[view.buffer] = position
            position += 1
        return position

    last.update(dict.fromkeys(lasting, visit(items, 0)))
    for loop, start, end in loops:
        for view in (*loop.reads, *loop.writes):
            buffer = view.buffer
            # What outlives one frame must last through all of them.
            if first[buffer] < start or last[buffer] > end or any(clock is loop.clock for clock, _ in view.moves):
                first[buffer], last[buffer] = min(first[buffer], start), max(last[buffer], end)
    return {buffer: Life(first.get(buffer, 0), end) for buffer, end in last.items()}


def _in_out_form(call: Call) -> Call:
    if call.results and (form := out_form(call.op)):
        overload, argument = form
        return Call(overload, {**call.args, argument: call.results[0]}, (), call.origin)
    return call
