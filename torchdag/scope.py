"""Scope: where all of a net's state lives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchdag.blobs import Blob
from torchdag.errors import RunError, suggest
from torchdag.runtime import pickling
from torchdag.runtime.blending import blend
from torchdag.runtime.debug import DebugInfo
from torchdag.runtime.params import copy_params
from torchdag.runtime.results import Run
from torchdag.runtime.state import ScopeState, Shared, resolve_device


class Scope:
    """Parameters, and the values of the nets that ran here, on one device and in one dtype."""

    __slots__ = ("__weakref__", "_parent", "_state")
    __module__ = "torchdag"  # what pickles name, so that this file may move

    def __init__(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self._parent: Scope | None = None
        self._state = ScopeState(resolve_device(device), dtype, Shared())

    @property
    def device(self) -> torch.device:
        return self._state.device

    @property
    def dtype(self) -> torch.dtype:
        return self._state.dtype

    @property
    def parent(self) -> Scope | None:
        return self._parent

    @property
    def debug_info(self) -> DebugInfo | None:
        """What the last forward here of a net with `debug_info` reported, and the backward after it; or None."""
        return self._state.debug_info

    def child(self) -> Scope:
        """A scope that sees this one's parameters and has its own activations."""
        child: Scope = Scope.__new__(Scope)
        state = self._state
        child._parent, child._state = self, ScopeState(state.device, state.dtype, state.shared, state)
        return child

    def copy(self, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> Scope:
        """A new root scope with copies of the parameters that this one sees, their diffs, and what is frozen."""
        twin = Scope(self.device if device is None else device, self.dtype if dtype is None else dtype)
        copy_params(self._state, state_of(twin))
        state_of(twin).shared.random.follow(self._state.shared.random)
        return twin

    def copy_from(self, source: Scope, tau: float = 1.0) -> None:
        """Set each parameter that this scope sees to `(1 - tau) * its own + tau * the source's`, in place.

        Statistics, such as BatchNorm's, are always copied whole.
        """
        blend(self._state, state_of(source), tau)

    def freeze(self, layer: str, index: int | None = None) -> None:
        """Keep a layer's parameters, or the one at `index`, from being trained in this scope and its descendants.

        They get no diff from a backward here, a solver here leaves them be, and a BatchNorm's statistics stay.
        """
        self._state.set_frozen(layer, index, True)

    def unfreeze(self, layer: str, index: int | None = None) -> None:
        """Undo `freeze` for this scope and its descendants, even where a parent froze the parameters."""
        self._state.set_frozen(layer, index, False)

    def seed(self, seed: int) -> None:
        """Restart the random draws, such as Dropout's, of the root scope and all of its descendants."""
        self._state.shared.random.restart(seed)

    def __getitem__(self, name: str) -> Blob:
        """A blob of the latest net that ran forward here and has this name."""
        runs = dict(self._state.runs)
        for net in reversed(runs):
            if runs[net].has(name):
                return _ValueBlob(self._state, net, name)
        known = [known for run in runs.values() for known in run.names()]
        hint = suggest(name, known) or " Blobs appear with forward; parameters are in net.params(scope)."
        raise RunError(f'This scope holds no blob "{name}".{hint}')

    def __contains__(self, name: str) -> bool:
        return any(run.has(name) for run in list(self._state.runs.values()))

    def __repr__(self) -> str:
        return f"Scope(device={str(self.device)!r}, dtype={self.dtype})"

    def __getstate__(self) -> dict[str, Any]:
        self._state.wait_for_checks()
        return pickling.pack(self._state) | {"parent": self._parent}

    def __setstate__(self, packed: dict[str, Any]) -> None:
        self._parent = parent = packed["parent"]
        self._state = pickling.unpack(packed, None if parent is None else state_of(parent))

    def __copy__(self) -> Scope:
        """A shallow copy shares all of its state with this one."""
        twin = object.__new__(type(self))
        twin._parent, twin._state = self._parent, self._state
        return twin


def state_of(scope: Scope) -> ScopeState:
    """The inside of a scope, for the rest of the package."""
    if not isinstance(scope, Scope):
        raise RunError(f"This call needs a torchdag.Scope to work in, but got a {type(scope).__name__}.")
    return scope._state  # noqa: SLF001  # the one way in


class _ValueBlob(Blob):
    """A blob that follows its net's runs in the scope, so it stays good across calls and changes of shape."""

    def __init__(self, scope: ScopeState, net: Any, name: str) -> None:
        self._scope, self._net, self._name = scope, net, name

    def _run(self) -> Run:
        run = self._scope.runs.get(self._net)
        if run is None or not run.has(self._name):
            raise RunError(f'The blob "{self._name}" is gone: its net\'s last run in this scope did not keep it.')
        return run

    def _data(self) -> Tensor:
        return self._run().data(self._name)

    def _diff(self) -> Tensor:
        return self._run().diff(self._name)
