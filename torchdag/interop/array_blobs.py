"""pycaffe's kind of blob: two numpy arrays that can be reshaped in place."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from torchdag.errors import RunError


class ArrayBlob:
    """As in Caffe, a reshape keeps the memory, and so the values, unless the blob outgrows it."""

    def __init__(self, shape: tuple[int, ...] = (), dtype: Any = np.float32) -> None:
        self._flat = np.zeros((2, 0), dtype)
        self.reshape(*shape)

    def reshape(self, *shape: Any) -> None:
        sizes = shape[0] if len(shape) == 1 and np.ndim(shape[0]) == 1 else shape
        if not all(np.ndim(size) == 0 and size == int(size) >= 0 for size in sizes):
            raise RunError(f"A blob's sizes are whole numbers of 0 or more, not {shape}.")
        self._shape = tuple(map(int, sizes))
        if self.count > self._flat.shape[1]:
            self._flat = np.zeros((2, self.count), self._flat.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def data(self) -> np.ndarray:
        return self._array(0)

    @data.setter
    def data(self, values: Any) -> None:
        self.data[...] = values

    @property
    def diff(self) -> np.ndarray:
        return self._array(1)

    @diff.setter
    def diff(self, values: Any) -> None:
        self.diff[...] = values

    def _array(self, index: int) -> np.ndarray:
        return self._flat[index, : self.count].reshape(self.shape)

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
