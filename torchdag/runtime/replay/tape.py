"""A tape: a trace whose buffers have their places, so that it can be replayed.

Each view on a tape lies in a base, which is a whole allocation. The first bases are given by each run, some come from
a pool, and the rest are the results of calls that allocate.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from torchdag.runtime.trace.ir import Call, Clock, View, views_in
from torchdag.runtime.trace.sizes import Sizes
from torchdag.runtime.trace.substitute import Substitution


class Release(NamedTuple):
    """Frees the result of a call that allocated it."""

    bases: list[int]


class Repeat(NamedTuple):
    """Runs its instructions once for each frame of the clock."""

    clock: Clock
    reverse: bool
    body: list["Instruction"]
    side_by_side: bool = False  # as for a Loop


Instruction = Call | Release | Repeat


class Tape(NamedTuple):
    bases: list[tuple[int, torch.device]]  # sizes in bytes
    tasks: list[Instruction]  # what an executor schedules
    given: int
    pooled: list[int]
    returned: list[int]


class Schedule(NamedTuple):
    """What an executor may know of a plan."""

    tape: Tape
    after: list[list[int]]  # for each task, those that it waits for; empty unless the executor is concurrent
    fresh: set[int]  # the given bases that lie elsewhere in each run, as feeds do and parameters do not
    outputs: int  # so many of the tape's results go to the caller; the others hold what the run keeps
    device: torch.device  # the scope's
    workers: int
    is_native: bool  # whether the native player may be used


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


def with_sizes(tape: Tape, sizes: Sizes) -> Tape:
    """The tape with one shape's numbers in place of its expressions."""
    substitution = Substitution(sizes.value)

    def convert(instruction: Instruction) -> Instruction:
        if isinstance(instruction, Repeat):
            return instruction._replace(
                clock=substitution.clock(instruction.clock), body=[*map(convert, instruction.body)]
            )
        return substitution.call(instruction) if isinstance(instruction, Call) else instruction

    bases = [(sizes.value(size), device) for size, device in tape.bases]
    return tape._replace(bases=bases, tasks=[*map(convert, tape.tasks)])
