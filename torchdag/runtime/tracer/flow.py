"""Where gradients flow in a body, and what the backward reads on the way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from torchdag.runtime.tracer.body import CUSTOM, SCAN, UNIFORM, Body, Operation, Value, signature, values_in
from torchdag.runtime.tracer.gradients import RULES
from torchdag.runtime.tracer.places import refuse


def sources(operation: Operation) -> Iterator[Value]:
    """The values whose gradient may pass through an operation."""
    op, args = operation.op, operation.args
    if not operation.tracked or op is UNIFORM:
        return
    if op is CUSTOM:
        yield from values_in(args[0])
    elif op is SCAN:
        yield from values_in(args)
    else:
        rules = RULES.get(op, {})
        for name, arg in zip(signature(op).names, args, strict=True):
            if name not in rules or rules[name] is not None:
                yield from values_in((arg,))


def find_active(operations: Sequence[Operation], roots: Iterable[Value], ends: Iterable[Value | None]) -> set[Value]:
    """The values, inside loops too, by which a diff goes from the `ends` to the `roots`. Each must have a rule."""
    wanted = {root for root in roots if root.dtype.is_floating_point}
    _spread(operations, wanted)
    active = {end for end in ends if end in wanted}
    _gather(operations, wanted, active)
    return active


def _spread(operations: Sequence[Operation], wanted: set[Value]) -> None:
    """Add the values that depend on wanted ones."""
    for operation in operations:
        if wanted.isdisjoint(sources(operation)):
            continue
        if operation.op is not SCAN:
            wanted.update(it for it in operation.results if it is not None and it.dtype.is_floating_point)
            continue
        sequences, carries, step, _, _ = operation.args
        passed_on = [
            *zip((*sequences, *carries), step.inputs, strict=True),
            *zip(step.outputs, step.inputs[len(sequences) :], strict=False),
            *zip(carries, operation.results, strict=False),  # when there are no frames
            *zip(step.outputs, operation.results, strict=True),
        ]
        known = -1
        while known < len(wanted):  # a frame reads what the one before it wrote
            known = len(wanted)
            wanted.update(later for earlier, later in passed_on if earlier in wanted and later is not None)
            _spread(step.operations, wanted)


def _gather(operations: Sequence[Operation], wanted: set[Value], active: set[Value]) -> None:
    """Add the wanted values that active ones depend on."""
    for operation in reversed(operations):
        if active.isdisjoint(operation.results):
            continue
        if operation.op is SCAN:
            sequences, carries, step, _, _ = operation.args
            stacked = zip(step.outputs[len(carries) :], operation.results[len(carries) :], strict=True)
            active.update(inner for inner, outer in stacked if outer in active)
            active.update(
                wanted.intersection((*step.outputs[: len(carries)], *step.inputs[len(sequences) :], *carries))
            )
            _gather(step.operations, wanted, active)
            active.update(outer for outer, inner in zip(sequences, step.inputs, strict=False) if inner in active)
            continue
        reached = wanted.intersection(sources(operation))
        if operation.op is not CUSTOM:
            _require_rules(operation, reached)
        active |= reached


def _require_rules(operation: Operation, reached: set[Value]) -> None:
    for name, arg in zip(signature(operation.op).names, operation.args, strict=True):
        if name not in RULES.get(operation.op, ()) and not reached.isdisjoint(values_in((arg,))):
            refuse(
                f'torchdag has no gradient of {operation.type} for its argument "{name}". Write it with other ops, '
                "give it a backward in a torch.autograd.Function, or detach that argument if it needs no gradient.",
                operation.place,
            )


def read_by_backward(operations: Sequence[Operation], active: set[Value]) -> Iterator[Value]:
    """The values whose numbers the backward reads. Some come more than once."""
    for operation in operations:
        if active.isdisjoint(operation.results):
            continue
        if operation.op is SCAN:
            sequences, _, step, _, mask = operation.args
            yield from read_by_backward(step.operations, active)
            if mask is not None:
                yield step.inputs[len(sequences) - 1]
        elif operation.op is CUSTOM:
            yield from operation.args[2].captured
        else:
            for name, arg in zip(signature(operation.op).names, operation.args, strict=True):
                rule = RULES[operation.op].get(name)
                if rule is not None and not active.isdisjoint(values_in((arg,))):
                    yield from rule.reads(operation)


def made_in(step: Body) -> set[Value | None]:
    """The values that a step has anew in each frame."""
    made: set[Value | None] = set(step.inputs)
    for operation in step.operations:
        made.update(operation.results)
        if operation.op is SCAN:
            made |= made_in(operation.args[2])
    return made
