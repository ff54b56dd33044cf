"""An op, and the names of what ops read and write."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.graph.parameters import Slot
from torchdag.runtime.trace.ir import Origin, Saved

LOSS = "loss()"
RANDOM_KEY = "random_key()"  # new on every run
SESSION = "session()"  # where layers that run in Python keep what they save
LOG = "log()"  # where debug_info collects magnitudes


def fed(value: str) -> str:
    return f"fed({value})"


def diff(value: str) -> str:
    return f"diff({value})"


def given(value: str) -> str:
    """The diff that a caller gives to a value."""
    return f"given({value})"


def saved(layer: str) -> str:
    return f"saved({layer})"


def param(slot: Slot) -> str:
    return f"param({slot[0]}, {slot[1]})"


class Setting(NamedTuple):
    """What an op is recorded for, besides the shapes of its values."""

    device: torch.device
    dtype: torch.dtype
    frozen: frozenset[str] = frozenset()  # what must stay as it is, though ops update it
    optimizations: frozenset[str] = frozenset()
    log: Tensor | None = None  # with debug_info


def flatten(values: Mapping[str, Tensor | Saved]) -> tuple[list[Tensor], list[Any]]:
    """The tensors, and all that a plan for them depends on."""
    tensors: list[Tensor] = []
    signature: list[Any] = []
    for name, value in values.items():
        parts = value.tensors if isinstance(value, Saved) else [value]
        tensors += [part for part in parts if part is not None]
        signature += (name, *(it is not None and (it.shape, it.stride(), it.dtype, it.device) for it in parts))
        signature += (*value.bottom_shapes, *value.top_shapes) if isinstance(value, Saved) else ()
    return tensors, signature


@dataclass(frozen=True, eq=False)
class Op(Origin):
    """One step of a program. `run(setting, *reads, *updates)` returns the values of `writes`."""

    run: Callable[..., Sequence[Any]]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()  # changed in place: parameters, their diffs, a solver's history
    device: str | None = None  # where it runs, if not on the scope's device
    is_loop: bool = False  # it only runs other ops
    between_plans: Callable[..., Any] | None = None  # runs it in Python, where its shapes depend on values
