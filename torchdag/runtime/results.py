"""What runs leave behind: a plan's kept values, and a net's last forward and backward in a scope."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.graph.cut import Cut
from torchdag.runtime import refs
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.host import Handle
from torchdag.runtime.trace.ir import map_views
from torchdag.runtime.trace.placeholders import map_numbers
from torchdag.runtime.trace.sizes import Sizes

Sessions = Mapping[Ref, Handle]  # by `saved` reference: what keeps alive the objects that a layer saved in Python


@dataclass(frozen=True, eq=False)
class Kept:
    """What every run of one plan keeps."""

    views: Mapping[Ref, Any]  # a View or a Saved, on the bases of a Result
    bases: list[tuple[int, torch.device]]  # their sizes in bytes
    cut: Cut | None  # the layers that ran, if a backward may follow
    aliases: Mapping[str, str]  # after a range of layers, a blob's name may mean an earlier value


class Carried(NamedTuple):
    """Values that a run takes over as they are: from an earlier run, or from an op that ran in Python."""

    values: Mapping[Ref, Any]  # tensors, and what layers saved
    sessions: Sessions = MappingProxyType({})


class Result(NamedTuple):
    """The values that one run kept. Their memory goes back to the pool when this is dropped."""

    kept: Kept
    sizes: Sizes  # the values of the expressions in `kept`
    bases: list[Tensor]
    sessions: Sessions

    def has(self, ref: Ref) -> bool:
        return ref in self.kept.views

    def value(self, ref: Ref) -> Any:
        """A tensor, or what a layer saved."""
        value = map_numbers(self.sizes.value, self.kept.views[ref])
        with plain_tensors():
            return map_views(lambda view: view.within(self.bases[view.buffer]), value)

    def carry(self, wanted: Iterable[Ref]) -> Carried:
        """Those of the wanted values that are here."""
        wanted = set(wanted)
        values = {ref: self.value(ref) for ref in self.kept.views if ref in wanted}
        return Carried(values, {ref: session for ref, session in self.sessions.items() if ref in wanted})


class Run:
    """A net's last forward in a scope, and the backward after it."""

    __slots__ = ("diffs", "values", "zeros")

    def __init__(self, values: Result) -> None:
        self.values = values
        self.diffs: Result | None = None
        self.zeros: dict[str, Tensor] = {}  # the diffs that a user looked at, but no backward had computed

    def names(self) -> list[str]:
        return [ref.subject for ref in self.values.kept.views if ref.kind == "blob"]

    def has(self, name: str) -> bool:
        return self.values.has(refs.blob(self._value(name)))

    def data(self, name: str) -> Tensor:
        return self.values.value(refs.blob(self._value(name)))

    def diff(self, name: str) -> Tensor:
        value, result = self._value(name), self.diffs or self.values  # a Program has its diffs among its values
        if self.diffs is not None and self.values.kept.cut is not None:
            self.values.kept.cut.refuse_inner(value, "that blob's diff would lack a part")
        if result.has(refs.diff(value)):
            return result.value(refs.diff(value))
        if value not in self.zeros:
            with plain_tensors():
                self.zeros[value] = torch.zeros_like(self.data(name))
        return self.zeros[value]

    def _value(self, name: str) -> str:
        return self.values.kept.aliases.get(name, name)
