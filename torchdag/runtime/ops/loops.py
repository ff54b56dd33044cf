"""A looping layer's forward and backward as ops, which record the ops of its step inside scans."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.backward import Need
from torchdag.graph.node import Step
from torchdag.graph.steps import frame_count
from torchdag.layers import Shape
from torchdag.layers.looping import Looping
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import refs
from torchdag.runtime.ops.evaluate import evaluate
from torchdag.runtime.ops.layers import LayerOp
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.ir import Saved, map_views
from torchdag.runtime.trace.placeholders import apply, as_number, map_numbers
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.scan import Frame, assembled, scan
from torchdag.runtime.trace.views import new_view

PREDICT_FRAMES = 32  # how many frames' worth of memory a loop takes when no backward will follow

Values = dict[Ref, Any]


class Span(NamedTuple):
    """Chunks of equal length that follow each other."""

    start: int
    chunks: int
    length: int

    def of(self, sequence: Tensor) -> Tensor:
        return sequence.narrow(0, self.start, self.chunks * self.length).unflatten(0, (self.chunks, self.length))

    def frames(self, sequences: Values, frame: Frame) -> Values:
        """The present chunk of each sequence."""
        return {ref: frame(self.of(sequence)) for ref, sequence in sequences.items()}

    def store(self, parts: Values, wholes: Values, count: int, frame: Frame) -> None:
        """Put what the present chunk gave into sequences of `count` frames."""
        for ref, part in parts.items():
            if ref not in wholes:
                wholes[ref] = assembled((count, *part.shape[1:]), part)
            frame(self.of(wholes[ref])).copy_(part)


def spans(count: int, length: int, reverse: bool) -> list[Span]:
    """`count` frames as chunks of `length` and the rest, in the order in which they run."""
    chunks, rest = divmod(count, length)
    both = [Span(0, chunks, length), Span(count - rest, int(rest > 0), rest)]
    return [span for span in (both[::-1] if reverse else both) if span.chunks]


class LoopLayout(NamedTuple):
    """What a loop's forward saved: either all that its step's layers did, or what it takes to recompute that."""

    frames: int
    state_shapes: list[Shape]
    layers: dict[Ref, Saved]  # with True in the place of each tensor
    chunk: int = 0  # the frames between checkpoints, if it recomputes
    statics: tuple[Ref, ...] = ()
    sequences: tuple[Ref, ...] = ()


def _named(keys: Iterable[Ref], values: Iterable[Any]) -> Values:
    """Pair the keys with as many of the values as there are keys."""
    return dict(zip(keys, values, strict=False))


def _read_by(ops: Sequence[Op], *candidates: Ref) -> list[Ref]:
    return [ref for ref in candidates if any(ref in op.reads for op in ops)]


@dataclass(frozen=True, eq=False)
class LoopOp(LayerOp):
    """What the forward and the backward of one looping layer have in common."""

    step: Step
    forward_ops: Sequence[Op]

    @cached_property
    def states(self) -> dict[Ref, Ref]:
        """Each input of the step that is a state, and the value that it takes in the next frame."""
        return {refs.blob(state): refs.blob(later) for state, later in self.step.states.items()}

    def forward_frames(
        self, setting: Setting, fixed: Values, sequences: Values, states: Sequence[Tensor], *, saving: bool
    ) -> tuple[list[Tensor], Values, list[Tensor], dict[Ref, Saved]]:
        """The last states, the step's results stacked, what its layers saved stacked too, and whose that is."""
        results = list(dict.fromkeys(refs.blob(outlet.value) for outlet in self.step.outlets if outlet.kind != "final"))
        layers: dict[Ref, Saved] = {}

        def step(states: list[Tensor], frame: Frame) -> tuple[list[Tensor], list[Tensor]]:
            values = fixed | _named(sequences, map(frame, sequences.values())) | _named(self.states, states)
            saved = []
            for op in self.forward_ops:
                evaluate(op, values, setting)
                if saving:
                    ref = refs.saved(op.name)
                    saved += [tensor for tensor in values[ref].tensors if tensor is not None]
                    layers[ref] = map_views(lambda _: True, values[ref], Tensor)
            for later, state in zip(self.states.values(), states, strict=True):
                if values[later].shape != state.shape:
                    raise RunError(
                        f"A state of shape {tuple(state.shape)} becomes one of shape {tuple(values[later].shape)}. "
                        "Feed first states with the batch size of the sequences."
                    )
            return [values[later] for later in self.states.values()], [values[ref] for ref in results] + saved

        count, recorder = next(iter(sequences.values())).shape[0], Recorder.current()
        last, stacks = scan(step, count, states, reverse=self.step.reverse)
        saved = [recorder.placeholder(view) for view in stacks[len(results) :]]
        return last, _named(results, map(recorder.placeholder, stacks)), saved, layers


