"""Blob and Scope: where all of a net's state lives."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchdag import limits
from torchdag.dense import dense
from torchdag.errors import RunError, suggest

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
ALIGNMENT = 64  # bytes: a cache line, and the widest vector


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Run torch calls with grad, inference mode, autocast and torch.func off. Running out of memory is a RunError."""
    try:
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast(), torch._C._DisableFuncTorch():
            yield
    except (MemoryError, RuntimeError) as error:
        if limits.is_out_of_memory(error):
            raise RunError(limits.out_of_memory(error)) from error
        raise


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


class Cursor:
    """Where a layer stands in its data. Snapshots leave `state` out, so a batch must follow from the rest."""

    def __init__(self) -> None:
        self.calls = 0  # forwards that have ended well
        self.seed = 0  # for this layer and phase, from the scope's
        self.rank, self.ranks = 0, 1  # among the processes that train together
        self.state: Any = None  # the layer's own, such as an open file
        self.lock = threading.RLock()  # held during forward


class Run(Protocol):
    """What one net's last forward left in a scope."""

    def names(self) -> Sequence[str]: ...

    def blob(self, name: str, scope: Scope, net: Any) -> Blob | None: ...


class Family:
    """What a root scope shares with all of its descendants."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # held while parameters, their diffs or statistics change
        self.version = 0  # counts the changes to which parameters a scope sees or has frozen
        self.seeded, self.first_seed = False, 0
        self._keys = itertools.count()
        self.plans: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # by net
        self.pool: Any = None  # idle memory, made on the first run
        self.crews: list[Any] = []  # idle threads of the DAG executor

    def seed(self, seed: int) -> None:
        self.seeded, self.first_seed, self._keys = True, seed, itertools.count(seed * 0x9E3779B97F4A7C15)

    def continue_draws(self, other: Family) -> None:
        """Draw what the other family will."""
        self.seeded, (self.first_seed, key) = other.seeded, other.draws
        self._keys = itertools.count(key)

    @property
    def draws(self) -> tuple[int, int]:
        """All that decides the random draws to come."""
        self._keys = itertools.count(key := next(self._keys))
        return self.first_seed, key

    @draws.setter
    def draws(self, state: tuple[int, int]) -> None:
        self.seeded, self.first_seed, self._keys = True, state[0], itertools.count(state[1])

    def next_key(self) -> int:
        """The key of one run's random draws."""
        return next(self._keys) % 2**62


