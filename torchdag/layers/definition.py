"""A net as its author wrote it, before any pass: what a prototxt holds and what the Builder makes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from torchdag.layers.base import Layer
from torchdag.layers.options import check_choice, check_floats, check_names, check_optional_ints

Phase = Literal["train", "test"]
ShareMode = Literal["STRICT", "PERMISSIVE"]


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

    def __post_init__(self) -> None:
        if self.phase is not None:
            object.__setattr__(self, "phase", str(self.phase).lower())
            check_choice("phase", self.phase, Phase)
        check_optional_ints(self, "min_level", "max_level")
        check_names(self, "stages", "not_stages")


@dataclass(frozen=True, kw_only=True)
class ParamSpec:
    """How one parameter is trained and shared. A multiplier that no sharer gives is 1."""

    name: str = ""
    lr_mult: float | None = None
    decay_mult: float | None = None
    share_mode: ShareMode = "STRICT"

    def __post_init__(self) -> None:
        check_choice("share_mode", self.share_mode, ShareMode)
        check_floats(self, *(name for name in ("lr_mult", "decay_mult") if getattr(self, name) is not None))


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
    device: str | None = None  # overrides the scope's
    chains: tuple[str, ...] = ()  # layers that share a chain never run side by side


@dataclass(frozen=True)
class NetDef:
    name: str = ""
    layers: tuple[LayerDef, ...] = ()
    state: State = State()
    force_backward: bool = False
    executor: str = "simple"
    workers: int = 2
    debug_info: bool = False
    disabled: frozenset[str] = field(default=frozenset(), compare=False)  # optimisations; never saved
    source: str = field(default="", compare=False)  # the file that it came from, for messages
