"""What the layers that use files have in common."""

from __future__ import annotations

import codecs
import os
from contextlib import AbstractContextManager
from dataclasses import field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdag.data.prefetch import Prefetcher, Read
from torchdag.data.sampling import BatchId
from torchdag.errors import FileError
from torchdag.formats.files import read_bytes
from torchdag.layers.base import Context, Layer


class DataLayer(Layer):
    folder: str = field(init=False, repr=False, compare=False, default_factory=os.getcwd)
    """Relative paths start here, wherever the process has gone since."""

    dynamic = True
    bottom_count = (0, 0)

    def resolve(self, path: str) -> str:
        return os.path.join(self.folder, path)


class Prefetching(DataLayer):
    prefetch = 4  # how many batches are read ahead

    def open(self, training: bool, dtype: type[np.floating[Any]]) -> AbstractContextManager[Read]:
        """Opens the source on the background thread, where the reader that it gives runs too."""
        raise NotImplementedError

    def forward(self, ctx: Context) -> list[Tensor]:
        cursor, training, dtype = ctx.cursor, ctx.training, float_type(ctx.dtype)
        batch_id = BatchId.of(cursor)
        # A forked child has no thread, and nets from two folders may share a cursor.
        owner = os.getpid(), self.folder
        if cursor.state is None or cursor.state[0] != owner:
            cursor.state = owner, Prefetcher(lambda: self.open(training, dtype), self.prefetch)
        try:
            batch = cursor.state[1].get(batch_id)
        except Exception:
            cursor.state[1].close()
            cursor.state = None  # the next forward opens the files anew, which may have been mended
            raise
        return [torch.from_numpy(array) for array in batch[: len(ctx.top_shapes)]]


def float_type(dtype: torch.dtype) -> type[np.floating[Any]]:
    """The dtype to read batches in. Half types are too coarse to subtract a mean in, so rounding comes afterwards."""
    return np.float64 if dtype == torch.float64 else np.float32


def read_list(path: str, each_line: str) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Their bytes reach the file system unchanged."""
    data = read_bytes(path)
    if b"\0" in data:
        raise FileError(f"{path} is not UTF-8 text. The source is a text file with {each_line} on each line.")
    lines = (os.fsdecode(line.removeprefix(codecs.BOM_UTF8)).strip() for line in data.splitlines())
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not numbered:
        raise FileError(f"{path} is empty. It needs {each_line} on each line.")
    return numbered
