"""A looping layer's backward as an op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress, islice
from typing import Any

import torch
from torch import Tensor

from torchdag.graph.backward import Need
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import refs
from torchdag.runtime.ops.evaluate import evaluate
from torchdag.runtime.ops.loops import LoopLayout, LoopOp, Span, Values, named, read_by, spans
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.ir import Saved, map_views
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.scan import Frame, scan
from torchdag.runtime.trace.stand_ins import unless_all_masked


@dataclass(frozen=True, eq=False)
class LoopBackward(LoopOp):
    backward_ops: Sequence[Op]
    need: Need
    has_diff: tuple[bool, ...]  # for each top

    @cached_property
    def fixed(self) -> tuple[Ref, ...]:
        """What every frame reads besides the bottoms."""
        return (*self.params, *read_by(self.backward_ops, refs.SESSION))

    @cached_property
    def param_diffs(self) -> tuple[Ref, ...]:
        return tuple(map(refs.param_diff, compress(self.slots, self.need.params)))

    def op(self) -> Op:
        node = self.node
        reads = (refs.saved(node.name), *map(refs.diff, compress(node.tops, self.has_diff)), *self.fixed)
        writes = tuple(map(refs.diff, compress(node.bottoms, self.need.bottoms)))
        return Op("backward", node.name, node.layer.type, self, reads, writes, self.param_diffs, is_loop=True)

    def __call__(self, setting: Setting, saved: Saved, *values: Tensor) -> list[Tensor]:
        step, layout, rest = self.step, saved.layout, iter(values)
        zeros = partial(torch.zeros, dtype=setting.dtype, device=setting.device)
        carries = dict(zip(step.states, map(zeros, layout.state_shapes), strict=True))
        seeds: Values = {}
        for outlet, diff in zip(compress(step.outlets, self.has_diff), rest, strict=False):
            if outlet.kind == "final":
                carries[outlet.value] = diff
            elif outlet.kind == "summed":
                _add_to(seeds, refs.given(outlet.value), diff.expand(layout.frames, *diff.shape))
            else:
                _add_to(seeds, refs.given(outlet.value), diff)
        fixed = named((*self.fixed, *self.param_diffs), rest)
        wanted = list(compress(zip(step.inlets, saved.bottom_shapes, strict=True), self.need.bottoms))
        statics = {refs.diff(inlet.value): shape for inlet, shape in wanted if inlet.kind == "static"}
        totals = {ref: zeros(shape, dtype=wide_dtype(setting.dtype)) for ref, shape in statics.items()}
        sums = fixed | totals
        if self.mask is not None:  # the frames add to sums of their own, which count only if a row was live
            fixed |= {ref: torch.zeros_like(fixed[ref]) for ref in self.param_diffs}
            totals = {ref: torch.zeros_like(total) for ref, total in totals.items()}

        run = self.backward_chunks if layout.chunk else self.backward_frames
        first, stacks = run(setting, fixed, layout, saved.tensors, seeds, list(carries.values()), totals)
        if self.mask is not None:
            for ref in dict.fromkeys((*self.param_diffs, *totals)):
                sums[ref].add_(unless_all_masked((fixed | totals)[ref], saved.tensors[-1]))
        diffs = stacks | {ref: sums[ref].to(setting.dtype) for ref in totals}
        diffs |= named(map(refs.diff, step.states), first)
        shapes = {refs.diff(inlet.value): shape for inlet, shape in wanted}
        return [diffs[ref] if ref in diffs else zeros(shape) for ref, shape in shapes.items()]

    def backward_frames(
        self,
        setting: Setting,
        fixed: Values,
        layout: LoopLayout,
        saved: Sequence[Tensor],
        seeds: Values,
        carries: list[Tensor],
        totals: Values,
    ) -> tuple[list[Tensor], Values]:
        """The diffs of the first states and of the sequences. Those of static inputs are added to `totals`."""
        written = {ref for op in self.backward_ops for ref in op.writes}
        sequences = [refs.diff(inlet.value) for inlet in self.step.inlets if inlet.kind == "sequence"]
        sequences = [ref for ref in sequences if ref in written]

        def step(carries: list[Tensor], frame: Frame) -> tuple[list[Tensor], list[Tensor]]:
            frames = map(frame, saved)
            values = fixed | {ref: map_views(lambda _: next(frames), own, bool) for ref, own in layout.layers.items()}
            values |= {ref: frame(diff) for ref, diff in seeds.items()}
            for later, carry in zip(self.step.states.values(), carries, strict=True):
                _add_to(values, refs.given(later), carry)
            for op in self.backward_ops:
                evaluate(op, values, setting)
            for ref, total in totals.items():
                if ref in written:
                    total.add_(values[ref].to(total.device))
            earlier = [
                values[ref] if ref in written else torch.zeros_like(carry)
                for ref, carry in zip(map(refs.diff, self.step.states), carries, strict=True)
            ]
            return earlier, [values[ref] for ref in sequences]

        first, stacks = scan(step, layout.frames, carries, reverse=not self.step.reverse)
        return first, named(sequences, map(Recorder.current().placeholder, stacks))

    def backward_chunks(
        self,
        setting: Setting,
        fixed: Values,
        layout: LoopLayout,
        saved: Sequence[Tensor],
        seeds: Values,
        carries: list[Tensor],
        totals: Values,
    ) -> tuple[list[Tensor], Values]:
        """As `backward_frames`, but each chunk first runs forward again, with its old draws and statistics."""
        rest, reverse = iter(saved), self.step.reverse
        fixed, sequences = fixed | named(layout.statics, rest), named(layout.sequences, rest)
        again = setting._replace(frozen=frozenset(self.params).difference(layout.statistics), log=None)
        wholes: Values = {}

        def chunk(
            span: Span, checkpoints: list[Tensor], carries: list[Tensor], frame: Frame
        ) -> tuple[list[Tensor], Any]:
            inputs, diffs = span.frames(sequences, frame), span.frames(seeds, frame)
            before = [*map(frame, checkpoints)]
            states, scratch = before[: len(carries)], [statistic.clone() for statistic in before[len(carries) :]]
            ops, then = self.run_again, fixed | named(layout.statistics, scratch)
            _, _, saved, layers = self.forward_frames(again, then, inputs, states, ops, ops)
            saved += [tensor for ref, tensor in inputs.items() if ref.kind == "kept"]
            short = LoopLayout(span.length, layout.state_shapes, layers | layout.layers)
            carries, stacks = self.backward_frames(setting, fixed, short, saved, diffs, carries, totals)
            span.store(stacks, wholes, layout.frames, frame)
            return carries, ()

        size = len(carries) + len(layout.statistics)
        stretches = [(span, [*islice(rest, size)]) for span in spans(layout.frames, layout.chunk, reverse)]
        for span, checkpoints in reversed(stretches):
            options = {"reverse": not reverse, "batchable": False, "history": False}
            carries, _ = scan(partial(chunk, span, checkpoints), span.chunks, carries, **options)
        return carries, wholes


def _add_to(values: Values, ref: Ref, diff: Tensor) -> None:
    values[ref] = values[ref] + diff.to(values[ref].device) if ref in values else diff
