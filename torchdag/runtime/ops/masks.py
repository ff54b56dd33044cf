"""What a loop does for a masked step: it gives the stand-ins, and watches that no layer mixes rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchdag.graph.node import Masking, Step
from torchdag.layers.tensors import along
from torchdag.runtime import refs
from torchdag.runtime.ops.op import Op
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.blame import blaming
from torchdag.runtime.trace.mixing import RowTracker
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.stand_ins import StandIns, masking_calls

_REMEDY = (
    "Move it out of the loop, or write it as a layer with `replayable = False`: such a layer gets only the live rows."
)


def masked_statics(
    step: Step, sequences: Mapping[Ref, Tensor], statics: Mapping[Ref, Tensor], states: Mapping[Ref, Tensor]
) -> dict[Ref, Tensor]:
    """The static inputs and the stand-ins, which are static too."""
    assert step.masking is not None
    mask, reset = sequences[refs.blob(step.masking.mask)], sequences.get(refs.blob(step.masking.reset or ""))
    frames = {ref: sequence.new_zeros(sequence.shape[1:]) for ref, sequence in sequences.items()} | dict(states)
    sources = {refs.blob(stand_in): (refs.blob(value), axis) for stand_in, (value, axis) in step.stand_ins.items()}
    fits = all(frames[ref].shape[axis:][:1] == mask.shape[1:] for ref, axis in sources.values())
    if not fits or mask.dim() != 2 or mask.numel() == 0 or (reset is not None and reset.shape != mask.shape):
        # Either there is nothing to compute, or the step's layers will say which shape is wrong.
        return dict(statics) | {stand_in: frames[ref] for stand_in, (ref, _) in sources.items()}

    result = dict(statics)
    with masking_calls():
        stand_ins = StandIns(mask != 0, step.reverse)
        for ref, static in statics.items():
            axis = step.masking.row_axes.get(ref.subject)
            if axis is not None and static.shape[axis:][:1] == mask.shape[1:]:
                result[ref] = stand_ins.without_padding(stand_ins.of_static(static, axis))
        for stand_in, (ref, axis) in sources.items():
            if ref in sequences:
                result[stand_in] = stand_ins.of_sequence(sequences[ref], axis)
            else:
                result[stand_in] = state = stand_ins.of_static(states[ref])
                if reset is not None:
                    result[stand_in] = torch.where(along(stand_ins.was_reset(reset), 0, state), 0, state)
    return result


class MixingWatch:
    """Follows the rows through the ops of one frame. `values` gains what those ops write."""

    def __init__(self, masking: Masking | None, values: Mapping[Ref, Any]) -> None:
        self._masking, self._values, self._tracker = masking, values, None
        mask = masking and values.get(refs.blob(masking.mask))
        if isinstance(mask, Tensor) and mask.dim() == 1:
            self._tracker = RowTracker(Recorder.current().view(mask).shape[0], _REMEDY)
            self._mark([ref for ref in values if values[ref] is not mask])

    @contextmanager
    def over(self, op: Op) -> Iterator[None]:
        calls = Recorder.current().trace.calls
        start = len(calls)
        yield
        if self._tracker and self._masking and op.name not in self._masking.trusted:
            with blaming(op):
                self._tracker.follow(calls[start:])
        self._mark(op.writes)

    def _mark(self, written: Iterable[Ref]) -> None:
        if self._tracker and self._masking:
            for ref in written:
                if ref.kind == "blob" and ref.subject in self._masking.row_axes:
                    self._tracker.mark(Recorder.current().view(self._values[ref]), self._masking.row_axes[ref.subject])
