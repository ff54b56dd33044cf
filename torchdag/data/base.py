"""What the layers that use files have in common."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from dataclasses import field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdag.data.prefetch import Prefetcher, Read
from torchdag.data.sampling import BatchId
from torchdag.layers.base import Context, Layer, require


class DataLayer(Layer):
    folder: str = field(init=False, repr=False, compare=False, default_factory=os.getcwd)
    """Relative paths start here, wherever the process has gone since."""

    dynamic = True
    bottom_count = (0, 0)

    def resolve(self, path: str) -> str:
        return os.path.join(self.folder, path)


class Prefetching(DataLayer):
    def open(self, training: bool, dtype: type[np.floating[Any]]) -> AbstractContextManager[Read]:
        """It runs on the background thread, as does the function that it gives."""
        raise NotImplementedError

    @property
    def depth(self) -> int:
        """How many batches are read ahead."""
        return 4

    def forward(self, ctx: Context) -> list[Tensor]:
        cursor, training, dtype = ctx.cursor, ctx.training, float_type(ctx.dtype)
        batch_id = BatchId.of(cursor)
        # A forked child has no thread, and nets from two folders may share a cursor.
        owner = os.getpid(), self.folder
        if cursor.state is None or cursor.state[0] != owner:
            cursor.state = owner, Prefetcher(lambda: self.open(training, dtype), self.depth)
        try:
            batch = cursor.state[1].get(batch_id)
        except Exception:
            cursor.state[1].close()
            cursor.state = None  # the next forward opens the files anew, which may have been mended
            raise
        return [torch.from_numpy(array) for array in batch[: len(ctx.top_shapes)]]


def float_type(dtype: torch.dtype) -> type[np.floating[Any]]:
    """Half types are too coarse to subtract a mean in, so they are rounded afterwards."""
    return np.float64 if dtype == torch.float64 else np.float32


def check_paths(layer: object, *names: str) -> None:
    for name in names:
        path = getattr(layer, name)
        require(isinstance(path, str | os.PathLike), f"{name} must be a path, not {path!r}.")
        object.__setattr__(layer, name, os.fspath(path))
