"""Blob, and the flat buffers in which parameters and their diffs lie."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from torchdag.dense import count_holders, dense, plain_tensors
from torchdag.errors import RunError

ALIGNMENT = 64  # bytes: a cache line, and the widest vector


class Blob:
    """A tensor and its diff. Both are live: write into them, or assign to them to copy values in."""

    def _data(self) -> Tensor:
        raise NotImplementedError

    def _diff(self) -> Tensor:
        raise NotImplementedError

    def _set_data(self, values: Any) -> None:
        _assign(self._data(), values)

    @property
    def data(self) -> Tensor:
        return self._data()

    @data.setter
    def data(self, values: Any) -> None:
        self._set_data(values)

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


def is_half(dtype: torch.dtype) -> bool:
    return dtype.itemsize < 4


def unrounded(rounded: Tensor, wide: Tensor) -> Tensor:
    """`wide` where it still rounds to `rounded`. Elsewhere someone has written into `rounded`, and that counts."""
    return wide.where(wide.to(rounded.dtype) == rounded, rounded)


class Derived(Protocol):
    """Something that was computed from parameters."""

    def discard(self) -> None: ...


class ParamBlock:
    """Parameters that were created together, in one flat buffer. Their diffs get another when first needed.

    A half type loses small additions, so diffs are summed in float32, and updates go to a float32 `master` of the data.
    Users see both rounded, and may write there unnoticed. So the float32 values are read through `unrounded`.

    What is derived from the data, such as packed weights, cannot notice a write through numpy. So whoever takes a
    tensor of the data calls `touch` next, and nothing is derived anew while such a tensor is alive.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], device: torch.device, dtype: torch.dtype, *, wide: bool = False
    ) -> None:
        self.wide = wide  # for sums over many batches, which a half type cannot hold
        dtype = torch.float32 if wide and is_half(dtype) else dtype
        self._step = ALIGNMENT // dtype.itemsize
        self._shapes = shapes
        *self._offsets, size = itertools.accumulate((self.aligned(math.prod(shape)) for shape in shapes), initial=0)
        with plain_tensors():
            self.data = _fixed(torch.zeros(size, device=device, dtype=dtype))
        self.diff: Tensor | None = None
        self.rounded_diff: Tensor | None = None  # in a half type, once a user has asked for a diff
        self.master: Tensor | None = None  # in a half type, once a solver or a blend needs it
        self._lock = threading.RLock()
        self._derived: WeakSet[Derived] | None = None
        self._plan_views: dict[tuple[int, tuple[int, ...]], Tensor] = {}
        self._storage = self.data.untyped_storage()
        self._own_holders = self._holders()

    def touch(self) -> None:
        """The data has changed, or may change from now on."""
        if self._derived is not None:
            with self._lock:
                for derived in self._derived or ():
                    derived.discard()
                self._derived = None

    def is_held(self) -> bool:
        """Whether anyone but the engine's plans has a tensor or an array of the data. Another process may."""
        return self._holders() > self._own_holders + len(self._plan_views) or self._storage.is_shared()

    def _holders(self) -> int:
        return count_holders(self._storage)

    def watch(self, derived: Derived) -> None:
        with self._lock:
            if self._derived is None:
                self._derived = WeakSet()
            self._derived.add(derived)

    def view_for_plans(self, blob: ParamBlob) -> Tensor:
        """This tensor does not count as held. After a plan that may write to it, the engine calls `touch`."""
        with self._lock:
            if (key := (blob.offset, blob.shape)) not in self._plan_views:
                self._plan_views[key] = blob.within(self.data)
            return self._plan_views[key]

    @property
    def is_half(self) -> bool:
        return is_half(self.data.dtype)

    def blobs(self) -> list[ParamBlob]:
        return [ParamBlob(self, offset, shape) for offset, shape in zip(self._offsets, self._shapes, strict=True)]

    def aligned(self, count: int) -> int:
        return -(-count // self._step) * self._step

    def make_diff(self) -> Tensor:
        with self._lock, plain_tensors():
            if self.diff is None:
                self.diff = _fixed(torch.zeros_like(self.data, dtype=torch.float32 if self.is_half else None))
            return self.diff

    def make_rounded_diff(self) -> Tensor:
        with self._lock, plain_tensors():
            if self.rounded_diff is None:
                self.rounded_diff = _fixed(self.make_diff().to(self.data.dtype))
            return self.rounded_diff

    def make_master(self) -> Tensor:
        with self._lock, plain_tensors():
            if self.master is None:
                self.master = self.data.float()
            return self.master

    def take_written_diffs(self, span: slice) -> None:
        """Before the diffs are used: take over what users have written into the rounded ones."""
        if self.rounded_diff is not None:
            with plain_tensors():
                diff = self.make_diff()[span]
                diff.copy_(unrounded(self.rounded_diff[span], diff))

    def show_diffs(self, span: slice) -> None:
        """After the diffs have changed: bring the rounded ones up to date."""
        with self._lock:
            if self.rounded_diff is not None:
                with plain_tensors():
                    self.rounded_diff[span].copy_(self.make_diff()[span])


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
        data = self.within(self.block.data)
        self.block.touch()
        return data

    def _set_data(self, values: Any) -> None:
        super()._set_data(values)
        if self.block.master is not None:
            _assign(self.within(self.block.master), self.data)

    def _diff(self) -> Tensor:
        return self.within(self.block.make_rounded_diff() if self.block.is_half else self.block.make_diff())

    # What follows is for the engine, which calls it under `plain_tensors`.

    def exact_data(self) -> Tensor:
        """The values with all that rounding to a half type has left out. This may be a copy."""
        return self.data if self.block.master is None else unrounded(self.data, self.within(self.block.master))

    def exact_diff(self) -> Tensor:
        diff = self.within(self.block.make_diff())
        return diff if self.block.rounded_diff is None else unrounded(self.diff, diff)

    def load(self, values: Tensor, *, exact: bool = False) -> None:
        """Start afresh from these values. With `exact`, a half type keeps in its master what it rounds away."""
        self.data.copy_(values)
        if self.block.master is not None or (exact and self.block.is_half):
            master = self.within(self.block.make_master())
            master.copy_(values if exact else self.data)

    def load_diff(self, values: Tensor) -> None:
        """For a new block, whose diffs no user has seen yet."""
        self.within(self.block.make_diff()).copy_(values)
