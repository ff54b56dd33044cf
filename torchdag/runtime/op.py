"""An op, and the names of what ops read and write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from torchdag.graph.parameters import Slot
from torchdag.layers import Shape

Kind = Literal["forward", "backward", "update"]

LOSS = "loss()"
RANDOM_KEY = "random_key()"  # new on every run
SESSION = "session()"  # where layers that run in Python keep what they save


def fed(value: str) -> str:
    return f"fed({value})"


def diff(value: str) -> str:
    return f"diff({value})"


def saved(layer: str) -> str:
    return f"saved({layer})"


def param(slot: Slot) -> str:
    return f"param({slot[0]}, {slot[1]})"


class Setting(NamedTuple):
    """What an op is recorded for, besides the shapes of its values."""

    device: torch.device
    dtype: torch.dtype
    disabled: frozenset[str]  # the optimisations that are switched off


@dataclass(frozen=True)
class Saved:
    """What a layer's forward leaves for its backward."""

    tensors: tuple[Any, ...]
    bottom_shapes: Sequence[Shape]
    top_shapes: Sequence[Shape]


@dataclass(frozen=True, eq=False)
class Op:
    """One step of a program. `run(setting, *reads, *updates)` returns the values of `writes`."""

    kind: Kind
    name: str
    type: str
    run: Callable[..., Sequence[Any]]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()  # changed in place: parameters, their diffs, a solver's history

    def __str__(self) -> str:
        return f'{self.kind.capitalize()} of "{self.name}" ({self.type})'
