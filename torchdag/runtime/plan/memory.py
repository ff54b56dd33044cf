"""The memory planner: buffers whose lives do not overlap share a stretch of one arena."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import getitem
from typing import NamedTuple

from torchdag.blobs import ALIGNMENT
from torchdag.runtime.trace.ir import Buffer
from torchdag.runtime.trace.sizes import apply, varies


class Life(NamedTuple):
    """The first and the last step that touch a buffer."""

    first: int
    last: int


class Arena:
    """Hands out the best-fitting gap, and grows when there is none."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # start and end, in order

    def take(self, size: int) -> int:
        fits = [(end - start, index) for index, (start, end) in enumerate(self._gaps) if end - start >= size]
        if fits:
            index = min(fits)[1]
            start, end = self._gaps[index]
            self._gaps[index : index + 1] = [(start + size, end)] if start + size < end else []
            return start
        start = self._gaps.pop()[0] if self._gaps and self._gaps[-1][1] == self.size else self.size
        self.size = start + size
        return start

    def give_back(self, start: int, size: int) -> None:
        end, index = start + size, bisect.bisect(self._gaps, (start, start))
        if index < len(self._gaps) and self._gaps[index][0] == end:
            end = self._gaps.pop(index)[1]
        if index and self._gaps[index - 1][1] == start:
            index -= 1
            start = self._gaps.pop(index)[0]
        self._gaps.insert(index, (start, end))


def place(lives: Mapping[Buffer, Life], *, reuse: bool) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in bytes, and the arena's size. Each shape gets a layout of its own."""
    births = [(life.first, False, index) for index, life in enumerate(lives.values())]
    deaths = [(life.last, True, index) for index, life in enumerate(lives.values())] if reuse else []
    events = sorted(births + deaths)

    def layout(*sizes: int) -> tuple[int, ...]:
        """The offsets and then the arena's size, in units of the alignment."""
        arena, units = Arena(), list(map(_units, sizes))
        offsets = [0] * len(units)
        for _, is_death, index in events:
            if is_death:
                arena.give_back(offsets[index], units[index])
            else:
                offsets[index] = arena.take(units[index])
        return (*offsets, arena.size)

    found = apply(layout, *(buffer.size for buffer in lives))
    *offsets, size = (apply(getitem, found, index) * ALIGNMENT for index in range(len(lives) + 1))
    return dict(zip(lives, offsets, strict=True)), size


def _units(size: int) -> int:
    return -(-size // ALIGNMENT) or 1


def place_in_order(
    lives: Mapping[Buffer, Life], users: Mapping[Buffer, Sequence[int]], pasts: Sequence[int]
) -> tuple[dict[Buffer, int], int]:
    """As `place` does, but for tasks that run side by side: sharing memory must not make one wait for another.

    `users` lists the tasks that touch each buffer. Bit n of a task's past says that it follows the task n before it.
    """
    first_tenants: dict[Buffer, Buffer] = {}  # of each buffer's block
    tenants: dict[int, list[Buffer]] = defaultdict(list)  # the latest buffer in each block, by size
    for buffer in sorted(lives, key=lambda buffer: lives[buffer].first):
        tasks = users.get(buffer, ())
        past = -1  # what all of them follow, counted back from the first
        for task in tasks:
            past &= pasts[task] >> (task - tasks[0])
        first_tenants[buffer] = buffer
        blocks = tenants[buffer.size if varies(buffer.size) else _units(buffer.size)]
        for index in reversed(range(len(blocks))[-32:]):
            old = blocks[index]
            if lives[old].last < lives[buffer].first and all(past >> (tasks[0] - user) & 1 for user in users[old]):
                first_tenants[buffer] = first_tenants[blocks.pop(index)]
                break
        blocks.append(buffer)
    offsets, size = place({first: lives[first] for first in first_tenants.values()}, reuse=False)
    return {buffer: offsets[first] for buffer, first in first_tenants.items()}, size
