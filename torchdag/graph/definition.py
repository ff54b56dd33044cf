"""A net as its author wrote it, before any pass: what a prototxt holds and what the Builder makes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from torchdag.layers.base import Layer

Phase = Literal["train", "test"]


@dataclass(frozen=True)
class State:
    """What the include and exclude rules are held against."""

    phase: Phase = "test"
    level: int = 0
    stages: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A condition on the net's state. It holds when all of its parts do."""

    phase: Phase | None = None
    min_level: int | None = None
    max_level: int | None = None
    stages: tuple[str, ...] = ()
    not_stages: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ParamSpec:
    """How one parameter is trained and shared. A multiplier that no sharer gives is 1."""

    name: str = ""
    lr_mult: float | None = None
    decay_mult: float | None = None
    share_mode: Literal["STRICT", "PERMISSIVE"] = "STRICT"


@dataclass(frozen=True)
class LayerDef:
    name: str
    layer: Layer
    bottoms: tuple[str, ...] = ()
    tops: tuple[str, ...] = ()
    loss_weights: tuple[float, ...] = ()
    params: tuple[ParamSpec, ...] = ()
    propagate_down: tuple[bool, ...] = ()
    include: tuple[Rule, ...] = ()
    exclude: tuple[Rule, ...] = ()
    phase: Phase | None = None  # overrides the net's phase for this layer's own behaviour


@dataclass(frozen=True)
class NetDef:
    name: str = ""
    layers: tuple[LayerDef, ...] = ()
    state: State = State()
    force_backward: bool = False
    disabled: frozenset[str] = field(default=frozenset(), compare=False)  # optimisations; never saved
    source: str = field(default="", compare=False)  # the file that it came from, for messages
