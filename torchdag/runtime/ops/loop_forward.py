"""A looping layer's forward as an op."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress

import torch
from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.shapes import frame_count
from torchdag.layers.looping import Looping
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import refs
from torchdag.runtime.ops.loops import LoopLayout, LoopOp, Span, Values, named, read_by, spans
from torchdag.runtime.ops.masks import masked_statics
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.ir import Saved
from torchdag.runtime.trace.placeholders import apply, as_number, map_numbers
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.scan import Frame, scan
from torchdag.runtime.trace.stand_ins import masking_calls
from torchdag.runtime.trace.views import new_view

PREDICT_FRAMES = 32  # how many frames' worth of memory a loop takes when no backward will follow


@dataclass(frozen=True, eq=False)
class LoopForward(LoopOp):
    saving: bool
    omitted: Sequence[str]  # the first states that the caller has left out

    @cached_property
    def fixed(self) -> tuple[Ref, ...]:
        """What every frame reads besides the bottoms."""
        return (*self.params, *read_by(self.forward_ops, refs.RANDOM_KEY, refs.SESSION))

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
            statics = masked_statics(step, sequences, statics, named(self.states, states))
        fixed = statics | named(self.fixed, others)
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

        finals, tops = named(self.states, last), []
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
        """The states that have no bottoms: those that the scope keeps from call to call, or zeros."""
        assert isinstance(self.node.layer, Looping)
        shapes = self.node.layer.remembered([tuple(bottom.shape) for bottom in bottoms])
        if not self.node.layer.keeps_states:
            return [torch.zeros(shape, dtype=setting.dtype, device=setting.device) for shape in shapes]
        return [
            Recorder.current().remembered(
                (self.step.graph, index), new_view(map_numbers(as_number, shape), setting.dtype, setting.device)
            )
            for index, shape in enumerate(shapes)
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