class Scope:
    """Parameters, and the values of the nets that ran here, on one device and in one dtype."""

    __slots__ = (
        "__weakref__",
        "_bindings",
        "_busy",
        "_cursors",
        "_debug_info",
        "_device",
        "_dtype",
        "_family",
        "_frozen",
        "_memory",
        "_params",
        "_parent",
        "_runs",
    )

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        if dtype not in DTYPES:
            raise RunError(f"A scope's dtype is one of {', '.join(map(str, DTYPES))}, not {dtype!r}.")
        self._start(resolve_device(device), dtype, None, Family())

    def _start(self, device: torch.device, dtype: torch.dtype, parent: Scope | None, family: Family) -> None:
        self._device, self._dtype, self._parent, self._family = device, dtype, parent, family
        self._params: dict[tuple[str, int], ParamBlob] = {}  # by layer name and position
        self._bindings: WeakKeyDictionary[Any, Any] | None = None  # by net; a cache of the runtime's
        self._runs: dict[Any, Run] = {}  # by a weak reference to the net, the latest last
        self._frozen: dict[tuple[str, int], bool] | None = None  # what is not here is as in the parent
        self._memory: WeakKeyDictionary[Any, dict[int, Tensor]] | None = None  # the states that loops remember
        self._cursors: dict[Any, Cursor] | None = None
        self._debug_info: Any = None
        self._busy = threading.Lock()

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def parent(self) -> Scope | None:
        return self._parent

    def child(self) -> Scope:
        """A scope that sees this one's parameters and has its own activations."""
        child = Scope.__new__(Scope)
        child._start(self._device, self._dtype, self, self._family)
        return child

    @property
    def debug_info(self) -> Any:
        """What the last forward here of a net with `debug_info` reported, and the backward after it; or None."""
        return self._debug_info

    def copy(self, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> Scope:
        """A new root scope with copies of the parameters that this one sees, their diffs, and what is frozen."""
        twin = Scope(self._device if device is None else device, self._dtype if dtype is None else dtype)
        with self._family.lock, plain_tensors():
            seen = {slot: blob for scope in reversed(list(self._lineage())) for slot, blob in scope._params.items()}
            copies: dict[tuple[ParamBlock, int], ParamBlob] = {}  # layers that share a parameter go on sharing it
            for block in dict.fromkeys(blob.block for blob in seen.values()):
                olds = {blob.offset: blob for blob in seen.values() if blob.block is block}
                home = twin._device if block.data.device == self._device else block.data.device
                fresh = ParamBlock([old.shape for old in olds.values()], home, twin._dtype, wide=block.wide)
                for old, new in zip(olds.values(), fresh.blobs(), strict=True):
                    copies[block, old.offset] = new
                    new.data.copy_(old.data)
                    if block.diff is not None:
                        new.diff.copy_(old.diff)
            for slot, blob in seen.items():
                new = copies[blob.block, blob.offset]
                twin._params[slot] = ParamBlob(new.block, new.offset, blob.shape)
            twin._frozen = {slot: True for slot in seen if self._is_frozen(slot)}
            twin._family.continue_draws(self._family)
        return twin

    def freeze(self, layer: str, index: int | None = None) -> None:
        """Keep a layer's parameters, or the one at `index`, from being trained in this scope and its descendants.

        They get no diff from a backward here, a solver here leaves them be, and a BatchNorm's statistics stay.
        """
        self._set_frozen(layer, index, True)

    def unfreeze(self, layer: str, index: int | None = None) -> None:
        """Undo `freeze` for this scope and its descendants, even where a parent froze the parameters."""
        self._set_frozen(layer, index, False)

    def _set_frozen(self, layer: str, index: int | None, frozen: bool) -> None:
        if not isinstance(layer, str):
            raise RunError(f"Give the name of one layer, not {layer!r}.")
        with self._family.lock:
            seen = [slot for scope in self._lineage() for slot in scope._params]
            if not (slots := [slot for slot in seen if slot[0] == layer and index in (None, slot[1])]):
                which = "parameters" if index is None else f"parameter {index!r}"
                hint = suggest(layer, {name for name, _ in seen} - {layer}) or " Its names are those of net.params."
                raise RunError(f'This scope sees no {which} of a layer "{layer}".{hint}')
            self._frozen = (self._frozen or {}) | dict.fromkeys(slots, frozen)
            self._family.version += 1

    def _is_frozen(self, slot: tuple[str, int]) -> bool:
        return next(
            (scope._frozen[slot] for scope in self._lineage() if scope._frozen and slot in scope._frozen), False
        )

    def seed(self, seed: int) -> None:
        """Restart the random draws, such as Dropout's, of the root scope and all of its descendants."""
        self._family.seed(whole_seed(seed))

    def __getitem__(self, name: str) -> Blob:
        """A blob of the latest net that ran forward here and has this name."""
        if (blob := self._find_blob(name)) is None:
            known = [name for run in self._runs.values() for name in run.names()]
            hint = suggest(name, known) or " Blobs appear with forward; parameters are in net.params(scope)."
            raise RunError(f'This scope holds no blob "{name}".{hint}')
        return blob

    def __contains__(self, name: str) -> bool:
        return self._find_blob(name) is not None

    def __repr__(self) -> str:
        return f"Scope(device={str(self._device)!r}, dtype={self._dtype})"

    def _find_blob(self, name: str) -> Blob | None:
        for net, run in reversed(list(self._runs.items())):
            if (blob := run.blob(name, self, net)) is not None:
                return blob
        return None

    def _lineage(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope._parent

    def _cursor(self, key: Any, *, own: bool = False) -> Cursor:
        """The nearest one. If there is none, it is made in the root, or with `own` here."""
        for scope in self._lineage():
            if scope._cursors and key in scope._cursors:
                return scope._cursors[key]
        home = self if own else scope
        with self._family.lock:
            home._cursors = home._cursors or {}
            return home._cursors.setdefault(key, Cursor())

    def _find_param(self, slot: tuple[str, int]) -> ParamBlob | None:
        return next((scope._params[slot] for scope in self._lineage() if slot in scope._params), None)


def whole_seed(seed: Any) -> int:
    if not isinstance(seed, Integral):
        raise RunError(f"A seed is a whole number, not {seed!r}.")
    return int(seed)


def resolve_device(device: torch.device | str) -> torch.device:
    """The device with its index, as tensors report it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise RunError(f"The device {device!r} cannot be used: {reason}") from None