@dataclass(frozen=True, eq=False)
class LoopForward(LoopOp):
    saving: bool

    @cached_property
    def fixed(self) -> tuple[Ref, ...]:
        """What every frame reads besides the bottoms."""
        return (*self.params, *_read_by(self.forward_ops, refs.RANDOM_KEY, refs.SESSION))

    def op(self, fed: frozenset[str]) -> Op:
        node, reads = self.node, (*map(refs.blob, self.node.bottoms), *self.fixed)
        statistics = tuple(compress(self.params, self.is_statistic))
        return Op(
            "forward", node.name, node.layer.type, self, reads, self.forward_writes(fed), statistics, is_loop=True
        )

    def __call__(self, setting: Setting, *values: Tensor) -> list[Tensor | Saved]:
        step, bottoms = self.step, values[: len(self.node.bottoms)]
        fed: dict[str, Values] = {"sequence": {}, "static": {}, "state": {}}
        for inlet, bottom in zip(step.inlets, bottoms, strict=True):
            fed[inlet.kind][refs.blob(inlet.value)] = bottom
        sequences, statics = fed["sequence"], fed["static"]
        count = frame_count([sequence.shape for sequence in sequences.values()])
        fixed = statics | _named(self.fixed, values[len(bottoms) :])
        if (key := fixed.pop(refs.RANDOM_KEY, None)) is not None:
            spacing = zlib.crc32(self.node.name.encode()) * 0x7F4A7C15 | 1  # far from the keys of other runs and loops
            sequences[refs.RANDOM_KEY] = key + torch.arange(1, count + 1, device=key.device).unsqueeze(1) * spacing
        memory = self.memory(setting, bottoms)
        states = memory or [fed["state"][state].to(setting.dtype) for state in self.states]

        layout = LoopLayout(count, [tuple(state.shape) for state in states], {})
        if self.saving and step.recompute and count:
            layout = layout._replace(
                chunk=apply(math.isqrt, count - 1) + 1, statics=(*statics,), sequences=(*sequences,)
            )
            last, stacks, checkpoints = self.forward_chunks(setting, fixed, sequences, states, layout.chunk)
            saved = [*statics.values(), *sequences.values(), *checkpoints]
        elif self.saving or count <= PREDICT_FRAMES:
            last, stacks, saved, layers = self.forward_frames(setting, fixed, sequences, states, saving=self.saving)
            layout = layout._replace(layers=layers)
        else:
            last, stacks, saved = self.forward_chunks(setting, fixed, sequences, states, PREDICT_FRAMES)
        for target, state in zip(memory, last, strict=False):
            target.copy_(state)

        finals, tops = _named(self.states, last), []
        for outlet in step.outlets:
            top = (finals if outlet.kind == "final" else stacks)[refs.blob(outlet.value)]
            tops.append(top.sum(0, dtype=wide_dtype(top.dtype)).to(setting.dtype) if outlet.kind == "summed" else top)
        bottom_shapes, top_shapes = ([tuple(blob.shape) for blob in blobs] for blobs in (bottoms, tops))
        return [*tops, Saved(tuple(saved), bottom_shapes, top_shapes, layout)]

    def memory(self, setting: Setting, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """The states that stay in the scope from call to call."""
        assert isinstance(self.node.layer, Looping)
        return [
            Recorder.current().remembered(
                (self.step.graph, index), new_view(map_numbers(as_number, shape), setting.dtype, setting.device)
            )
            for index, shape in enumerate(self.node.layer.remembered([tuple(bottom.shape) for bottom in bottoms]))
        ]

    def forward_chunks(
        self, setting: Setting, fixed: Values, sequences: Values, states: list[Tensor], length: int
    ) -> tuple[list[Tensor], Values, list[Tensor]]:
        """Record a loop of short loops that share their memory. For a backward, save the states before each."""
        count, reverse = next(iter(sequences.values())).shape[0], self.step.reverse
        wholes: Values = {}

        def chunk(span: Span, states: list[Tensor], frame: Frame) -> tuple[list[Tensor], list[Tensor]]:
            parts = span.frames(sequences, frame)
            last, stacks, _, _ = self.forward_frames(setting, fixed, parts, states, saving=False)
            span.store(stacks, wholes, count, frame)
            return last, states if self.saving else []

        checkpoints = []
        for span in spans(count, length, reverse):
            options = {"reverse": reverse, "batchable": False, "history": self.saving}
            states, before = scan(partial(chunk, span), span.chunks, states, **options)
            checkpoints += [Recorder.current().placeholder(view) for view in before]
        return states, wholes, checkpoints


@dataclass(frozen=True, eq=False)
class LoopBackward(LoopOp):
    backward_ops: Sequence[Op]
    need: Need
    has_diff: tuple[bool, ...]  # for each top

    @cached_property
    def fixed(self) -> tuple[Ref, ...]:
        """What every frame reads besides the bottoms."""
        # Whatever runs forward again needs the session, be it this loop or one inside it.
        ops = [*(self.forward_ops if self.step.recompute else ()), *self.backward_ops]
        return (*self.params, *_read_by(ops, refs.SESSION))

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
        fixed = _named((*self.fixed, *self.param_diffs), rest)
        wanted = list(compress(zip(step.inlets, saved.bottom_shapes, strict=True), self.need.bottoms))
        totals = {refs.diff(inlet.value): zeros(shape) for inlet, shape in wanted if inlet.kind == "static"}

        run = self.backward_chunks if layout.chunk else self.backward_frames
        first, stacks = run(setting, fixed, layout, saved.tensors, seeds, list(carries.values()), totals)
        diffs = stacks | totals | _named(map(refs.diff, step.states), first)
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
        return first, _named(sequences, map(Recorder.current().placeholder, stacks))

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
        """As `backward_frames`, but each chunk first runs forward again, with its old draws and frozen statistics."""
        rest, reverse = iter(saved), self.step.reverse
        fixed, sequences = fixed | _named(layout.statics, rest), _named(layout.sequences, rest)
        again = setting._replace(frozen=setting.frozen.union(compress(self.params, self.is_statistic)), log=None)
        wholes: Values = {}

        def chunk(
            span: Span, checkpoints: list[Tensor], carries: list[Tensor], frame: Frame
        ) -> tuple[list[Tensor], Any]:
            inputs, diffs = span.frames(sequences, frame), span.frames(seeds, frame)
            _, _, saved, layers = self.forward_frames(again, fixed, inputs, [*map(frame, checkpoints)], saving=True)
            short = LoopLayout(span.length, layout.state_shapes, layers)
            carries, stacks = self.backward_frames(setting, fixed, short, saved, diffs, carries, totals)
            span.store(stacks, wholes, layout.frames, frame)
            return carries, ()

        stretches = [(span, [next(rest) for _ in carries]) for span in spans(layout.frames, layout.chunk, reverse)]
        for span, checkpoints in reversed(stretches):
            options = {"reverse": not reverse, "batchable": False, "history": False}
            carries, _ = scan(partial(chunk, span, checkpoints), span.chunks, carries, **options)
        return carries, wholes


def _add_to(values: Values, ref: Ref, diff: Tensor) -> None:
    values[ref] = values[ref] + diff.to(values[ref].device) if ref in values else diff
