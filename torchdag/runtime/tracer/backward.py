"""Go back through a body's operations. Each one's rule gives its arguments' diffs, and a Split sums a value's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.layers import Shape
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.scan import Frame, scan
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.stand_ins import unless_all_masked
from torchdag.runtime.tracer.body import CUSTOM, SCAN, Operation, Value, signature, values_in
from torchdag.runtime.tracer.flow import made_in
from torchdag.runtime.tracer.forward import Announce, Forward
from torchdag.runtime.tracer.gradients import RULES
from torchdag.runtime.tracer.gradients.table import Deferred
from torchdag.runtime.tracer.masks import by_rows


@dataclass
class Backward:
    active: set[Value]
    saved: Mapping[Value, Tensor]
    shapes: Mapping[Value, Shape]
    device: torch.device
    totals: dict[Value, Tensor] = field(default_factory=dict)  # these values' diffs are added in place, as parameters'
    split: Callable[[Sequence[Tensor]], Tensor] = kernels.sum_diffs
    announce: Announce = lambda _: None
    parts: dict[Value, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # one from each reader

    def run(self, operations: Sequence[Operation], seeds: Iterable[tuple[Value | None, Tensor | None]]) -> None:
        for operation in operations:  # a weight's transpose adds straight to the weight's diff
            if operation.op is aten.permute.default and operation.tracked and operation.args[0] in self.totals:
                self.totals[operation.results[0]] = self.totals[operation.args[0]].permute(operation.args[1])  # type: ignore[index]
        for value, diff in seeds:
            self.add(value, diff)
        for operation in reversed(operations):
            if not any(result in self.parts for result in operation.results):
                continue
            self.announce(operation)
            diffs = [result and self.diff(result) for result in operation.results]
            if operation.op is SCAN:
                self._scan(operation, diffs)
            elif operation.op is CUSTOM:
                self._custom(operation, diffs)
            else:
                self._apply_rules(operation, diffs)

    def diff(self, value: Value) -> Tensor | None:
        """All that has flowed to a value."""
        parts = self.parts.get(value)
        if parts and len(parts) > 1:
            parts[:] = [parts[0] + parts[1] if len(parts) == 2 else self.split(parts)]  # an addition can join a product
        return parts[0] if parts else None

    def zeros(self, value: Value) -> Tensor:
        return torch.zeros(self.shapes[value], dtype=value.dtype, device=self.device)

    def or_zeros(self, value: Value, diff: Tensor | None) -> Tensor:
        return self.zeros(value) if diff is None else diff

    def add(self, value: Any, diff: Tensor | Deferred | None) -> None:
        if diff is None or type(value) is not Value or value not in self.active:
            return
        total = self.totals.get(value)
        if isinstance(diff, Deferred):
            if total is not None and total.dtype == value.dtype:
                return diff.add_to(total)
            if total is not None and total.dtype == wide_dtype(value.dtype):
                part = torch.zeros_like(total, dtype=value.dtype)  # the pass sum_in_float32 takes this detour out
                diff.add_to(part)
                total.add_(part)
                return None
            diff = diff.tensor()
        diff = _summed_to(diff, self.shapes[value]).to(value.dtype)
        if total is None:
            self.parts[value].append(diff)
        else:
            total.add_(diff.to(total.device))

    def _apply_rules(self, operation: Operation, diffs: list[Tensor | None]) -> None:
        args, rules = dict(zip(signature(operation.op).names, operation.args, strict=True)), RULES[operation.op]
        wanted = [name for name in rules if rules[name] and not self.active.isdisjoint(values_in((args[name],)))]
        for rule in dict.fromkeys(rules[name] for name in wanted):
            assert rule is not None
            for name, diff in rule.apply(operation, diffs, wanted, self):
                if type(args[name]) is tuple:
                    for value, part in zip(args[name], diff, strict=True):
                        self.add(value, part)
                else:
                    self.add(args[name], diff)

    def _custom(self, operation: Operation, diffs: list[Tensor | None]) -> None:
        inputs, _, backward = operation.args
        tensors = {value: self.saved[value] for value in backward.captured}
        for value, result, diff in zip(backward.inputs, operation.results, diffs, strict=True):
            tensors[value] = self.or_zeros(result, diff)  # type: ignore[arg-type]
        for value, diff in zip(inputs, Forward().run(backward, tensors, None), strict=True):
            self.add(value, diff)

    def _scan(self, operation: Operation, diffs: list[Tensor | None]) -> None:
        sequences, carries, step, reverse, mask = operation.args
        inner, count = made_in(step), self.shapes[sequences[0]][0]
        frames, states = step.inputs[: len(sequences)], step.inputs[len(sequences) :]
        carried = [index for index, state in enumerate(states) if state in self.active]
        emitted = [index for index, value in enumerate(frames) if value in self.active]
        # What all frames read gets the sum of their diffs.
        own = {
            value: torch.zeros(self.shapes[value], dtype=wide_dtype(value.dtype), device=self.device)
            for value in step.captured
            if value in self.active and value not in self.totals
        }

        live_value = None if mask is None else frames[-1]
        if mask is not None:  # these sums count only if a row was live
            own |= {value: torch.zeros_like(self.totals[value]) for value in step.captured if value in self.totals}

        def run_frame(later: list[Tensor], frame: Frame) -> tuple[list[Tensor], list[Tensor]]:
            saved = {value: frame(tensor) if value in inner else tensor for value, tensor in self.saved.items()}
            back = replace(self, saved=saved, totals=self.totals | own, parts=defaultdict(list))

            def if_live(diff: Tensor, other: Tensor | None = None) -> Tensor:
                return diff if live_value is None else by_rows(saved[live_value], diff, other)

            has_rows = [mask is not None and index < mask.states for index in carried]
            seeds = [
                (step.outputs[index], if_live(diff) if is_held else diff)
                for index, diff, is_held in zip(carried, later, has_rows, strict=True)
            ]
            stacked = zip(step.outputs[len(carries) :], diffs[len(carries) :], strict=True)
            seeds += [(value, if_live(frame(diff))) for value, diff in stacked if diff is not None]
            back.run(step.operations, seeds)
            self.announce(operation)
            earlier = [back.or_zeros(states[index], back.diff(states[index])) for index in carried]
            return (
                [
                    if_live(new, old) if is_held else new
                    for new, old, is_held in zip(earlier, later, has_rows, strict=True)
                ],
                [back.or_zeros(frames[index], back.diff(frames[index])) for index in emitted],
            )

        def if_any_live(diff: Tensor) -> Tensor:
            return diff if live_value is None else unless_all_masked(diff, self.saved[live_value])

        last = [self.or_zeros(states[index], diffs[index]) for index in carried]
        first, views = scan(run_frame, count, last, reverse=not reverse)
        for index, diff in zip(carried, first, strict=True):
            self.add(carries[index], diff)
        for index, view in zip(emitted, views, strict=True):
            self.add(sequences[index], if_any_live(Recorder.current().placeholder(view)))
        for value, total in own.items():
            total = if_any_live(total)
            if value in self.totals:
                self.totals[value].add_(total)
            else:
                self.add(value, total)


def _summed_to(diff: Tensor, shape: Shape) -> Tensor:
    """A diff in the shape of an argument that was broadcast."""
    extra = diff.dim() - len(shape)
    if extra < 0:
        return diff.expand(shape)
    axes = [axis for axis, size in enumerate(shape, extra) if size == 1 and diff.shape[axis] != 1]
    if axes:
        diff = diff.sum([*range(extra), *axes], keepdim=True).reshape(shape)
    elif extra:
        diff = diff.sum([*range(extra)])
    return diff if diff.shape == shape else diff.expand(shape)
