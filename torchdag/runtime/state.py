"""The inside of a Scope: its parameters, its nets' last runs, and what it shares with its root."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import ReferenceType, WeakKeyDictionary

import torch
from torch import Tensor

from torchdag.blobs import ParamBlob
from torchdag.errors import RunError, suggest
from torchdag.graph.graph import Graph
from torchdag.graph.parameters import Slot
from torchdag.layers.base import Cursor
from torchdag.runtime.debug import DebugInfo
from torchdag.runtime.error_flag import ErrorFlag
from torchdag.runtime.random import RandomStream
from torchdag.runtime.replay.executors import Resources
from torchdag.runtime.results import Run
from torchdag.runtime.writes import Writes

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


@dataclass(eq=False)
class Shared:
    """What a root scope shares with all of its descendants. Engines keep their plans for as long as this lives."""

    random: RandomStream = field(default_factory=RandomStream)
    lock: Any = field(default_factory=threading.RLock)  # held while parameters, their diffs or statistics change
    version: int = 0  # counts the changes to which parameters a scope sees or has frozen
    resources: Resources = field(default_factory=Resources)
    writes: Writes = field(default_factory=Writes)  # whatever changes learned parameters notes it here


class ScopeState:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, shared: Shared, parent: ScopeState | None = None
    ) -> None:
        if dtype not in DTYPES:
            raise RunError(f"A scope's dtype is one of {', '.join(map(str, DTYPES))}, not {dtype!r}.")
        self.device, self.dtype, self.shared, self.parent = device, dtype, shared, parent
        self.params: dict[Slot, ParamBlob] = {}
        self.frozen: dict[Slot, bool] = {}  # what is not here is as in the parent
        self.cursors: dict[Hashable, Cursor] = {}
        self.runs: dict[ReferenceType[Graph], Run] = {}  # the latest last
        self.debug_info: DebugInfo | None = None
        self.is_on_gpu = device.type == "cuda"
        self.error_flag: ErrorFlag | None = None  # made when a plan first needs it
        self._busy = threading.Lock()

    @cached_property
    def loop_states(self) -> WeakKeyDictionary[Graph, dict[int, Tensor]]:
        """The states that Caffe's recurrent layers carry from call to call, by the graph of their step."""
        return WeakKeyDictionary()

    def claim(self) -> AbstractContextManager[Any]:
        """Reserve the scope for one call. This is the bare lock, because only `with` on that is safe against Ctrl-C."""
        if self._busy.locked():
            raise RunError("Another call is running in this scope. Give each thread its own scope.child().")
        return self._busy

    def wait_for_checks(self) -> None:
        """Raise an error that the device has yet to report. This is for callers that wait for it anyway."""
        if self.error_flag is not None:
            self.error_flag.wait()

    def lineage(self) -> Iterator[ScopeState]:
        """This scope, its parent, and so on to the root."""
        scope: ScopeState | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    def find_param(self, slot: Slot) -> ParamBlob | None:
        return next((scope.params[slot] for scope in self.lineage() if slot in scope.params), None)

    def is_frozen(self, slot: Slot) -> bool:
        return next((scope.frozen[slot] for scope in self.lineage() if slot in scope.frozen), False)

    def set_frozen(self, layer: str, index: int | None, frozen: bool) -> None:
        if not isinstance(layer, str):
            raise RunError(f"Give the name of one layer, not {layer!r}.")
        with self.shared.lock:
            seen = [slot for scope in self.lineage() for slot in scope.params]
            slots = [slot for slot in seen if slot[0] == layer and index in (None, slot[1])]
            if not slots:
                which = "parameters" if index is None else f"parameter {index!r}"
                hint = suggest(layer, {name for name, _ in seen} - {layer}) or " Its names are those of net.params."
                raise RunError(f'This scope sees no {which} of a layer "{layer}".{hint}')
            self.frozen.update(dict.fromkeys(slots, frozen))
            self.shared.version += 1

    def cursor(self, key: Hashable, *, own: bool = False) -> Cursor:
        """The nearest cursor under the key. If there is none, it is made in the root, or with `own` here."""
        for scope in self.lineage():
            if key in scope.cursors:
                return scope.cursors[key]
        return (self if own else scope).cursors.setdefault(key, Cursor())

    def cursors_of(self, graph: Graph, *, own: bool = False) -> dict[str, Cursor]:
        """The cursors of the graph's dynamic layers, by name."""
        return {node.name: self.cursor(node.cursor_key, own=own) for node in graph.dynamic_nodes}

    def new_random_key(self) -> Tensor:
        return torch.full((1,), self.shared.random.next_key(), dtype=torch.int64, device=self.device)

    def set_run(self, graph: ReferenceType[Graph], run: Run | None) -> None:
        """Replace a net's last run, or drop it. A net's first run here also drops those of nets that are gone."""
        if self.runs.pop(graph, None) is None and self.runs:
            for dead in [key for key in self.runs if key() is None]:
                del self.runs[dead]
        if run is not None:
            self.runs[graph] = run


def resolve_device(device: torch.device | str) -> torch.device:
    """The device with its index, as tensors report it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise RunError(f"The device {device!r} cannot be used: {reason}") from None
