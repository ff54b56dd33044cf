"""A masked scan whose cell mixes rows, as batch norm does. It runs in stretches, each on the rows that are live."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor

from torchdag.errors import RunError
from torchdag.runtime.tracer.loops import UsersStep
from torchdag.runtime.tracer.masks import RowMask, has_rows
from torchdag.traced.eager import scan_eagerly


def scan_live_rows(
    step: UsersStep, sequences: list[Tensor], carries: list[Tensor], reverse: bool, mask: RowMask
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries, and the stacks."""
    within = sequences[-1]
    count, batch = within.shape

    def run(frames: slice, rows: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        picked = [it[frames, rows] if has_rows(it, within) else it[frames] for it in sequences]
        return scan_eagerly(step, picked, [carry[rows] for carry in carries], reverse, (len(picked) - 1, 1), None)

    try:  # one row more, and no frame: that gives the shapes, and shows that the cell can do with other rows
        _, empty = run(slice(0), within.new_zeros(batch + 1, dtype=torch.int64))
    except Exception as error:
        raise RunError(
            "The cell mixes the rows of the batch, so with lengths or until it must get only the live ones. But it "
            f"needs all {batch}. Pass each tensor that has rows through `state`, and give each of xs the shape "
            "(T, B, ...)."
        ) from error
    wholes = [stack.new_zeros(count, batch, *stack.shape[2:]) for stack in empty]

    changes = ((within[1:] != within[:-1]).any(1) | mask.stops).nonzero().flatten() + 1
    stretches = list(pairwise([0, *changes.tolist(), count]))
    for start, stop in reversed(stretches) if reverse else stretches:
        live = within[start] & ~carries[-1] if mask.stops else within[start]
        rows = live.nonzero().flatten()
        if len(rows):
            last, stacks = run(slice(start, stop), rows)
            carries = [carry.index_copy(0, rows, new) for carry, new in zip(carries, last, strict=True)]
            for whole, stack in zip(wholes, stacks, strict=True):
                whole[start:stop, rows] = stack
    return carries, wholes
