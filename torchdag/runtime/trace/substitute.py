"""A copy of a trace with other sizes: simpler expressions, or one shape's numbers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torchdag.runtime.trace.ir import Buffer, Call, Clock, Item, Loop, Saved, Trace, View
from torchdag.runtime.trace.placeholders import map_numbers
from torchdag.runtime.trace.sizes import Number


class Substitution:
    """Changes every size. A buffer or a clock gets one copy, however often it comes up."""

    def __init__(self, change: Callable[[Number], Number]) -> None:
        self._change = change
        self._copies: dict[Any, Any] = {}

    def trace(self, trace: Trace) -> Trace:
        return replace(
            trace,
            calls=self.items(trace.calls),
            given=[*map(self.buffer, trace.given)],
            params={self.buffer(buffer): ref for buffer, ref in trace.params.items()},
            remembered={key: self.view(view) for key, view in trace.remembered.items()},
            kept={ref: self.value(value) for ref, value in trace.kept.items()},
            returned=[*map(self.view, trace.returned)],
            error_flag=self.value(trace.error_flag),
            names={self.buffer(buffer): name for buffer, name in trace.names.items()},
        )

    def items(self, items: Sequence[Item]) -> list[Item]:
        return [
            replace(item, clock=self.clock(item.clock), calls=self.items(item.calls))
            if isinstance(item, Loop)
            else self.call(item)
            for item in items
        ]

    def call(self, call: Call) -> Call:
        args = {name: self.value(value) for name, value in call.args.items()}
        return Call(call.op, args, self.value(call.results), call.origin)

    def value(self, value: Any) -> Any:
        if type(value) is View:
            return self.view(value)
        if type(value) in (list, tuple):
            return type(value)(map(self.value, value))
        if type(value) is Saved:
            return replace(map_numbers(self._change, replace(value, tensors=())), tensors=self.value(value.tensors))
        return self._change(value)

    def view(self, view: View) -> View:
        if (copy := self._copies.get(view)) is None:
            change = self._change
            buffer = self.buffer(view.buffer) if type(view.buffer) is Buffer else view.buffer
            shape, strides = tuple(map(change, view.shape)), tuple(map(change, view.strides))
            moves = tuple((self.clock(clock), change(stride)) for clock, stride in view.moves)
            copy = self._copies[view] = View(buffer, view.dtype, change(view.offset), shape, strides, moves)
        return copy

    def buffer(self, buffer: Buffer) -> Buffer:
        if buffer not in self._copies:
            self._copies[buffer] = Buffer(**{**vars(buffer), "size": self._change(buffer.size)})
        return self._copies[buffer]

    def clock(self, clock: Clock) -> Clock:
        if clock not in self._copies:
            self._copies[clock] = Clock(self._change(clock.count))
        return self._copies[clock]
