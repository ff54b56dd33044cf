"""A tape of ATen calls to replay.

Calls take views, and each view lies in a base. The first bases are given by each run, some come from a pool, and
the rest are the results of calls that allocate.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload


class Clock:
    """Counts the frames of a loop."""

    def __init__(self, count: int) -> None:
        self.count = count


class View(NamedTuple):
    """A tensor without an address."""

    buffer: Any  # a Buffer in a trace, the index of a base on a tape
    dtype: torch.dtype
    offset: int  # in elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    moves: tuple[tuple[Clock, int], ...] = ()  # in a loop, it lies a stride further on for each frame

    @property
    def travel(self) -> int:
        """How much further on it lies in the last frame."""
        return sum((clock.count - 1) * stride for clock, stride in self.moves)

    def within(self, base: Tensor) -> Tensor:
        """The tensor that this view is when its buffer starts where `base` does."""
        start = base.storage_offset() * base.element_size() // self.dtype.itemsize
        empty = torch.empty(0, dtype=self.dtype, device=base.device)
        return empty.set_(base.untyped_storage(), start + self.offset, self.shape, self.strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Invoke(NamedTuple):
    op: OpOverload
    args: dict[str, Any]
    results: tuple[View | None, ...] = ()  # each becomes the memory of its view's base


class Release(NamedTuple):
    bases: list[int]


class Repeat(NamedTuple):
    clock: Clock
    reverse: bool
    steps: list[Step]


Step = Invoke | Release | Repeat


class Tape(NamedTuple):
    bases: list[tuple[int, torch.device]]  # sizes in bytes
    tasks: list[Step]  # what an executor schedules
    given: int
    pooled: list[int]
    returned: list[int]


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """Each loop comes before its own steps. Players number steps in this order."""
    for step in steps:
        yield step
        if isinstance(step, Repeat):
            yield from all_steps(step.steps)
