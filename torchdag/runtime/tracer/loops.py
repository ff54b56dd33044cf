"""Trace a loop: its step runs once, on one frame."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag.runtime.trace.hidden_state import DRAWS, find_state
from torchdag.runtime.trace.placeholders import Placeholder
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.surroundings import Surroundings
from torchdag.runtime.trace.variables import GeneratorState
from torchdag.runtime.tracer.aliases import Alias
from torchdag.runtime.tracer.body import (
    SCAN,
    UNIFORM,
    Body,
    Operation,
    Value,
    all_operations,
    make_body,
    values_in,
)
from torchdag.runtime.tracer.comparing import are_alike
from torchdag.runtime.tracer.masks import RowMask
from torchdag.runtime.tracer.places import refuse
from torchdag.runtime.tracer.tracer import Tracer

# From one frame of each sequence and the carries, the next carries and the tensors to stack.
Step = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]


class UsersStep:
    """A step that runs a user's cell, which might not do the same in every frame."""

    functions: Sequence[Any]  # all of the user's that it calls
    code: Hashable  # the same for steps that run the same code
    executor = "simple"  # of its plans, unless it is part of a net

    def __call__(self, frames: list[Tensor], carries: list[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        raise NotImplementedError


_MOST_REMEMBERED = 1024
_repeatable: set[Hashable] = set()  # the steps that have passed the check, by their code and their ops
_generators: dict[Hashable, list[Any]] = {}  # those of Python and numpy that a step may draw from later, by its code


def scan_tensors(
    tracer: Tracer,
    step: Step,
    sequences: Sequence[Tensor],
    carries: Sequence[Tensor],
    reverse: bool,
    mask: RowMask | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """A loop inside traced code. Gives the last carries and the stacks."""
    results = scan_values(tracer, step, [*map(tracer.value, sequences)], [*map(tracer.value, carries)], reverse, mask)
    tensors = [tracer.tensor(value) for value in results]
    return tensors[: len(carries)], tensors[len(carries) :]


def scan_values(
    tracer: Tracer,
    step: Step,
    sequences: Sequence[Value],
    carries: Sequence[Value],
    reverse: bool,
    mask: RowMask | None,
) -> list[Value]:
    """A tensor from around the step that the step changes, such as a running mean, is carried too."""
    generators = [*map(GeneratorState, _generators.get(step.code, ()))] if isinstance(step, UsersStep) else []
    earlier_writes = len(tracer.written)
    body = _trace_step(tracer, step, sequences, carries, [])
    changed: dict[Alias, Value] = {}  # with their values before the loop
    for root, before in tracer.written[earlier_writes:]:
        if before.number < body.inputs[0].number or before in tracer.outside:
            changed.setdefault(root, before)
    if changed:
        for root, before in changed.items():
            root.value = before
        body = _trace_step(tracer, step, sequences, carries, list(changed))
    if isinstance(step, UsersStep):
        key = step.code, *[id(operation.op) for operation in body.operations]
        if key not in _repeatable or any(generator.has_changed() for generator in generators):
            if len(_repeatable) >= _MOST_REMEMBERED:
                _repeatable.clear()
                _generators.clear()
            _require_repeated(tracer, step, body, lambda: _trace_step(tracer, step, sequences, carries, list(changed)))
            _repeatable.add(key)

    all_carries = (*carries, *changed.values())
    invariants, body = _without_invariants(body)
    tracer.operations += invariants
    count, examples = tracer.shape(sequences[0])[0], [tracer.examples[value] for value in all_carries]
    with tracer.paused():
        for value in body.outputs[len(all_carries) :]:
            example = tracer.examples[value]  # type: ignore[index]
            examples.append(aten.expand.default(example, (count, *example.shape)))
    results = tracer.add(SCAN, (tuple(sequences), all_carries, body, reverse, mask), examples, torch.is_grad_enabled())
    for (root, before), result in zip(changed.items(), results[len(carries) :], strict=False):
        tracer.written.append((root, before))
        root.value, root.version = result, root.version + 1
    return [*results[: len(carries)], *results[len(all_carries) :]]


def _trace_step(
    tracer: Tracer, step: Step, sequences: Sequence[Value], carries: Sequence[Value], changed: Sequence[Alias]
) -> Body:
    with tracer.inner_body() as operations:
        with tracer.paused():
            frames = [tracer.new_value(_frame(tracer.examples[value])) for value in sequences]
        states = [tracer.new_value(tracer.examples[value]) for value in carries]
        own = [tracer.new_value(tracer.examples[root.value]) for root in changed]
        for root, value in zip(changed, own, strict=True):
            root.value, root.version = value, root.version + 1
        following, emitted = step([*map(tracer.tensor, frames)], [*map(tracer.tensor, states)])
        outputs = [*map(tracer.value, following), *(root.value for root in changed), *map(tracer.value, emitted)]
    for before, after in zip(states, outputs, strict=False):
        _require_same_kind(tracer.examples[before], tracer.examples[after])
    return make_body([*frames, *states, *own], operations, outputs)


def _require_repeated(tracer: Tracer, step: UsersStep, first: Body, trace_step: Callable[[], Body]) -> None:
    """One frame stands for all, so the next must do the same, and read nothing that this one has left behind."""

    def trace_again() -> Body:
        with tracer.rehearsal():
            return trace_step()

    surroundings = Surroundings(*step.functions)
    _generators[step.code] = [it.holder for it in surroundings.variables if type(it) is GeneratorState]
    second = trace_again()
    if (state := find_state(surroundings, trace_again)) == DRAWS:
        refuse(f"The cell {state}, but scan traces one frame. Draw with torch.rand, and choose with torch.where.")
    if state or not are_alike(first, second, {value: tensor for value, (tensor, _) in tracer.outside.items()}):
        refuse(
            "The cell computes something else each time that it is called, so it keeps a state of its own, such as a "
            "counter or a tensor in an attribute. scan traces one frame: pass all that changes through `state`, and "
            "fill a cache before the scan."
        )


def _frame(sequence: Tensor) -> Tensor:
    """Real numbers where there are some, since an op may fail on others."""
    if type(sequence) is Placeholder or sequence.shape[0] == 0:
        return aten.full.default(sequence.shape[1:], 1, dtype=sequence.dtype, device=sequence.device)
    return aten.select.int(sequence, 0, 0)


def _require_same_kind(before: Tensor, after: Tensor) -> None:
    if (before.shape, before.dtype) != (after.shape, after.dtype):
        refuse(
            f"The cell turns a state of shape {tuple(before.shape)} in {before.dtype} into one of shape "
            f"{tuple(after.shape)} in {after.dtype}. Give it a first state like the one that it returns."
        )


def _without_invariants(step: Body) -> tuple[list[Operation], Body]:
    """The operations that give the same in every frame, such as a masked weight, and the step without them."""
    varying: set[Value | None] = set(step.inputs)
    invariants, others = [], []
    for operation in step.operations:
        if varying.isdisjoint(values_in(operation.args)) and not _draws(operation):
            invariants.append(operation)
        else:
            others.append(operation)
            varying.update(operation.results)
    return invariants, make_body(step.inputs, others, step.outputs)


def _draws(operation: Operation) -> bool:
    if operation.op is SCAN:
        return any(inner.op is UNIFORM for inner in all_operations(operation.args[2]))
    return operation.op is UNIFORM
