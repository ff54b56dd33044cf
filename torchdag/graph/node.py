"""The one record that the graph passes work on, and the step that a looping layer's record holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from torchdag.layers import Input, Split
from torchdag.layers.base import Layer
from torchdag.layers.composite import Outline
from torchdag.layers.definition import ParamSpec

if TYPE_CHECKING:
    from torchdag.graph.graph import Graph


class Inlet(NamedTuple):
    """The value of a step that one of its layer's bottoms feeds."""

    kind: Literal["sequence", "static", "state"]
    value: str
    is_index: bool = False
    differentiable: bool = True


class Outlet(NamedTuple):
    """The value of a step that makes one of its layer's tops."""

    kind: Literal["stacked", "final", "summed"]
    value: str  # for a final one, the state's input
    is_loss: bool = False
    sources: frozenset[str] = frozenset()  # the step's inputs that it depends on, through any number of frames


class Masking(NamedTuple):
    """What a step needs from its loop for a mask. See masking.py."""

    mask: str
    reset: str | None
    stand_ins: Mapping[str, tuple[str, int]]  # a further input -> the one that it stands in for, and its rows' axis
    row_axes: Mapping[str, int]  # of the values that have a row for each sequence
    trusted: frozenset[str]  # the layers that may mix rows, since they leave out the masked ones or read the mask


class LiveRows(NamedTuple):
    """For a layer that gets only the rows which are not masked."""

    mask: str
    bottom_axes: tuple[int | None, ...]  # of the rows; None for a blob that has none
    top_axes: tuple[int | None, ...]
    is_total: bool  # its first top is one number for all rows


@dataclass(frozen=True, eq=False)
class Step:
    graph: Graph
    inlets: tuple[Inlet, ...]  # one for each bottom
    outlets: tuple[Outlet, ...]  # one for each top
    states: Mapping[str, str]  # an input -> the value that it takes in the next frame
    reverse: bool
    recompute: bool
    masking: Masking | None = None

    @property
    def stand_ins(self) -> dict[str, tuple[str, int]]:
        """Those of the inputs that a cut has left."""
        inputs = {*(inlet.value for inlet in self.inlets), *self.states}
        stand_ins = self.masking.stand_ins if self.masking else {}
        return {stand_in: source for stand_in, source in stand_ins.items() if source[0] in inputs}

    @property
    def fed(self) -> list[str]:
        """The values that the loop gives to each frame."""
        return [*(inlet.value for inlet in self.inlets), *self.states, *self.stand_ins]


@dataclass(frozen=True, eq=False)
class Inside:
    """A composite layer's ops for the declared shapes, with the Splits that sum their diffs."""

    graph: Graph  # its inputs are the layer's bottoms, in order
    outline: Outline
    tops: tuple[str, ...]  # all of the layer's, of which a cut may keep only some

    def learning(self) -> set[str]:
        """The layers inside that run backward when the net trains."""
        splits = [node for node in self.graph.nodes if isinstance(node.layer, Split)]
        names = {node.name for node in splits if node.bottoms[0] in self.outline.learning}
        return names | {node.name for node in self.graph.nodes if not self.outline.learning.isdisjoint(node.tops)}


@dataclass(frozen=True, eq=False)
class Node:
    """A layer wired to values. Unlike a blob name, a value is written once."""

    name: str
    layer: Layer
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    loss_weights: tuple[float, ...]  # one for each top
    propagate_down: tuple[bool, ...]  # one for each bottom
    param_specs: tuple[ParamSpec, ...] = ()
    training: bool = False
    device: str | None = None
    chains: tuple[str, ...] = ()
    step: Step | None = None
    bottom_names: tuple[str, ...] = ()  # for messages: as the definition has them, whatever the passes put between
    inside: Inside | None = None
    live_rows: LiveRows | None = None
    in_float32: bool = False  # it computes in that where the scope has a half type

    @property
    def is_input(self) -> bool:
        return isinstance(self.layer, Input)

    @cached_property
    def cursor_key(self) -> tuple[str, bool, str]:
        """Nets in one scope share a cursor where their layers agree in this."""
        return self.name, self.training, repr(self.layer)

    def reads_index(self, bottom: int) -> bool:
        if self.step:
            return self.step.inlets[bottom].is_index
        if self.inside is not None and bottom in self.inside.outline.labels:
            return True
        return not {bottom, bottom - len(self.bottoms)}.isdisjoint(self.layer.index_bottoms)

    def differentiable(self, bottom: int) -> bool:
        if self.step:
            return self.step.inlets[bottom].differentiable
        return self.layer.differentiable(bottom) and bottom - len(self.bottoms) not in self.layer.index_bottoms

    def sources(self, top: int) -> tuple[str, ...]:
        """The bottoms that a top needs."""
        if self.inside is not None:
            return tuple(self.bottoms[index] for index in self.inside.outline.sources[top])
        if self.step is None:
            return self.bottoms
        needed = self.step.outlets[top].sources
        return tuple(
            bottom for bottom, inlet in zip(self.bottoms, self.step.inlets, strict=True) if inlet.value in needed
        )

    def __str__(self) -> str:
        return describe(self.name, self.layer)


def describe(name: str, layer: Layer) -> str:
    return f'Layer "{name}" ({layer.type})'
