"""A tape of ATen calls to replay: its description, the native player and that player's plain twin.

Calls take views, and each view lies in a base. The first bases are given by each run, some come from a pool, and
the rest are the results of calls that allocate.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from torchdag.kernels.extension import load_extension

# The numbers by which the dispatcher knows these.
_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)


class View(NamedTuple):
    """A tensor without an address."""

    buffer: Any  # a Buffer in a trace, the index of a base on a tape
    dtype: torch.dtype
    offset: int  # in elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, base: Tensor) -> Tensor:
        """The tensor that this view is when its buffer starts where `base` does."""
        start = base.storage_offset() * base.element_size() // self.dtype.itemsize
        empty = torch.empty(0, dtype=self.dtype, device=base.device)
        return empty.set_(base.untyped_storage(), start + self.offset, self.shape, self.strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Invoke(NamedTuple):
    op: OpOverload
    args: dict[str, Any]
    results: tuple[View | None, ...] = ()  # each becomes the memory of its view's base


class Release(NamedTuple):
    bases: list[int]


Step = Invoke | Release


class Tape(NamedTuple):
    bases: list[tuple[int, torch.device]]  # sizes in bytes
    steps: list[Step]
    given: int
    pooled: list[int]
    returned: list[int]


def new_pool() -> Any:
    """Idle memory for native players to share."""
    return torch.classes.torchdag.Pool() if load_extension() else None


def new_player(tape: Tape, pool: Any) -> Any:
    """An object that replays the tape, one run at a time. It is native where there is a pool."""
    if pool is None:
        return PlainPlayer(tape)
    player = torch.classes.torchdag.Tape(pool)
    add_view, add_call = player.add_view, player.add_call
    views: dict[View, int] = {}

    def index(view: View) -> int:
        if view not in views:
            views[view] = len(views)
            add_view(*view)
        return views[view]

    def encode(value: Any) -> Any:
        if isinstance(value, View):
            return ("view", index(value))
        if isinstance(value, list | tuple):
            return tuple(map(encode, value))
        return _MEMORY_FORMATS.index(value) if isinstance(value, torch.memory_format) else value

    for size, device in tape.bases:
        player.add_base(size, device)
    for step in tape.steps:
        if isinstance(step, Release):
            player.add_release(step.bases)
        else:
            results = [-1 if view is None else index(view) for view in step.results]
            schema = step.op._schema
            add_call(schema.name, schema.overload_name, list(step.args), encode(list(step.args.values())), results)
    player.set_ends(tape.given, tape.pooled, tape.returned)
    return player


class PlainPlayer:
    """The twin of csrc/tape.cpp."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._bases: dict[int, Tensor] = {}
        self._step = -1

    def failed_step(self) -> int:
        return self._step

    def replay(self, given: Sequence[Tensor]) -> list[Tensor]:
        tape, self._step = self._tape, -1
        try:
            with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
                self._bases.update(enumerate(given))
                for base in tape.pooled:
                    size, device = tape.bases[base]
                    self._bases[base] = torch.empty(size, dtype=torch.uint8, device=device)
                for self._step, step in enumerate(tape.steps):
                    self._run(step)
            return [self._bases[base] for base in tape.returned]
        finally:
            self._bases.clear()

    def _run(self, step: Step) -> None:
        if isinstance(step, Release):
            for base in step.bases:
                del self._bases[base]
            return
        results = step.op(**{name: self._resolve(value) for name, value in step.args.items()})
        groups = results if isinstance(results, tuple) else (results,)
        flat = [item for group in groups for item in (group if isinstance(group, list) else [group])]
        for view, result in zip(step.results, flat, strict=False):
            if view is not None:
                if result.stride() != view.strides:
                    result = result.new_empty_strided(view.shape, view.strides).copy_(result)
                self._bases[view.buffer] = result

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, View):
            return value.within(self._bases[value.buffer])
        return [self._resolve(item) for item in value] if isinstance(value, list | tuple) else value
