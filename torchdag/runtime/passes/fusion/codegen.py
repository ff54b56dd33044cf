"""Turn a group of assignments into one call of the fused kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from torchdag.kernels.formulas import NUMBERS, SUM
from torchdag.runtime.passes.fusion.expressions import Assignment, Expression
from torchdag.runtime.trace.ir import Buffer, Call, Origin, View
from torchdag.runtime.trace.sizes import Expr

FUSED = torch.ops.torchdag.fused.default


class _Value(NamedTuple):
    formula: str  # or "input" or "constant"
    arguments: tuple[int, ...] = ()  # the numbers of earlier values
    source: Any = None  # a view; an expression in sizes; or a number as text, by which -0.0 is not 0.0 and NaN is NaN


def fused_call(assignments: Sequence[Assignment], private: Collection[Buffer], origin: Origin) -> Call | None:
    """One call for the assignments. Nothing else uses the `private` buffers, so their values need not reach memory."""
    values, outputs, sums = _number_values(assignments)
    carried = {value.source.buffer for value in values if isinstance(value.source, View)}  # from an earlier frame
    stored = {view: value for view, value in outputs.items() if view.buffer not in private or view.buffer in carried}
    if not (stored or sums):
        return None
    steps = _needed_steps(values, [*stored.values(), *sums.values()])
    inputs = {number: value.source for number, value in steps.items() if isinstance(value.source, View)}
    # Only tensors tell the kernel how many constants to sum, and in which dtype to work.
    is_float64 = any(view.dtype == torch.float64 for view in (*stored, *inputs.values(), *sums))
    if private and (not (stored or inputs) or (assignments[0].dtype == torch.float64 and not is_float64)):
        return fused_call(assignments, (), origin)
    outputs = stored
    constants = {
        number: float(value.source) if isinstance(value.source, str) else value.source
        for number, value in steps.items()
        if value.formula == "constant"
    }
    of_sums = {assignment.target: assignment for assignment in assignments if assignment.summed}
    order = next((assignment.order for assignment in of_sums.values()), ())
    views = [*outputs, *inputs.values()]
    operands = _as_planes([*views, *(_spread(of_sums[view]) for view in sums)], order)
    args = {
        "code": _code(steps, inputs, outputs, constants, list(sums.values())),
        "constants": list(constants.values()),
        "inputs": operands[len(outputs) : len(views)],
        "outputs": operands[: len(outputs)],
        "sums": [*map(_as_total, operands[len(views) :])],
    }
    return Call(FUSED, args, (), origin)


def _number_values(assignments: Sequence[Assignment]) -> tuple[list[_Value], dict[View, int], dict[View, int]]:
    """Each distinct value once, and the last value of each view that is written or summed into."""
    numbers: dict[_Value, int] = {}
    outputs: dict[View, int] = {}
    sums: dict[View, int] = {}

    def number(value: _Value) -> int:
        return numbers.setdefault(value, len(numbers))

    def visit(expression: Expression) -> int:
        if isinstance(expression, View):
            return outputs[expression] if expression in outputs else number(_Value("input", (), expression))
        if isinstance(expression, tuple):
            return number(_Value(expression[0], tuple(map(visit, expression[1:]))))
        return number(_Value("constant", (), expression * 1.0 if type(expression) is Expr else repr(float(expression))))

    for assignment in assignments:
        results = sums if assignment.summed else outputs
        results[assignment.target] = visit(assignment.value)
    return list(numbers), outputs, sums


def _needed_steps(values: list[_Value], results: list[int]) -> dict[int, _Value]:
    """The values that the results depend on. A product that only an addition uses becomes a part of that."""
    uses = Counter(results)
    for number in reversed(range(len(values))):
        if uses[number]:
            uses.update(values[number].arguments)
    steps = {number: value for number, value in enumerate(values) if uses[number]}
    for number, value in list(steps.items()):
        if value.formula != "add":
            continue
        for product, other in (value.arguments, value.arguments[::-1]):
            if steps[product].formula == "mul" and uses[product] == 1:
                steps[number] = _Value("mul_add", (*steps.pop(product).arguments, other))
                break
    return steps


def _code(
    steps: dict[int, _Value],
    inputs: dict[int, View],
    outputs: dict[View, int],
    constants: Collection[int],
    sums: list[int],
) -> list[int]:
    """The instructions. A value is computed straight into its output, unless that is an input still to be read."""
    slots = {number: slot for slot, number in enumerate(inputs)}
    slots |= {number: slot for slot, number in enumerate(constants, len(inputs) + len(outputs))}
    first_spare = count = len(slots) + len(outputs)
    last_use = {argument: number for number, value in steps.items() for argument in value.arguments}
    last_use |= {number: max(number, last_use.get(number, 0)) for number in steps}
    in_use = {view: last_use[number] for number, view in inputs.items()}
    code: list[int] = []
    spare: list[int] = []
    late: list[tuple[int, int]] = []  # copies to make at the end

    def add(formula: int, result: int, *arguments: int) -> None:
        code.extend((formula, result, *arguments, *arguments[:1] * (3 - len(arguments))))

    for number, value in steps.items():
        targets = [(slot, view) for slot, (view, it) in enumerate(outputs.items(), len(inputs)) if it == number]
        ready = [slot for slot, view in targets if in_use.get(view, -1) <= number]
        waiting = [slot for slot, _ in targets if slot not in ready]
        spare += {slots[it] for it in value.arguments if last_use[it] == number and slots[it] >= first_spare}
        if value.arguments:
            if not (ready or spare):
                spare, count = [count], count + 1
            slots[number] = ready.pop() if ready else spare.pop()
            add(NUMBERS[value.formula], slots[number], *(slots[it] for it in value.arguments))
        for slot in ready:
            add(NUMBERS["copy"], slot, slots[number])
        for index, summed in enumerate(sums):
            if summed == number:
                add(SUM, index, slots[number])
        if waiting:
            add(NUMBERS["copy"], count, slots[number])
            late += [(slot, count) for slot in waiting]
            count += 1
    for slot, source in late:
        add(NUMBERS["copy"], slot, source)
    return code


def _spread(total: Assignment) -> View:
    """A sum's target in the shape of its terms."""
    strides = list(total.target.strides)
    for axis in total.summed:
        strides.insert(axis, 0)
    return total.target._replace(shape=total.shape, strides=tuple(strides))


def _as_total(spread: View) -> View:
    """The reverse, as the kernel takes it. A sum of all rows has only their columns."""
    if not any(spread.strides[:-1]):
        return spread._replace(shape=spread.shape[-1:], strides=spread.strides[-1:])
    return spread._replace(
        shape=tuple(size if stride else 1 for size, stride in zip(spread.shape, spread.strides, strict=True))
    )


def _as_planes(views: list[View], order: Sequence[int]) -> list[View]:
    """The views with the fewest axes, at least two, in this order or else in that of the first one's memory."""
    shape, leading = views[0].shape, views[0].strides
    axes: list[tuple[int, list[int]]] = []
    for axis in order or sorted(range(len(shape)), key=lambda axis: -leading[axis]):
        size, strides = shape[axis], [view.strides[axis] for view in views]
        if axes and axes[-1][1] == [stride * size for stride in strides]:
            size *= axes.pop()[0]
        axes.append((size, strides))
    while len(axes) < 2:
        axes.insert(0, (1, [0] * len(views)))
    sizes = tuple(size for size, _ in axes)
    return [
        View(view.buffer, view.dtype, view.offset, sizes, tuple(strides[index] for _, strides in axes), view.moves)
        for index, view in enumerate(views)
    ]
