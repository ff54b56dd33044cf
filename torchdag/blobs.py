"""Blob, and the flat buffers in which parameters and their diffs lie."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag.dense import dense, plain_tensors
from torchdag.errors import RunError

ALIGNMENT = 64  # bytes: a cache line, and the widest vector


class Blob:
    """A tensor and its diff. Both are live: write into them, or assign to them to copy values in."""

    def _data(self) -> Tensor:
        raise NotImplementedError

    def _diff(self) -> Tensor:
        raise NotImplementedError

    @property
    def data(self) -> Tensor:
        return self._data()

    @data.setter
    def data(self, values: Any) -> None:
        _assign(self._data(), values)

    @property
    def diff(self) -> Tensor:
        return self._diff()

    @diff.setter
    def diff(self, values: Any) -> None:
        _assign(self._diff(), values)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._data().shape)

    def __repr__(self) -> str:
        return f"Blob(shape={self.shape})"


def _assign(target: Tensor, values: Any) -> None:
    with plain_tensors():
        source = dense("What is assigned to a blob", values)
        if source.dim() and source.shape != target.shape:
            raise RunError(f"A blob of shape {tuple(target.shape)} cannot take values of shape {tuple(source.shape)}.")
        target.copy_(source)


def _fixed(flat: Tensor) -> Tensor:
    """The same memory in a storage that refuses to be resized, which would take it from every parameter in it."""
    return flat.new_empty(0).set_(flat.untyped_storage()[:]) if flat.numel() and not flat.is_meta else flat


class ParamBlock:
    """Parameters that were created together, in one flat buffer. Their diffs get another when first needed."""

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], device: torch.device, dtype: torch.dtype, *, wide: bool = False
    ) -> None:
        self.wide = wide  # for sums over many batches, which a half type cannot hold
        dtype = torch.float32 if wide and dtype.itemsize < 4 else dtype
        self._step = ALIGNMENT // dtype.itemsize
        self._shapes = shapes
        *self._offsets, size = itertools.accumulate((self.aligned(math.prod(shape)) for shape in shapes), initial=0)
        with plain_tensors():
            self.data = _fixed(torch.zeros(size, device=device, dtype=dtype))
        self.diff: Tensor | None = None
        self._lock = threading.Lock()

    def blobs(self) -> list[ParamBlob]:
        return [ParamBlob(self, offset, shape) for offset, shape in zip(self._offsets, self._shapes, strict=True)]

    def aligned(self, count: int) -> int:
        return -(-count // self._step) * self._step

    def make_diff(self) -> Tensor:
        with self._lock, plain_tensors():
            if self.diff is None:
                self.diff = _fixed(torch.zeros_like(self.data))
            return self.diff


class ParamBlob(Blob):
    def __init__(self, block: ParamBlock, offset: int, shape: tuple[int, ...]) -> None:
        self.block, self.offset, self._shape = block, offset, shape
        self.place = block, offset  # the same for all layers that share the parameter

    def shaped(self, shape: tuple[int, ...]) -> ParamBlob:
        """The parameter as a layer sees it, which PERMISSIVE sharing lets differ from its owner's view."""
        return ParamBlob(self.block, self.offset, shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def within(self, flat: Tensor) -> Tensor:
        with plain_tensors():
            return flat[self.offset : self.offset + math.prod(self._shape)].view(self._shape)

    def _data(self) -> Tensor:
        return self.within(self.block.data)

    def _diff(self) -> Tensor:
        return self.within(self.block.make_diff())
