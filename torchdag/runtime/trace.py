"""A trace: the ATen calls that a program makes for given shapes, on memory that has no address yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import torch
from torch._ops import OpOverload

from torchdag.kernels.tape import Clock, View
from torchdag.runtime.op import Op, Saved

aten = torch.ops.aten
_OUR_RESULTS = ("out", "bottom_diff", "outputs", "sums", "winners", "inverse_std")


@dataclass(eq=False)
class Buffer:
    size: int  # in bytes
    device: torch.device
    given: bool = False  # it comes from outside the run: a feed, a parameter, an earlier run's value
    assembled: bool = False  # it is filled part by part, each part once and before it is read


@dataclass(frozen=True, eq=False)
class Call:
    op: OpOverload
    args: dict[str, Any]  # by the schema's names, with views for tensors
    results: tuple[View | None, ...]  # for each tensor that the op returns; None where it is not new
    origin: Op

    @cached_property
    def updated(self) -> list[View]:
        """The arguments that the call writes into."""
        return [view for name in written_arguments(self.op) for view in views_in(self.args.get(name))]

    @cached_property
    def reads(self) -> list[View]:
        """The arguments whose values matter to it."""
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

    @cached_property
    def reads(self) -> list[View]:
        return [view for call in self.calls for view in call.reads]

    @cached_property
    def writes(self) -> list[View]:
        return [view for call in self.calls for view in call.writes]

    def with_views(self, change: Callable[[View], View]) -> Loop:
        return replace(self, calls=[call.with_views(change) for call in self.calls])


Item = Call | Loop


def all_calls(items: Iterable[Item]) -> Iterator[Call]:
    for item in items:
        if isinstance(item, Loop):
            yield from all_calls(item.calls)
        else:
            yield item


def map_calls(change: Callable[[Call], Iterable[Call]], items: Iterable[Item]) -> list[Item]:
    """Replace each call, inside loops too, by any number of calls."""
    return [
        new
        for item in items
        for new in ([replace(item, calls=map_calls(change, item.calls))] if isinstance(item, Loop) else change(item))
    ]


@dataclass
class Trace:
    calls: list[Item] = field(default_factory=list)
    given: list[Buffer] = field(default_factory=list)  # in the order in which a run passes them
    constants: list[torch.Tensor] = field(default_factory=list)  # given after the feeds and the parameters
    remembered: dict[Any, View] = field(default_factory=dict)  # given after those; the scope keeps them between runs
    kept: dict[str, View | Saved] = field(default_factory=dict)  # stays in the scope
    returned: list[View] = field(default_factory=list)  # goes to the caller; each has a buffer to itself
    callbacks: list[Any] = field(default_factory=list)  # of the calls into Python

    def kept_buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(view.buffer for value in self.kept.values() for view in views_in(value)))


def copy_call(target: View, source: View, origin: Op) -> Call:
    return Call(aten.copy_.default, {"self": target, "src": source}, (), origin)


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


@cache
def overwritten_arguments(op: OpOverload) -> tuple[str, ...]:
    """The written arguments whose earlier values are lost."""
    if op in (aten.copy_.default, aten.fill_.Scalar, aten.zero_.default):
        return ("self",)
    if op.namespace == "torchdag":
        return tuple(name for name in written_arguments(op) if name in _OUR_RESULTS)
    return tuple(arg.name for arg in op._schema.arguments if arg.is_out)


@cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    if op is aten.native_batch_norm.default:
        return ("running_mean", "running_var")  # its schema does not admit to this
    return tuple(arg.name for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write)


# Other ops own their results: some `out=` forms allocate and then copy, and some resize their output on the way.
_HAVE_OUT_FORMS = {
    *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "cat", "sum", "mean", "amax", "index_select", "gather"),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
}


def owns_result(call: Call) -> bool:
    """Whether the call allocates."""
    return bool(call.results) and not out_form(call.op)


@cache
def out_form(op: OpOverload) -> tuple[OpOverload, str] | None:
    """The overload that writes the op's one result into a given tensor, and that argument's name."""
    schema = op._schema
    if len(schema.returns) != 1 or written_arguments(op) or op.namespace != "aten":
        return None
    if torch.Tag.pointwise not in op.tags and op.overloadpacket.__name__ not in _HAVE_OUT_FORMS:
        return None
    signature = [(arg.name, str(arg.type)) for arg in schema.arguments]
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        outs = [arg.name for arg in other._schema.arguments if arg.is_out]
        rest = [(arg.name, str(arg.type)) for arg in other._schema.arguments if not arg.is_out]
        if len(outs) == 1 and rest == signature and torch.Tag.generated not in other.tags:
            return other, outs[0]
    return None
