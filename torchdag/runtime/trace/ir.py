"""A trace: the ATen calls that ops make for given shapes, on memory that has no address yet."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from torchdag.runtime.trace.schemas import aten, out_form, overwritten_arguments, written_arguments

Kind = Literal["forward", "backward", "update"]


@dataclass(eq=False)
class Buffer:
    """A piece of memory whose place is not decided yet."""

    size: int  # in bytes
    device: torch.device
    given: bool = False  # it comes from outside the run: a feed, a parameter, an earlier run's value
    assembled: bool = False  # it is filled part by part, each part once and before it is read
    exposed: bool = False  # a user's layer has seen it, and may count on its strides in a later plan


@dataclass(eq=False)
class Clock:
    """Counts the frames of a loop."""

    count: int


class View(NamedTuple):
    """A tensor without an address."""

    buffer: Any  # a Buffer in a trace, the index of a base on a tape
    dtype: torch.dtype
    offset: int  # in elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    moves: tuple[tuple[Clock, int], ...] = ()  # in a loop, it lies a stride further on for each frame

    def within(self, base: Tensor) -> Tensor:
        """The tensor that this view is when its buffer starts where `base` does."""
        start = base.storage_offset() * base.element_size() // self.dtype.itemsize
        empty = torch.empty(0, dtype=self.dtype, device=base.device)
        return empty.set_(base.untyped_storage(), start + self.offset, self.shape, self.strides)


@dataclass(frozen=True)
class Saved:
    """What a layer's forward leaves for its backward: tensors while it is recorded, and views in a trace."""

    tensors: tuple[Any, ...]
    bottom_shapes: Sequence[tuple[int, ...]]
    top_shapes: Sequence[tuple[int, ...]]
    layout: Any = None  # of a loop: whose each tensor is
    is_ticket: bool = False  # the layer ran in Python, and the one tensor is the number of what it saved there


@dataclass(frozen=True, eq=False)
class Origin:
    """The op that a call came from, for errors, profiles and execution chains."""

    kind: Kind
    name: str
    type: str
    chains: tuple[str, ...] = field(default=(), kw_only=True)
    labels: tuple[str, ...] = field(default=(), kw_only=True)  # the blobs that it reads as labels or indices

    def __str__(self) -> str:
        return f'{self.kind.capitalize()} of "{self.name}" ({self.type})'


NO_ORIGIN = Origin("forward", "", "")  # of the calls that only manage memory


@dataclass(frozen=True, eq=False)
class Call:
    """One call of an ATen op, or of one of our kernels."""

    op: OpOverload
    args: dict[str, Any]  # by the schema's names, with views for tensors
    results: tuple[View | None, ...]  # for each tensor that the op returns; None where it is not new
    origin: Origin

    @cached_property
    def updated(self) -> list[View]:
        """The arguments that the call writes into."""
        if self.op is aten.native_batch_norm.default and not self.args["training"]:
            return []
        return [view for name in written_arguments(self.op) for view in views_in(self.args.get(name))]

    @cached_property
    def reads(self) -> list[View]:
        """The arguments whose values matter to the call."""
        overwritten = overwritten_arguments(self.op)
        return [view for name, value in self.args.items() if name not in overwritten for view in views_in(value)]

    @cached_property
    def writes(self) -> list[View]:
        return [*self.updated, *filter(None, self.results)]

    def with_views(self, change: Callable[[View], View]) -> Call:
        args = {name: map_views(change, value) for name, value in self.args.items()}
        return Call(self.op, args, map_views(change, self.results), self.origin)


@dataclass(frozen=True, eq=False)
class Loop:
    """Calls that run once for each frame of a clock, on views that move with it."""

    clock: Clock
    reverse: bool
    calls: list[Call | Loop]
    batchable: bool = False  # work may be moved out and done for all frames at once
    side_by_side: bool = False  # it has one frame, and its items are loops that may each run on a thread of their own

    @cached_property
    def reads(self) -> list[View]:
        return [view for call in self.calls for view in call.reads]

    @cached_property
    def writes(self) -> list[View]:
        return [view for call in self.calls for view in call.writes]

    def with_views(self, change: Callable[[View], View]) -> Loop:
        return replace(self, calls=[call.with_views(change) for call in self.calls])


Item = Call | Loop


class Recipe(NamedTuple):
    """How to compute a value from parameters. The views of its calls have the index of a base for their buffer."""

    bases: Sequence[Any]  # each a parameter's reference, or a size in bytes. The value is the first
    calls: Sequence[Call]
    key: str  # the same for equal recipes


@dataclass
class Trace:
    calls: list[Item] = field(default_factory=list)
    given: list[Buffer] = field(default_factory=list)  # in the order in which a run passes them
    constants: list[Tensor] = field(default_factory=list)  # given after the feeds and the parameters
    remembered: dict[Any, View] = field(default_factory=dict)  # given after those; the scope keeps them between runs
    prepared: dict[Buffer, Recipe] = field(default_factory=dict)  # given last; computed once from the steady ones
    params: dict[Buffer, Any] = field(default_factory=dict)  # the given buffers of parameters, with their references
    steady: Collection[Buffer] = ()  # those of them that stay as they are for many runs
    kept: dict[Any, View | Saved] = field(default_factory=dict)  # by reference: what stays in the scope
    returned: list[View] = field(default_factory=list)  # goes to the caller; each has a buffer to itself
    callbacks: list[Any] = field(default_factory=list)  # of the calls into Python
    watched: list[Any] = field(default_factory=list)  # the Python values that users' layers may have read
    error_flag: tuple[View, View] | None = None  # its record and notice, if checks are to set it in place of raising
    returns_unchecked: bool = False  # whether the caller gets the results before anyone has looked at that flag
    names: dict[Buffer, Hashable] = field(default_factory=dict)  # the first value in each buffer, for printing

    def kept_buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(view.buffer for value in self.kept.values() for view in views_in(value)))

    def lasting_buffers(self) -> set[Buffer]:
        """The buffers that are read after the run: those that are kept or returned."""
        return {*self.kept_buffers(), *(view.buffer for view in self.returned)}


def all_calls(items: Iterable[Item]) -> Iterator[Call]:
    for item in items:
        if isinstance(item, Loop):
            yield from all_calls(item.calls)
        else:
            yield item


def map_calls(change: Callable[[Call], Iterable[Call]], items: Iterable[Item]) -> list[Item]:
    """Replace each call, inside loops too, by any number of calls."""
    result: list[Item] = []
    for item in items:
        if isinstance(item, Loop):
            result.append(replace(item, calls=map_calls(change, item.calls)))
        else:
            result += change(item)
    return result


def copy_call(target: View, source: View, origin: Origin) -> Call:
    return Call(aten.copy_.default, {"self": target, "src": source}, (), origin)


def owns_result(call: Call) -> bool:
    """Whether the call allocates its result, since it has no form that writes into a given tensor."""
    return bool(call.results) and not out_form(call.op)


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, list | tuple):
        yield from (item for item in value if isinstance(item, View))
    elif isinstance(value, Saved):
        yield from views_in(value.tensors)


def map_views(change: Callable[[Any], Any], value: Any, kind: type = View) -> Any:
    """A value with each view changed, or each instance of `kind`."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(change(item) if isinstance(item, kind) else item for item in value)
    if isinstance(value, Saved):
        return replace(value, tensors=map_views(change, value.tensors, kind))
    return value
