"""What an element-wise call computes, in the formulas of the fused kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, reduce
from math import pi, prod, sqrt
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from torchdag.runtime.trace.ir import Call, View, map_views
from torchdag.runtime.trace.schemas import aten, schema_of
from torchdag.runtime.trace.views import broadcast

Expression = Any  # a View, a number, or a formula's name with its arguments
MOST_TERMS = 4096  # of a sum for each row or plane. The kernel adds them up in turn, so a longer one would lose digits


class Assignment(NamedTuple):
    """An expression, and the view that gets its value.

    All views have one shape, with no axis of size 1. Only a sum's target differs: it lacks the `summed` axes.
    """

    target: View
    value: Expression
    reads: list[View]
    shape: tuple[int, ...]
    dtype: torch.dtype
    summed: tuple[int, ...] = ()
    order: tuple[int, ...] = ()  # of a sum's axes in memory, which the kernel must then keep to


def _add(self: Expression, other: Expression, alpha: float = 1) -> Expression:
    return ("add", self, other) if alpha == 1 else ("mul_add", other, alpha, self)


def _sub(self: Expression, other: Expression, alpha: float = 1) -> Expression:
    return ("sub", self, other) if alpha == 1 else ("mul_add", other, -alpha, self)


def _times(value: Expression, factor: float) -> Expression:
    return value if factor == 1 else ("mul", value, factor)


def _clamp(self: Expression, min: Expression = None, max: Expression = None) -> Expression:
    raised = self if min is None else ("maximum", self, min)
    return raised if max is None else ("minimum", raised, max)


def _power(self: Expression, exponent: Expression) -> Expression:
    square = ("mul", self, self)
    known = {1: self, 2: square, 3: ("mul", square, self), -1: ("div", 1, self), -2: ("div", 1, square)}
    return (known | {0.5: ("sqrt", self), -0.5: ("rsqrt", self)}).get(exponent)


def _leaky(value: Expression, sign: Expression, slope: float) -> Expression:
    return ("where", ("gt", sign, 0), value, ("mul", value, slope))


def _elu(self: Expression, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expression:
    below = ("expm1", _times(self, input_scale))
    return _times(("where", ("gt", self, 0), self, _times(below, alpha)), scale)


def _softplus(self: Expression, beta: float = 1, threshold: float = 20) -> Expression:
    scaled = _times(self, beta)
    return ("where", ("gt", scaled, threshold), self, _times(("log1p", ("exp", scaled)), 1 / beta)) if beta else None


def _gelu(self: Expression, approximate: str = "none") -> Expression:
    if approximate == "tanh":
        bend = ("tanh", ("mul", ("mul_add", ("mul", ("mul", self, self), self), 0.044715, self), sqrt(2 / pi)))
    else:
        bend = ("erf", ("mul", self, sqrt(0.5)))
    return ("mul", ("mul_add", bend, 0.5, 0.5), self)


def _same(name: str) -> Callable[..., Expression]:
    return lambda **args: (name, *args.values())


# By the op's name, with the arguments of its schema.
_COMPARISONS: dict[str, Callable[..., Expression]] = {
    **{name: _same(name) for name in ("eq", "ne", "gt", "ge")},
    "lt": lambda self, other: ("gt", other, self),
    "le": lambda self, other: ("ge", other, self),
    "logical_not": lambda self: ("eq", self, 0),
}
_ARITHMETIC: dict[str, Callable[..., Expression]] = {
    **{name: _same(name) for name in ("mul", "div", "maximum", "minimum", "where", "relu", "abs", "sqrt", "rsqrt")},
    **{name: _same(name) for name in ("exp", "expm1", "log1p", "erf", "sigmoid", "tanh")},
    **{name: _same(name) for name in ("sigmoid_backward", "tanh_backward", "threshold_backward")},
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    "add": _add,
    "sub": _sub,
    "rsub": lambda self, other, alpha=1: _sub(other, self, alpha),
    "hardtanh": lambda self, min_val=-1, max_val=1: _clamp(self, min_val, max_val),
    "_prelu_kernel": lambda self, weight: _leaky(self, self, weight),
    "neg": lambda self: ("mul", self, -1),
    "reciprocal": lambda self: ("div", 1, self),
    "pow": _power,
    "addcmul": lambda self, tensor1, tensor2, value=1: ("mul_add", _times(tensor1, value), tensor2, self),
    "masked_fill": lambda self, mask, value: ("where", mask, value, self),
    "leaky_relu": lambda self, negative_slope=0.01: _leaky(self, self, negative_slope),
    "leaky_relu_backward": lambda grad_output, self, negative_slope, **_: _leaky(grad_output, self, negative_slope),
    "silu": lambda self: ("mul", self, ("sigmoid", self)),
    "elu": _elu,
    "softplus": _softplus,
    "gelu": _gelu,
    "sign": lambda self: ("sub", ("gt", self, 0), ("gt", 0, self)),
    "copy": lambda src, **_: src,
    "fill": lambda self, value: value,
    "zero": lambda self: 0,
    "split_backward": lambda top_diffs, bottom_diff: reduce(_add, top_diffs) if top_diffs else 0,
}
_OVERLOADS = ("", "Tensor", "Scalar", "Tensor_Scalar", "self")


@cache
def _rule(op: OpOverload) -> tuple[Callable[..., Expression] | None, bool]:
    """The op's rule, and whether it gives truth values."""
    name = op.overloadpacket.__name__.removesuffix("_")
    if op.namespace not in ("aten", "torchdag") or schema_of(op).overload_name not in _OVERLOADS:
        return None, False
    return _COMPARISONS.get(name) or _ARITHMETIC.get(name), name in _COMPARISONS


