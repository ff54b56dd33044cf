"""What the masked rows of a loop compute on: each repeats the first frame in which it is live."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from torchdag.runtime.trace.ir import Origin
from torchdag.runtime.trace.recorder import Recorder

MASK = "Mask"  # the type in the origin of these calls, which may move values between rows


@contextmanager
def masking_calls() -> Iterator[None]:
    recorder = Recorder.current()
    outer = recorder.origin
    recorder.origin = Origin(outer.kind, outer.name, MASK, chains=outer.chains)
    yield
    recorder.origin = outer


class StandIns:
    """A row that is never live borrows from one that is. `live` has the shape (T, batch), and is not empty."""

    def __init__(self, live: Tensor, reverse: bool) -> None:
        count, batch = live.shape
        self._frames = torch.arange(count, device=live.device).unsqueeze(1)
        if reverse:
            first = torch.where(live, self._frames, 0).amax(0)
        else:
            first = torch.where(live, self._frames, count - 1).amin(0)
        is_ever_live, rows = live.any(0), torch.arange(batch, device=live.device)
        self._reverse, self._any = reverse, is_ever_live.any()
        self._rows = torch.where(is_ever_live, rows, torch.where(is_ever_live, rows, 0).amax(0))
        self._first = first.index_select(0, self._rows)

    def of_sequence(self, sequence: Tensor, axis: int = 0) -> Tensor:
        """`axis` is that of the rows in a frame."""
        return self.without_padding(sequence.movedim(axis + 1, 1)[self._first, self._rows].movedim(0, axis))

    def of_static(self, static: Tensor, axis: int = 0) -> Tensor:
        return static.index_select(axis, self._rows)

    def without_padding(self, stand_in: Tensor) -> Tensor:
        """If nothing is live, there is only padding to borrow. Zeros take its place, which are valid as labels."""
        return torch.where(self._any, stand_in, stand_in.new_zeros(()))

    def was_reset(self, reset: Tensor) -> Tensor:
        """For each row, whether its state is zeroed by the frame that it repeats."""
        by_then = self._frames >= self._first if self._reverse else self._frames <= self._first
        return (by_then & (reset.index_select(1, self._rows) != 0)).any(0)


def unless_all_masked(diff: Tensor, live: Tensor) -> Tensor:
    """With no live row there are no stand-ins either, so a loop's diffs may be NaN where they should be zeros."""
    return torch.where(live.any().to(diff.device), diff, 0)
