"""A looping layer's forward and backward as ops, which record the ops of its step inside scans."""

from __future__ import annotations

import math
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.backward import Need
from torchdag.graph.node import Step
from torchdag.graph.shapes import frame_count
from torchdag.layers import Shape
from torchdag.layers.looping import Looping
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import refs
from torchdag.runtime.ops.evaluate import evaluate
from torchdag.runtime.ops.layers import LayerOp
from torchdag.runtime.ops.masks import MixingWatch, masked_statics
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.ir import Saved, map_views
from torchdag.runtime.trace.placeholders import apply, as_number, map_numbers
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.scan import Frame, assembled, scan
from torchdag.runtime.trace.stand_ins import masking_calls, unless_all_masked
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
    sequences: tuple[Ref, ...] = ()  # with the tops of the layers that run only once, and what those saved
    statistics: tuple[Ref, ...] = ()  # each checkpoint has these after the states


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
    exact: Collection[str]  # the step's values that hold labels

    @cached_property
    def states(self) -> dict[Ref, Ref]:
        """Each input of the step that is a state, and the value that it takes in the next frame."""
        return {refs.blob(state): refs.blob(later) for state, later in self.step.states.items()}

    @cached_property
    def mask(self) -> Ref | None:
        """None also where a cut has left nothing that depends on the mask."""
        masking = self.step.masking
        return refs.blob(masking.mask) if masking and masking.mask in self.step.fed else None

    @cached_property
    def remembers(self) -> bool:
        """Whether it, or a loop inside it, keeps states in the scope."""
        inner = any(isinstance(op.run, LoopOp) and op.run.remembers for op in self.forward_ops)
        return inner or sum(inlet.kind == "state" for inlet in self.step.inlets) < len(self.states)

    @cached_property
    def run_once(self) -> list[Op]:
        """The ops that `recompute` does not run again, since they might not give the same: those that run Python
        code or keep states, and those that share a statistic with one of these.
        """
        once = [
            op
            for op in self.forward_ops
            if refs.SESSION in op.reads or (isinstance(op.run, LoopOp) and op.run.remembers)
        ]
        while True:
            statistics = {ref for op in once for ref in op.updates}
            more = [op for op in self.forward_ops if op in once or not statistics.isdisjoint(op.updates)]
            if len(more) == len(once):
                return once
            once = more

    @cached_property
    def run_again(self) -> list[Op]:
        return [op for op in self.forward_ops if op not in self.run_once]

    def forward_frames(
        self,
        setting: Setting,
        fixed: Values,
        sequences: Values,
        states: Sequence[Tensor],
        ops: Sequence[Op],
        savers: Sequence[Op],
        wanted: Sequence[Ref] = (),
    ) -> tuple[list[Tensor], Values, list[Tensor], dict[Ref, Saved]]:
        """The last states; the step's results and the `wanted` values, stacked; what the `savers` saved, stacked too;
        and whose that is.
        """
        results = [refs.blob(outlet.value) for outlet in self.step.outlets if outlet.kind != "final"]
        results = list(dict.fromkeys([*results, *wanted]))
        layers: dict[Ref, Saved] = {}

        def step(states: list[Tensor], frame: Frame) -> tuple[list[Tensor], list[Tensor]]:
            values = fixed | _named(sequences, map(frame, sequences.values())) | _named(self.states, states)
            saved, watch = [], MixingWatch(self.step.masking, values)
            for op in ops:
                with watch.over(op):
                    evaluate(op, values, setting)
            for ref in (refs.saved(op.name) for op in savers):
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
    omitted: Sequence[str]  # the first states that the caller has left out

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
        try:
            return self.record(setting, values[: len(self.node.bottoms)], values[len(self.node.bottoms) :])
        except RunError as error:
            declared = (self.graph.shapes[bottom][2:] for bottom in self.node.bottoms)
            if self.omitted and any(it.shape[2:] != shape for it, shape in zip(values, declared, strict=False)):
                hint = "keep their declared sizes, apart from the batch. For inputs of other sizes, feed them."
                raise RunError(f"{error} First states that are left out, here {list(self.omitted)}, {hint}") from error
            raise

    def record(self, setting: Setting, bottoms: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor | Saved]:
        step = self.step
        fed: dict[str, Values] = {"sequence": {}, "static": {}, "state": {}}
        for inlet, bottom in zip(step.inlets, bottoms, strict=True):
            fed[inlet.kind][refs.blob(inlet.value)] = bottom
        sequences, statics = fed["sequence"], fed["static"]
        count = frame_count([sequence.shape for sequence in sequences.values()])
        memory = self.memory(setting, bottoms)
        states = memory or [fed["state"][state].to(self.dtype_of(state.subject, setting)) for state in self.states]
        if self.mask is not None:
            statics = masked_statics(step, sequences, statics, _named(self.states, states))
        fixed = statics | _named(self.fixed, others)
        if (key := fixed.pop(refs.RANDOM_KEY, None)) is not None:
            spacing = zlib.crc32(self.node.name.encode()) * 0x7F4A7C15 | 1  # far from the keys of other runs and loops
            sequences[refs.RANDOM_KEY] = key + torch.arange(1, count + 1, device=key.device).unsqueeze(1) * spacing

        ops, layout = self.forward_ops, LoopLayout(count, [tuple(state.shape) for state in states], {})
        if self.saving and step.recompute and count:
            changing = dict.fromkeys(ref for op in self.run_again for ref in op.updates if ref not in setting.frozen)
            layout = layout._replace(chunk=apply(math.isqrt, count - 1) + 1, statistics=(*changing,))
            last, stacks, checkpoints = self.forward_chunks(setting, fixed, sequences, states, layout)
            sequences |= {ref: stacks[ref] for ref in stacks if ref.kind == "kept" or ref in self.kept_tops}
            layout = layout._replace(statics=(*statics,), sequences=(*sequences,))
            saved = [*statics.values(), *sequences.values(), *checkpoints]
        elif self.saving or count <= PREDICT_FRAMES:
            savers = ops if self.saving else ()
            last, stacks, saved, layers = self.forward_frames(setting, fixed, sequences, states, ops, savers)
            layout = layout._replace(layers=layers)
        else:
            in_chunks = layout._replace(chunk=PREDICT_FRAMES)
            last, stacks, saved = self.forward_chunks(setting, fixed, sequences, states, in_chunks)
        for target, state in zip(memory, last, strict=False):
            target.copy_(state)
        if self.saving and self.mask is not None:
            with masking_calls():
                saved.append((sequences[self.mask] != 0).any())

        finals, tops = _named(self.states, last), []
        for outlet in step.outlets:
            top = (finals if outlet.kind == "final" else stacks)[refs.blob(outlet.value)]
            if outlet.kind == "summed":
                top = top.sum(0, dtype=wide_dtype(setting.dtype)).to(self.dtype_of(outlet.value, setting))
            tops.append(top)
        bottom_shapes, top_shapes = ([tuple(blob.shape) for blob in blobs] for blobs in (bottoms, tops))
        return [*tops, Saved(tuple(saved), bottom_shapes, top_shapes, layout)]

    def dtype_of(self, value: str, setting: Setting) -> torch.dtype:
        return wide_dtype(setting.dtype) if value in self.exact else setting.dtype

    @cached_property
    def kept_tops(self) -> list[Ref]:
        """With `recompute`, these are saved for all frames."""
        return [ref for op in self.run_once for ref in op.writes if ref.kind == "blob"]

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
        self, setting: Setting, fixed: Values, sequences: Values, states: list[Tensor], layout: LoopLayout
    ) -> tuple[list[Tensor], Values, list[Tensor]]:
        """Record a loop of short loops that share their memory. For a backward, save a checkpoint before each."""
        count, length, reverse = layout.frames, layout.chunk, self.step.reverse
        savers, wanted = (self.run_once, self.kept_tops) if self.saving else ((), ())
        wholes: Values = {}

        def chunk(span: Span, states: list[Tensor], frame: Frame) -> tuple[list[Tensor], list[Tensor]]:
            parts, statistics = span.frames(sequences, frame), [fixed[ref].clone() for ref in layout.statistics]
            last, stacks, saved, layers = self.forward_frames(
                setting, fixed, parts, states, self.forward_ops, savers, wanted
            )
            layout.layers.update(layers)
            span.store(stacks | {Ref("kept", index): it for index, it in enumerate(saved)}, wholes, count, frame)
            return last, [*states, *statistics] if self.saving else []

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
        return (*self.params, *_read_by(self.backward_ops, refs.SESSION))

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
        diffs |= _named(map(refs.diff, step.states), first)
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
        """As `backward_frames`, but each chunk first runs forward again, with its old draws and statistics."""
        rest, reverse = iter(saved), self.step.reverse
        fixed, sequences = fixed | _named(layout.statics, rest), _named(layout.sequences, rest)
        again = setting._replace(frozen=frozenset(self.params).difference(layout.statistics), log=None)
        wholes: Values = {}

        def chunk(
            span: Span, checkpoints: list[Tensor], carries: list[Tensor], frame: Frame
        ) -> tuple[list[Tensor], Any]:
            inputs, diffs = span.frames(sequences, frame), span.frames(seeds, frame)
            before = [*map(frame, checkpoints)]
            states, scratch = before[: len(carries)], [statistic.clone() for statistic in before[len(carries) :]]
            ops, then = self.run_again, fixed | _named(layout.statistics, scratch)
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
