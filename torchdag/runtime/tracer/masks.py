"""A loop whose rows may have ended. Such a row computes on stand-ins, and what it gives is dropped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchdag.layers.tensors import along
from torchdag.runtime.trace.ir import Item
from torchdag.runtime.trace.mixing import RowTracker
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.stand_ins import StandIns, masking_calls

_REMEDY = "Do that outside the cell, or run this scan in eager code, where such a cell gets only the live rows."


class RowMask(NamedTuple):
    """The loop's last sequence, of shape (T, B), says which frames each row has. Its step gets the live rows there."""

    states: int  # so many of the carries have rows, and hold when theirs has ended
    stops: bool  # the next carry says which rows have stopped, and the step gives for it those that stop now


def by_rows(live: Tensor, new: Tensor, old: Tensor | None = None) -> Tensor:
    return torch.where(along(live, 0, new), new, new.new_zeros(()) if old is None else old)


def has_rows(sequence: Tensor, within: Tensor) -> bool:
    """All rows share a sequence that lacks their axis, such as the time."""
    return sequence.shape[:2] == within.shape


class MaskedFrames:
    """What goes into the step of a masked loop, and what comes out."""

    def __init__(self, mask: RowMask, sequences: Sequence[Tensor], carries: Sequence[Tensor], reverse: bool) -> None:
        *xs, within = sequences
        self._mask, self._live_at = mask, len(xs)
        self._stand_ins: dict[int, Tensor] = {}  # by the place among the step's inputs
        if within.numel() == 0:
            return
        with masking_calls():
            stand_ins = StandIns(within & ~carries[mask.states] if mask.stops else within, reverse)
            for index, sequence in enumerate(xs):
                if has_rows(sequence, within):
                    self._stand_ins[index] = stand_ins.of_sequence(sequence)
            for index, state in enumerate(carries[: mask.states], len(sequences)):
                self._stand_ins[index] = stand_ins.of_static(state)

    def inputs(self, frames: Sequence[Tensor], carries: Sequence[Tensor]) -> list[Tensor]:
        live = frames[-1] & ~carries[self._mask.states] if self._mask.stops else frames[-1]
        inputs = [*frames[:-1], live, *carries]
        for index, stand_in in self._stand_ins.items():
            inputs[index] = by_rows(live, inputs[index], stand_in)
        return inputs

    def refuse_mixed_rows(self, calls: Sequence[Item], inputs: Sequence[Tensor], following: Sequence[Tensor]) -> None:
        """The `calls` make the `following` carries from the `inputs`."""
        view = Recorder.current().view
        tracker = RowTracker(view(inputs[self._live_at]).shape[0], _REMEDY)
        for index in self._stand_ins:
            tracker.mark(view(inputs[index]), 0)
        tracker.follow(calls)
        if any(tracker.has_rows(view(other)) for other in following[self._mask.states + self._mask.stops :]):
            tracker.refuse("a write to a tensor around the cell")

    def outputs(self, inputs: Sequence[Tensor], carries: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
        live, count, masked = inputs[self._live_at], self._mask.states, list(outputs)
        for index in range(count):
            masked[index] = by_rows(live, outputs[index], carries[index])
        if self._mask.stops:
            masked[count] = carries[count] | (live & outputs[count])
        for index in range(len(carries), len(outputs)):
            masked[index] = by_rows(live, outputs[index])
        return masked
