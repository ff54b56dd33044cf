"""A tape: a trace whose buffers have their places, so that it can be replayed.

Each view on a tape lies in a base, which is a whole allocation. The first bases are given by each run, some come from
a pool, and the rest are the results of calls that allocate.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from torchdag.runtime.trace.ir import Call, Clock, View, views_in


class Release(NamedTuple):
    """Frees the result of a call that allocated it."""

    bases: list[int]


class Repeat(NamedTuple):
    """Runs its instructions once for each frame of the clock."""

    clock: Clock
    reverse: bool
    body: list["Instruction"]


Instruction = Call | Release | Repeat


class Tape(NamedTuple):
    bases: list[tuple[int, torch.device]]  # sizes in bytes
    tasks: list[Instruction]  # what an executor schedules
    given: int
    pooled: list[int]
    returned: list[int]


def all_instructions(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """The instructions with those inside loops, each loop before its body. Players number them in this order."""
    for instruction in instructions:
        yield instruction
        if isinstance(instruction, Repeat):
            yield from all_instructions(instruction.body)


def calls_in(instructions: Iterable[Instruction]) -> list[Call]:
    return [call for call in all_instructions(instructions) if isinstance(call, Call)]


def views_of(call: Call) -> list[View]:
    return [view for value in (*call.args.values(), call.results) for view in views_in(value)]
