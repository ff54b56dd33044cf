"""An op: one step of a job, such as a layer's forward, with references to what it reads and writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.graph.summary import align
from torchdag.runtime.refs import Ref
from torchdag.runtime.results import Carried, Result
from torchdag.runtime.state import ScopeState
from torchdag.runtime.trace.ir import Origin


class Setting(NamedTuple):
    """What an op is recorded for, besides the shapes of its values."""

    device: torch.device
    dtype: torch.dtype
    frozen: frozenset[Ref] = frozenset()  # what must stay as it is, though ops update it
    optimizations: frozenset[str] = frozenset()
    log: Tensor | None = None  # with debug_info
    unrecordable: dict[type, str] = {}  # noqa: RUF012  # the replayable layers that must run in Python, and why


@dataclass(frozen=True, eq=False)
class Op(Origin):
    """`run(setting, *reads, *updates)` makes the op's torch calls, and returns the values of `writes`."""

    run: Callable[..., Sequence[Any]]
    reads: tuple[Ref, ...] = ()
    writes: tuple[Ref, ...] = ()
    updates: tuple[Ref, ...] = ()  # changed in place: parameters, their diffs, a solver's history
    device: str | None = None  # where it runs, if not on the scope's device
    is_loop: bool = False  # it only runs other ops
    # In place of `run`, for an op that is never recorded: it gets the stage before it, and its reads and updates.
    between_plans: Callable[[ScopeState, Result, Setting, list[Any]], Carried] | None = None

    @cached_property
    def touches(self) -> tuple[Ref, ...]:
        return tuple(dict.fromkeys((*self.reads, *self.updates, *self.writes)))


def unwritten(ops: Sequence[Op]) -> list[Ref]:
    """What the ops use before any of them has written it."""
    written: set[Ref] = set()
    needed: dict[Ref, None] = {}
    for op in ops:
        needed.update((ref, None) for ref in (*op.reads, *op.updates) if ref not in written)
        written.update(op.writes)
    return list(needed)


def format_ops(ops: Sequence[Op]) -> str:
    """A line for each op."""
    heads = align([(str(index), op.kind, op.name, op.type) for index, op in enumerate(ops)])
    width, lines = max(map(len, heads), default=0), []
    for head, op in zip(heads, ops, strict=True):
        groups = {"reads": op.reads, "writes": op.writes, "updates": op.updates}
        uses = [f"{verb} {', '.join(map(str, group))}" for verb, group in groups.items() if group]
        lines.append(f"{head:{width}}  {'; '.join(uses)}")
    return "\n".join(lines)
