"""The native player, which replays a tape from C++ and without the GIL."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdag.runtime.replay import entry
from torchdag.runtime.replay.tape import Instruction, Release, Repeat, Tape, all_instructions, calls_in, views_of
from torchdag.runtime.trace.blame import blaming
from torchdag.runtime.trace.compiled import compile_values
from torchdag.runtime.trace.ir import NO_ORIGIN, View
from torchdag.runtime.trace.placeholders import map_numbers
from torchdag.runtime.trace.schemas import describe_op, schema_of
from torchdag.runtime.trace.sizes import Expr, Number, Sizes

# The numbers by which the dispatcher knows these.
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


class _Varying(NamedTuple):
    bases: list[Number]
    views: list[Number]
    loops: list[Number]
    lists: list[Number]
    others: list[tuple[int, int, Any]]


class NativePlayer:
    """The Tape class of csrc/replay/tape.h, loaded with a tape. It serves one run at a time."""

    def __init__(self, tape: Tape, sizes: Sizes, memory_pool: Any) -> None:
        self._native = native = torch.classes.torchdag.Tape(memory_pool)
        self.sizes = sizes
        entry.use_native_functions()
        self.replay = native.replay if entry.replay is None else partial(entry.replay, native, native.address())
        # Looking a native method up costs more than calling it.
        self._resize = native.resize
        self._add_view, self._add_call, add_base = native.add_view, native.add_call, native.add_base
        self._views: dict[tuple[View, int], int] = {}
        # The arguments of the native `resize`, with expressions in them.
        self._varying = _Varying([], [], [], [], [])
        for base, (size, device) in enumerate(tape.bases):
            add_base(sizes.value(size), device)
            if _varies(size):
                self._varying.bases.extend((base, size))
        number = 0
        for index, task in enumerate(tape.tasks):
            self._task = index
            for instruction in all_instructions([task]):
                self._add(instruction, number)
                number += 1
        native.set_ends(tape.given, tape.pooled, tape.returned)
        self._views.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def resize(self, sizes: Sizes) -> None:
        # These are not kept for each shape: small blocks that stay among a run's large ones fragment the heap.
        *lists, others = self._resize_arguments(sizes.given)
        with blaming(NO_ORIGIN):
            self._resize(*(torch.from_numpy(np.array(it, np.int64)) for it in lists), others)
        self.sizes = sizes

    @cached_property
    def _resize_arguments(self) -> Callable[[Sequence[int]], Any]:
        return compile_values((*self._varying[:-1], tuple(self._varying.others)))

    def _add(self, instruction: Instruction, number: int) -> None:
        value = self.sizes.value
        if isinstance(instruction, Release):
            self._native.add_release(instruction.bases)
        elif isinstance(instruction, Repeat):
            clock, reverse, body, side_by_side = instruction
            views = [view for call in calls_in(body) for view in views_of(call)]
            moving = {self._index(view): stride for view in views for own, stride in view.moves if own is clock}
            length = len(list(all_instructions(body)))
            self._native.add_loop(length, value(clock.count), reverse, list(moving), [*map(value, moving.values())])
            if side_by_side:
                self._native.set_side_by_side()
            self._varying.loops.extend((number, clock.count, *moving.values()))
        else:
            results = [-1 if view is None else self._index(view) for view in instruction.results]
            values = []
            for name, argument in instruction.args.items():
                values.append(encoded := self._encode(argument))
                if _varies(encoded):
                    self._add_varying(number, list(describe_op(instruction.op).defaults).index(name), encoded)
                    values[-1] = map_numbers(value, encoded)
            schema = schema_of(instruction.op)
            self._add_call(schema.name, schema.overload_name, list(instruction.args), tuple(values), results)

    def _add_varying(self, number: int, position: int, value: Any) -> None:
        if type(value) is tuple and all(type(it) is int or (type(it) is Expr and not it.is_float) for it in value):
            self._varying.lists.extend((number, position, len(value), *value))
        else:
            self._varying.others.append((number, position, value))

    def _index(self, view: View) -> int:
        key = view, self._task if view.moves else -1  # loops that run side by side cannot share a view that moves
        if (index := self._views.get(key)) is None:
            index = self._views[key] = len(self._views)
            numbers, value = (view.offset, *view.shape, *view.strides), self.sizes.value
            self._add_view(
                view.buffer, view.dtype, value(view.offset), [*map(value, view.shape)], [*map(value, view.strides)]
            )
            if _varies(numbers):
                self._varying.views.extend((index, *numbers))
        return index

    def _encode(self, value: Any) -> Any:
        if isinstance(value, View):
            return ("view", self._index(value))
        if isinstance(value, list | tuple):
            return tuple(map(self._encode, value))
        return _MEMORY_FORMATS.index(value) if isinstance(value, torch.memory_format) else value


def _varies(value: Any) -> bool:
    return type(value) is Expr or (type(value) is tuple and Expr in map(type, value))
