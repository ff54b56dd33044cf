"""Which tasks must wait for which, from the memory that they read and write."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from math import ceil
from typing import NamedTuple

from torchdag.runtime.trace.ir import View
from torchdag.runtime.trace.views import byte_range

# These keep planning linear in the number of tasks. Beyond them, tasks may wait needlessly or share less memory.
MOST_STRETCHES = 64  # into which a buffer is cut
REACH = 4096  # how many tasks back it is known which of them a task follows


class Access(NamedTuple):
    place: Hashable  # a buffer, or the name of an execution chain
    writes: bool
    span: tuple[int, int] | None = None  # in bytes; None for all of the place


def accesses(reads: Iterable[View], writes: Iterable[View]) -> list[Access]:
    found = []
    for views, is_write in (reads, False), (writes, True):
        for view in views:
            start, end = byte_range(view)
            # Making or dropping a base moves its views, so an empty one counts as touching all of it.
            found.append(Access(view.buffer, is_write, None if start == end else (start, end)))
    return found


def dependencies(tasks: Sequence[Sequence[Access]]) -> list[list[int]]:
    """For each task, the earlier ones that write what it touches or read what it writes."""
    # Ordering what is only read would be of no use, and would leave guards.
    bounds: dict[Hashable, dict[int, None]] = {it.place: {} for it in chain.from_iterable(tasks) if it.writes}
    for place, _, span in chain.from_iterable(tasks):
        if place in bounds and span is not None:
            bounds[place].update(dict.fromkeys(span))
    cuts = {place: {point: rank for rank, point in enumerate(sorted(points))} for place, points in bounds.items()}
    writer: dict[tuple[Hashable, int], int] = {}  # by place and stretch
    readers: dict[tuple[Hashable, int], list[int]] = defaultdict(list)
    result = []
    for index, task in enumerate(tasks):
        after = set()
        for place, writes, span in task:
            for stretch in _stretches(span, cuts[place]) if place in cuts else ():
                after.add(writer.get((place, stretch), index))
                if writes:
                    after.update(readers.pop((place, stretch), ()))
                    writer[place, stretch] = index
                else:
                    readers[place, stretch].append(index)
        result.append(sorted(after - {index}))
    return result


def _stretches(span: tuple[int, int] | None, cuts: Mapping[int, int]) -> range:
    """Those that a span touches. A stretch lies between two cuts, or takes in several if the cuts are many."""
    count = max(len(cuts) - 1, 1)
    first, end = (0, count) if span is None else (cuts[span[0]], cuts[span[1]])
    step = ceil(count / MOST_STRETCHES)
    return range(first // step, ceil(end / step))


def pasts(after: Sequence[Sequence[int]]) -> list[int]:
    """For each task, a set of bits: bit n tells that it follows the task n places before it. It follows itself."""
    result: list[int] = []
    within_reach = (1 << REACH) - 1
    for index, earlier in enumerate(after):
        bits = 1
        for other in earlier:
            if index - other < REACH:
                bits |= result[other] << (index - other)
        result.append(bits & within_reach)
    return result
