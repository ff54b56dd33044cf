"""A trace as text: a line for each call, after the op that it came from. docs/running.md explains the notation."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from torchdag.kernels.formulas import FORMULAS, SUM, instructions
from torchdag.runtime.trace.ir import NO_ORIGIN, Call, Item, Loop, Trace, View
from torchdag.runtime.trace.schemas import overwritten_arguments, schema_of
from torchdag.runtime.trace.views import is_contiguous, transposed

Line = tuple[str, str]  # the origin, and the code
# How many of its three arguments a formula uses, where that is not two.
_ARITIES = dict.fromkeys(("copy", "relu", "abs", "sqrt", "rsqrt", "exp", "sigmoid", "tanh"), 1)
_ARITIES |= dict.fromkeys(("expm1", "log1p", "erf"), 1)
_ARITIES |= dict.fromkeys(("mul_add", "where", "threshold_backward"), 3)


def format_trace(trace: Trace) -> str:
    printer = Printer(trace.names)
    lines = list(printer.items(trace.calls))
    if trace.kept:
        lines.append(("", f"keep {', '.join(map(str, trace.kept))}"))
    return join_lines(lines)


def join_lines(lines: Sequence[Line]) -> str:
    width = max((len(origin) for origin, _ in lines), default=0)
    return "\n".join(f"{origin:{width}} | {code}" for origin, code in lines)


def indented(lines: Iterator[Line]) -> Iterator[Line]:
    return ((origin, f"    {code}") for origin, code in lines)


def loop_header(count: int, reverse: bool, side_by_side: bool) -> Line:
    if side_by_side:
        return "", "side by side:"
    return "", f"for each of {count} frames{', backwards' if reverse else ''}:"


class Printer:
    """Calls each buffer by the first value in it, or else by a number."""

    def __init__(self, names: Mapping[Any, Hashable]) -> None:
        self._wanted, self._names, self._taken = names, dict[Any, str](), set[str]()
        self._temporaries = 0

    def items(self, items: Sequence[Item]) -> Iterator[Line]:
        for item in items:
            if isinstance(item, Loop):
                yield loop_header(item.clock.count, item.reverse, item.side_by_side)
                yield from indented(self.items(item.calls))
            else:
                yield from self.call(item)

    def call(self, call: Call) -> Iterator[Line]:
        origin = "" if call.origin is NO_ORIGIN else f"{call.origin.kind} {call.origin.name}"
        if call.op is torch.ops.torchdag.fused.default:
            yield origin, f"fused over {_sizes((*call.args['outputs'], *call.args['inputs'])[0].shape)}:"
            yield from indented(("", step) for step in self._fused_steps(**call.args))
            return
        overwritten, arguments = overwritten_arguments(call.op), []
        for parameter in schema_of(call.op).arguments:
            value = call.args.get(parameter.name, parameter.default_value)
            if parameter.name in overwritten or value is None or value == parameter.default_value:
                continue
            is_tensor = "Tensor" in str(parameter.type)
            arguments.append(self._value(value) if is_tensor else f"{parameter.name}={self._value(value)}")
        targets = [call.args[name] for name in overwritten if call.args.get(name) is not None]
        targets += filter(None, call.results)
        code = f"{call.op.overloadpacket.__name__}({', '.join(arguments)})"
        yield origin, f"{', '.join(map(self._value, targets))} = {code}" if targets else code

    def _fused_steps(
        self, code: list[int], constants: list[float], inputs: list[View], outputs: list[View], sums: list[View]
    ) -> Iterator[str]:
        slots = [*(self._view(view, sized=False) for view in (*inputs, *outputs)), *(f"{it:g}" for it in constants)]

        def slot(index: int) -> str:
            return slots[index] if index < len(slots) else f"r{index - len(slots)}"

        for formula, result, *arguments in instructions(code):
            if formula == SUM:
                name = "row_sums" if sums[result].shape[-1] == 1 else "column_sums"
                yield f"{self._view(sums[result])} = {name}({slot(arguments[0])})"
            else:
                name = list(FORMULAS)[formula]
                yield f"{slot(result)} = {name}({', '.join(map(slot, arguments[: _ARITIES.get(name, 2)]))})"

    def _value(self, value: Any) -> str:
        if isinstance(value, View):
            return self._view(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._value, value))}]"
        return f"{value:g}" if isinstance(value, float) else str(value).removeprefix("torch.")

    def _view(self, view: View, *, sized: bool = True) -> str:
        """The buffer's name, and in brackets the shape and whatever else is not as in a plain float32 tensor."""
        name = self._name(view.buffer)
        details = [_sizes(view.shape)] if sized else []
        if view.dtype != torch.float32:
            details.append(self._value(view.dtype))
        if len(view.shape) == 2 and not is_contiguous(view) and is_contiguous(transposed(view)):
            name += ".T"
        elif not is_contiguous(view):
            details.append(f"strides {','.join(map(str, view.strides))}")
        if view.offset:
            details.append(f"at {view.offset}")
        details += [f"+{stride}/frame" for _, stride in view.moves]
        return f"{name}[{' '.join(details)}]" if details else name

    def _name(self, buffer: Any) -> str:
        if buffer not in self._names:
            if buffer in self._wanted:
                name = str(self._wanted[buffer])
            else:
                name, self._temporaries = f"%{self._temporaries}", self._temporaries + 1
            while name in self._taken:
                name += "'"
            self._names[buffer] = name
            self._taken.add(name)
        return self._names[buffer]


def _sizes(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