def as_assignment(call: Call) -> Assignment | None:
    """The call as an assignment, or None if the fused kernel cannot make it."""
    rule, compares = _rule(call.op)
    is_sum = call.op in (aten.sum.dim_IntList, aten.mean.dim)
    if not (rule or is_sum) or len(call.writes) != 1 or any(type(value) is complex for value in call.args.values()):
        return None
    target = call.writes[0]
    views = [target, *call.reads]
    dtypes = {view.dtype for view in views} - {torch.bool}
    if (
        dtypes not in ({torch.float32}, {torch.float64})
        or (target.dtype == torch.bool and not compares)
        or any(view.buffer.device != target.buffer.device or 0 in view.shape for view in views)
        or (not is_sum and any(len(view.shape) > len(target.shape) for view in views))
    ):
        return None
    if rule is None:
        return _as_sum(call, target)

    def aligned(view: View) -> View:
        return _squeezed(broadcast(view, target.shape))

    value = rule(**{name: map_views(aligned, value) for name, value in call.args.items()})
    result = aligned(target)
    return None if value is None else Assignment(result, value, [*map(aligned, call.reads)], result.shape, dtypes.pop())


def _as_sum(call: Call, target: View) -> Assignment | None:
    """A sum or a mean along one of the two innermost axes in memory, or along all but the innermost."""
    source = call.args["self"]
    dims = {axis % max(len(source.shape), 1) for axis in call.args["dim"] or range(len(source.shape))}
    axes, terms = [axis for axis, size in enumerate(source.shape) if size != 1], _squeezed(source)
    summed = tuple(index for index, axis in enumerate(axes) if axis in dims)
    if not 0 < len(summed) < len(axes) or 1 not in terms.strides:
        return None
    order = tuple(sorted(range(len(axes)), key=lambda axis: (terms.strides[axis] == 1, -terms.strides[axis])))
    total = _squeezed(target)
    count = prod(terms.shape[axis] for axis in summed)
    if set(summed) != set(order[:-1]):  # a sum of all rows is made in chunks, and may have any length
        by_rows = summed == order[-1:]
        # Each plane's columns are added up where they lie, so their sums must lie side by side.
        by_columns = summed == order[-2:-1] and total.strides[order[-1] - (order[-1] > summed[0])] == 1
        if not (by_rows or by_columns) or count > MOST_TERMS:
            return None
    value = _times(terms, 1 / count if call.op is aten.mean.dim else 1)
    return Assignment(total, value, [terms], terms.shape, target.dtype, summed, order)


def _squeezed(view: View) -> View:
    if 1 not in view.shape:
        return view
    strides = tuple(stride for size, stride in zip(view.shape, view.strides, strict=True) if size != 1)
    return View(
        view.buffer, view.dtype, view.offset, tuple(size for size in view.shape if size != 1), strides, view.moves
    )
