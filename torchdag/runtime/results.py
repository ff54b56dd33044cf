"""What a net's last forward and backward left in a scope, and the blobs through which a user reads it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.cut import Cut
from torchdag.runtime.ops import op as names
from torchdag.runtime.plan.plan import Result
from torchdag.scope import Blob, Scope, plain_tensors

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Run:
    __slots__ = ("aliases", "cut", "diffs", "sessions", "values", "zeros")

    def __init__(self, cut: Cut | None, values: Result) -> None:
        self.cut = cut  # None where no backward can follow
        self.values = values
        self.aliases: Mapping[str, str] = _NOTHING  # after a part of the net, a name may mean an earlier value
        self.sessions: Mapping[str, Any] = _NOTHING  # of earlier runs, by the name of what a layer saved there
        self.diffs: Result | None = None
        self.zeros: dict[str, Tensor] = {}  # the diffs that a user looked at, but no backward had computed

    def names(self) -> Sequence[str]:
        return [name for name in self.values.plan.kept if not name.endswith(")")]

    def blob(self, name: str, scope: Scope, net: Any) -> Blob | None:
        is_blob = self.aliases.get(name, name) in self.values.plan.kept and name not in (
            names.LOSS,
            names.saved(name[6:-1]),
        )
        return ValueBlob(scope, net, name) if is_blob else None

    def carried(self, wanted: Collection[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Values for a later run to take up, and the sessions that they need."""
        values = {name: self.values.tensor(name) for name in self.values.plan.kept if name in wanted}
        saved = [name for name, value in values.items() if not isinstance(value, Tensor)]
        return values, {name: self.sessions.get(name, self.values.session) for name in saved}

    def diff(self, name: str) -> Tensor:
        name = self.aliases.get(name, name)
        if self.diffs is not None and names.diff(name) in self.diffs.plan.kept:
            return self.diffs.tensor(names.diff(name))
        if name not in self.zeros:
            with plain_tensors():
                self.zeros[name] = torch.zeros_like(self.values.tensor(name))
        return self.zeros[name]


class ValueBlob(Blob):
    """It follows the net's runs in the scope, so a handle stays good across calls and changes of shape."""

    def __init__(self, scope: Scope, net: Any, name: str) -> None:
        self._scope, self._net, self._name = scope, net, name

    def _run(self) -> Run:
        run = self._scope._runs.get(self._net)
        if not isinstance(run, Run) or run.aliases.get(self._name, self._name) not in run.values.plan.kept:
            raise RunError(f'The blob "{self._name}" is gone: its net\'s last run in this scope did not keep it.')
        return run

    def _data(self) -> Tensor:
        run = self._run()
        return run.values.tensor(run.aliases.get(self._name, self._name))

    def _diff(self) -> Tensor:
        return self._run().diff(self._name)
