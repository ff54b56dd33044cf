"""The native player, which replays a tape from C++ and without the GIL."""

from typing import Any

import torch

from torchdag.runtime.replay.tape import Instruction, Release, Repeat, Tape, all_instructions, calls_in, views_of
from torchdag.runtime.trace.ir import View
from torchdag.runtime.trace.schemas import schema_of

# The numbers by which the dispatcher knows these.
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


class NativePlayer:
    """The Tape class of csrc/replay/tape.h, loaded with a tape. It serves one run at a time."""

    def __init__(self, tape: Tape, memory_pool: Any) -> None:
        self._native = native = torch.classes.torchdag.Tape(memory_pool)
        # Looking a native method up costs more than calling it.
        self.replay, self._add_view, self._add_call = native.replay, native.add_view, native.add_call
        self._views: dict[tuple[View, int], int] = {}
        add_base = native.add_base
        for size, device in tape.bases:
            add_base(size, device)
        for index, task in enumerate(tape.tasks):
            self._task = index
            for instruction in all_instructions([task]):
                self._add(instruction)
        native.set_ends(tape.given, tape.pooled, tape.returned)
        self._views.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def _add(self, instruction: Instruction) -> None:
        if isinstance(instruction, Release):
            self._native.add_release(instruction.bases)
        elif isinstance(instruction, Repeat):
            clock, reverse, body = instruction
            views = [view for call in calls_in(body) for view in views_of(call)]
            moving = {self._index(view): stride for view in views for own, stride in view.moves if own is clock}
            length = len(list(all_instructions(body)))
            self._native.add_loop(length, clock.count, reverse, list(moving), list(moving.values()))
        else:
            results = [-1 if view is None else self._index(view) for view in instruction.results]
            schema, values = schema_of(instruction.op), self._encode(list(instruction.args.values()))
            self._add_call(schema.name, schema.overload_name, list(instruction.args), values, results)

    def _index(self, view: View) -> int:
        key = view, self._task if view.moves else -1  # loops that run side by side cannot share a view that moves
        if key not in self._views:
            self._views[key] = len(self._views)
            self._add_view(*view[:5])
        return self._views[key]

    def _encode(self, value: Any) -> Any:
        if isinstance(value, View):
            return ("view", self._index(value))
        if isinstance(value, list | tuple):
            return tuple(map(self._encode, value))
        return _MEMORY_FORMATS.index(value) if isinstance(value, torch.memory_format) else value
