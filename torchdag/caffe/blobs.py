"""pycaffe's kind of blob: two numpy arrays that can be reshaped in place, and that may stand for tensors."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.errors import RunError
from torchdag.layers.base import Shape

Source = Callable[[], Tensor]


class Memory:
    """A C-contiguous array. As in Caffe, a reshape keeps the memory, and so the values, unless it outgrows it.

    It can follow a tensor, which is copied only when someone asks for the array or still holds a view of it.
    """

    def __init__(self, shape: Shape = (), dtype: Any = np.float32, fill: float = 0.0) -> None:
        self._shape, self._dtype, self._fill = shape, dtype, fill
        self._flat: np.ndarray | None = None
        self._lent: Callable[[], np.ndarray | None] = lambda: None  # the base of all views, while there are any
        self._source: Source | None = None
        self._is_behind = False
        self.is_parameter = False

    @property
    def shape(self) -> Shape:
        # Asking for a parameter's diff would allocate all of them.
        return tuple(self.tensor().shape) if self._is_behind and not self.is_parameter else self._shape

    @property
    def is_blank(self) -> bool:
        return self._flat is None and not self._is_behind

    def reshape(self, shape: Shape) -> None:
        if shape == (old := self.shape):
            return
        if self.is_parameter:
            raise RunError(f"A parameter of shape {old} cannot become {shape}. Change the net's definition instead.")
        if math.prod(shape) == math.prod(old) and self._is_behind:
            self.array()
        self.release()
        self._shape = shape

    def array(self) -> np.ndarray:
        newer = self.tensor() if self._is_behind else None
        if newer is not None:
            self._shape, self._is_behind = tuple(newer.shape), False
        count = math.prod(self._shape)
        if self._flat is None or count > len(self._flat):
            self._flat, self._lent = np.full(count, self._fill, self._dtype), lambda: None
        if (lent := self._lent()) is None:
            # Through a memoryview, so that numpy makes this array the base of its views, and not `_flat`.
            lent = np.frombuffer(self._flat.data, self._dtype)
            self._lent = weakref.ref(lent)
        array = lent[:count].reshape(self._shape)
        if newer is not None:
            with plain_tensors():
                torch.from_numpy(array).copy_(newer)
        return array

    def tensor(self) -> Tensor:
        """The values, wherever they are newest."""
        return self._source() if self._source and self._is_behind else torch.from_numpy(self.array())

    def follow(self, source: Source) -> None:
        self._source, self._is_behind = source, True
        if self._lent() is not None:
            self.array()

    def refresh(self) -> None:
        """The tensor has changed."""
        if self._source:
            self.follow(self._source)

    def write_back(self) -> None:
        """The array may have changed."""
        if self._source and not self._is_behind:
            with plain_tensors():
                self._source().copy_(self.tensor())

    def release(self) -> None:
        """Let go of the tensor. Values that nobody has looked at are lost."""
        if self._is_behind:
            self._flat = None
        self._source, self._is_behind = None, False


class ArrayBlob:
    def __init__(self, shape: Shape = (), dtype: Any = np.float32) -> None:
        self.values, self.diffs = Memory((), dtype), Memory((), dtype)
        self.reshape(*shape)

    def reshape(self, *shape: Any) -> None:
        sizes = shape[0] if len(shape) == 1 and np.ndim(shape[0]) == 1 else shape
        if not all(
            isinstance(size, int | float | np.integer | np.floating) and size >= 0 and size % 1 == 0 for size in sizes
        ):
            raise RunError(f"A blob's sizes are whole numbers of 0 or more, not {shape}.")
        self.values.reshape(tuple(map(int, sizes)))

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def data(self) -> np.ndarray:
        return self.values.array()

    @data.setter
    def data(self, values: Any) -> None:
        self.data[...] = values

    @property
    def diff(self) -> np.ndarray:
        return self.shaped_diffs().array()

    @diff.setter
    def diff(self, values: Any) -> None:
        self.diff[...] = values

    def shaped_diffs(self) -> Memory:
        self.diffs.reshape(self.shape)
        return self.diffs

    def __repr__(self) -> str:
        return f"Blob(shape={self.shape})"

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def num(self) -> int:
        return self._legacy_size(0)

    @property
    def channels(self) -> int:
        return self._legacy_size(1)

    @property
    def height(self) -> int:
        return self._legacy_size(2)

    @property
    def width(self) -> int:
        return self._legacy_size(3)

    def _legacy_size(self, axis: int) -> int:
        return self.shape[axis] if axis < len(self.shape) else 1


class BlobList(list[ArrayBlob]):
    def __init__(self, dtype: Any = np.float32) -> None:
        self._dtype = dtype

    def add_blob(self, *shape: int) -> None:
        self.append(ArrayBlob(shape, self._dtype))
