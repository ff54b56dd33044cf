"""Which tasks must wait for which, from the memory that they read and write."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from torchdag.runtime.trace.ir import View
from torchdag.runtime.trace.views import byte_range


class Access(NamedTuple):
    place: Hashable  # a buffer, a base, or the name of an execution chain
    start: int
    end: int
    writes: bool


def accesses(reads: Iterable[View], writes: Iterable[View]) -> list[Access]:
    both = [(view, False) for view in reads] + [(view, True) for view in writes]
    return [Access(view.buffer, *byte_range(view), is_write) for view, is_write in both]


def dependencies(tasks: Sequence[Sequence[Access]]) -> list[list[int]]:
    """For each task, the earlier ones that write what it touches or read what it writes."""
    # Ordering what is only read would be of no use, and would leave guards.
    written = {access.place for access in chain.from_iterable(tasks) if access.writes}
    tasks = [[access for access in task if access.place in written] for task in tasks]
    bounds: dict[Hashable, dict[int, None]] = defaultdict(dict)
    for access in chain.from_iterable(tasks):
        bounds[access.place].update({access.start: None, access.end: None})
    cuts = {place: sorted(points) for place, points in bounds.items()}
    writer: dict[tuple[Hashable, int], int] = {}  # by the stretch between two cuts
    readers: dict[tuple[Hashable, int], list[int]] = defaultdict(list)
    result = []
    for index, task in enumerate(tasks):
        after = set()
        for place, start, end, writes in task:
            for cut in range(bisect.bisect_left(cuts[place], start), bisect.bisect_left(cuts[place], end)):
                after.add(writer.get((place, cut), index))
                if writes:
                    after.update(readers.pop((place, cut), ()))
                    writer[place, cut] = index
                else:
                    readers[place, cut].append(index)
        result.append(sorted(after - {index}))
    return result


def pasts(after: Sequence[Sequence[int]]) -> list[int]:
    """For each task, a set of bits with itself and all tasks that it follows."""
    result: list[int] = []
    for index, earlier in enumerate(after):
        bits = 1 << index
        for other in earlier:
            bits |= result[other]
        result.append(bits)
    return result
