"""A tape as text: its bases, and then its instructions in the notation of a trace."""

from collections.abc import Iterator, Sequence

from torchdag.runtime.replay.tape import Instruction, Release, Repeat, Tape
from torchdag.runtime.trace.printer import Line, Printer, indented, join_lines, loop_header


def format_tape(tape: Tape) -> str:
    names = {base: f"given{base}" if base < tape.given else f"new{base}" for base in range(len(tape.bases))}
    names |= {base: f"arena{base}" for base in tape.pooled}
    printer = Printer(names)

    def lines(instructions: Sequence[Instruction]) -> Iterator[Line]:
        for instruction in instructions:
            if isinstance(instruction, Repeat):
                yield loop_header(instruction.clock.count, instruction.reverse, instruction.side_by_side)
                yield from indented(lines(instruction.body))
            elif isinstance(instruction, Release):
                yield "", f"release {', '.join(names[base] for base in instruction.bases)}"
            else:
                yield from printer.call(instruction)

    arenas = [("", f"{names[base]} = {tape.bases[base][0]} bytes from the pool") for base in tape.pooled]
    ending = ("", f"return {', '.join(names[base] for base in tape.returned)}".rstrip())
    return join_lines([*arenas, *lines(tape.tasks), ending])
