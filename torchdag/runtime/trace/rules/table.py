"""The table of rules for ops that make new tensors, and what those rules are written with.

A rule takes the op and its arguments, and gives a view on a new buffer for each result. It gives None for arguments
that do not fit, which leaves the op to torch.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torchdag.runtime.trace.ir import Buffer, View
from torchdag.runtime.trace.schemas import aten, schema_of
from torchdag.runtime.trace.sizes import Expr, Number, assumptions, equal
from torchdag.runtime.trace.views import is_contiguous

Shape = Sequence[Number]
Rule = Callable[..., Any]
SHAPE_RULES: dict[OpOverload, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Enter a rule for ops such as "mm sum.dim_IntList". Those that this torch lacks are left out."""

    def enter(rule: Rule) -> Rule:
        for name in names.split():
            packet, _, overload = name.partition(".")
            if (op := getattr(getattr(aten, packet, None), overload or "default", None)) is not None:
                SHAPE_RULES[op] = rule
        return rule

    return enter


def same_shape(one: Shape, two: Shape) -> bool:
    return len(one) == len(two) and all(map(equal, one, two))


def new_result(shape: Shape, like: Any, order: Sequence[int] | None = None) -> View:
    """A view on a new buffer, with the dtype and device of a view or a tensor. `order` has the outermost axis first."""
    if any(size < 0 for size in shape):
        raise IndexError
    shape = tuple(map(assumptions().axis, shape))
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= 1 if shape[axis] == 0 else shape[axis]
    device = like.buffer.device if isinstance(like, View) else like.device
    return View(Buffer(prod(shape) * like.dtype.itemsize, device), like.dtype, 0, shape, tuple(strides))


def elementwise_order(shape: Shape, operands: Sequence[View]) -> list[int] | None:
    """The order of axes that torch gives an element-wise result: that of the first operand which tells two apart."""
    if all(map(is_contiguous, operands)):
        return None
    all_strides = [
        [0] * (len(shape) - len(view.shape))
        + [0 if n == 1 else s for n, s in zip(view.shape, view.strides, strict=True)]
        for view in operands
    ]

    def is_outside(one: int, two: int) -> bool | None:
        for strides in all_strides:
            if strides[one] != 0 and strides[two] != 0 and strides[one] != strides[two]:
                return bool(strides[one] > strides[two])
        return None

    order: list[int] = []
    for axis in reversed(range(len(shape))):
        if shape[axis] != 1:
            place = 0
            for index, other in enumerate(order):
                if (answer := is_outside(axis, other)) is False:
                    place = index + 1
                elif answer:
                    break
            order.insert(place, axis)
    # An axis of size 1 stays next to its neighbour, since torch tells the layout by its stride too.
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            before = max((other for other in order if other < axis), default=None)
            order.insert(
                order.index(axis + 1) if axis + 1 in order else 0 if before is None else order.index(before) + 1, axis
            )
    return order


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def suggested_order(*views: View) -> list[int] | None:
    """Channels last if ATen's `suggest_memory_format` says so of any view: its strides grow from channels to batch."""
    for view in views:
        order, least = channels_last_order(len(view.shape)), 1
        if len(view.shape) not in (4, 5) or is_contiguous(view) or 0 in view.shape:
            continue
        for axis in reversed(order):
            if view.strides[axis] < least:
                break
            least = view.strides[axis] * view.shape[axis]
        else:
            return order
    return None


def samples_of(op: OpOverload, *args: Any) -> list[Any]:
    """The op's results for tensors of one element, which tell the dtypes and the devices."""

    def describe(value: Any) -> Any:
        if isinstance(value, View):
            return Tensor, len(value.shape), value.dtype, value.buffer.device
        if isinstance(value, list | tuple):
            return list, *map(describe, value)
        value = assumptions().value(value) if type(value) is Expr else value
        return type(value), value

    return _run_samples(op, tuple(map(describe, args)), torch.get_default_dtype())


@lru_cache(maxsize=1024)
def _run_samples(op: OpOverload, args: tuple[Any, ...], default_dtype: torch.dtype) -> list[Any]:
    def make(kind: type, *rest: Any) -> Any:
        if kind is Tensor:
            return torch.ones([1] * rest[0], dtype=rest[1], device=rest[2])
        return [make(*item) for item in rest] if kind is list else rest[0]

    results = op(**{parameter.name: make(*it) for parameter, it in zip(schema_of(op).arguments, args, strict=True)})
    return list(results) if isinstance(results, tuple | list) else [results]
