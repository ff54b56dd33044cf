"""What a looping layer's forward and backward share. Both record the ops of its step inside scans."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.node import Step
from torchdag.layers import Shape
from torchdag.runtime import refs
from torchdag.runtime.ops.evaluate import evaluate
from torchdag.runtime.ops.layers import LayerOp
from torchdag.runtime.ops.masks import MixingWatch
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.ir import Saved, map_views
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.scan import Frame, assembled, scan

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


def named(keys: Iterable[Ref], values: Iterable[Any]) -> Values:
    """Pair the keys with as many of the values as there are keys."""
    return dict(zip(keys, values, strict=False))


def read_by(ops: Sequence[Op], *candidates: Ref) -> list[Ref]:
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
            values = fixed | named(sequences, map(frame, sequences.values())) | named(self.states, states)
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
        return last, named(results, map(recorder.placeholder, stacks)), saved, layers
