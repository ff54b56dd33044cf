"""What recorded code gets in place of tensors and of their sizes.

A placeholder is a tensor without memory. Its sizes are torch's SymInts around our expressions, so they pass through
torch's own C++ code as well, and every branch on one leaves a guard. torch's symbolic shapes, and sympy, stay unused.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch._C import _disabled_torch_function_impl, _set_throw_on_mutable_data_ptr

from torchdag.errors import RunError
from torchdag.runtime.trace import sizes
from torchdag.runtime.trace.ir import Saved, View
from torchdag.runtime.trace.sizes import Expr, Number


class _Node:
    """An expression, or a truth value, with the methods that torch's C++ code calls on the node of a SymInt."""

    __slots__ = ("_assumptions", "_number")

    def __init__(self, number: Number) -> None:
        self._number, self._assumptions = number, sizes.assumptions()

    @property
    def number(self) -> Number:
        """A size that has outlived its recording, as in a user's cache, is a plain number."""
        if sizes.is_active(self._assumptions):
            return self._assumptions.simplified(self._number)
        return self._assumptions.value(self._number)

    def fixed(self, *_: Any) -> Any:
        return self._assumptions.fixed(self.number)

    def present(self) -> Any:
        """The value for the shape at hand, with no guard."""
        return self._assumptions.value(self._number)

    def is_int(self) -> bool:
        return not (self.is_bool() or self.is_float())

    def is_float(self) -> bool:
        return type(self._number) is float or (type(self._number) is Expr and self._number.is_float)

    def is_bool(self) -> bool:
        return type(self._number) is bool

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def maybe_as_int(self) -> int | None:
        return self._number if type(self._number) is int else None

    def clone(self) -> _Node:
        return self

    def wrap_int(self, number: Number) -> _Node:
        return _Node(number)

    def str(self) -> Any:
        return repr(self.present())

    wrap_float = wrap_bool = wrap_int
    int_ = bool_ = guard_int = guard_float = guard_bool = expect_true = expect_size = fixed
    guard_size_oblivious = guard_or_false = guard_or_true = statically_known_true = fixed


def _not_equal(one: Number, two: Number) -> bool:
    return not sizes.equal(one, two)


def _checking_divisor(divide: Callable[..., Any]) -> Callable[..., Any]:
    """The guard makes a shape with a divisor of 0 be recorded anew, so that the error names the layer."""
    return lambda dividend, divisor: divide(dividend, divisor if _not_equal(divisor, 0) else 0)


_COMPARISONS: dict[str, Callable[..., Any]] = {"eq": sizes.equal, "ne": _not_equal}
_COMPARISONS |= {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")}
_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "sub", "mul")}
_ARITHMETIC |= {name: _checking_divisor(getattr(operator, name)) for name in ("floordiv", "mod", "truediv")}
_NODE_METHODS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **_ARITHMETIC,
    "int_floordiv": _ARITHMETIC["floordiv"],
    "int_truediv": _ARITHMETIC["truediv"],
    "float_truediv": _ARITHMETIC["truediv"],
    "pow": lambda base, exponent: sizes.apply(math.pow, base, exponent, is_float=True),
    "sym_and": operator.and_,
    "sym_or": operator.or_,
    "sym_not": operator.not_,
    "neg": operator.neg,
    "sym_min": min,
    "sym_max": max,
    "sym_float": lambda number: number * 1.0,
}


def _node_method(function: Callable[..., Any]) -> Callable[..., _Node]:
    return lambda *nodes: _Node(function(*[node.number for node in nodes]))


for _name, _function in _NODE_METHODS.items():
    setattr(_Node, _name, _node_method(_function))


class _Symbolic:
    """A size that acts as a Python number. What expressions cannot do ties the plan to the size's present value."""

    node: Any

    def __neg__(self) -> Any:
        return as_size(-self.node.number)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __bool__(self) -> bool:
        return _not_equal(self.node.number, 0)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.node.fixed(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)  # torch and numpy look for their protocols
        return getattr(self.node.fixed(), name)


def _binary(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if other is None or isinstance(other, Tensor):
            return NotImplemented
        # Guards compare a difference with 0, which infinities would spoil.
        if type(other) in (int, Size, FloatSize, _Outlived) or (type(other) is float and math.isfinite(other)):
            one, two = self.node.number, as_number(other)
        else:
            one, two = self.node.fixed(), other
            if function in (sizes.equal, _not_equal):
                return one == two if function is sizes.equal else one != two
        return as_size(function(two, one) if reflected else function(one, two))

    return method


def _on_value(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: function(other, self.node.fixed())
    return lambda self, *others: function(self.node.fixed(), *others)


def _as_text(function: Callable[..., str]) -> Callable[..., str]:
    """Our own code puts sizes into text only for messages. A user's might use it as a key, which ties the plan."""

    def method(self: Any, *options: Any) -> str:
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("torchdag.")  # noqa: SLF001 (documented)
        return function(self.node.present() if is_ours else self.node.fixed(), *options)

    return method


for _name, _function in (_COMPARISONS | _ARITHMETIC).items():
    setattr(_Symbolic, f"__{_name}__", _binary(_function))
for _name, _function in _ARITHMETIC.items():
    setattr(_Symbolic, f"__r{_name}__", _binary(_function, reflected=True))
for _function in (pow, operator.lshift, operator.rshift, operator.and_, operator.or_, operator.xor):
    setattr(_Symbolic, f"__{_function.__name__.rstrip('_')}__", _on_value(_function))
    setattr(_Symbolic, f"__r{_function.__name__.rstrip('_')}__", _on_value(_function, reflected=True))
for _function in (int, float, hash, abs, round, math.ceil, math.floor, math.trunc):
    setattr(_Symbolic, f"__{_function.__name__}__", _on_value(_function))
for _function in (repr, str, format):
    setattr(_Symbolic, f"__{_function.__name__}__", _as_text(_function))
for _function in (operator.index, operator.pos, operator.invert):
    setattr(_Symbolic, f"__{_function.__name__}__", _on_value(_function))


class Size(_Symbolic, torch.SymInt):
    __class__ = int  # type: ignore[assignment]  # so that `isinstance(size, int)` holds, as it does outside a recording


class FloatSize(_Symbolic, torch.SymFloat):
    __class__ = float  # type: ignore[assignment]


class _Outlived(_Symbolic):
    """A size that a layer has kept beyond planning. torch's kernels would misread a SymInt, so they get the number."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.node.number)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (self.node.number,)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_numbers(lambda it: it.node.number if type(it) is cls else it, (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def planning(assumptions: sizes.Assumptions) -> Iterator[None]:
    """Makes the assumptions active. Afterwards, the sizes that were handed out act as plain numbers."""
    try:
        with assumptions.active():
            yield
    finally:
        for size in assumptions.wrapped.values():
            vars(object)["__class__"].__set__(size, _Outlived)
        assumptions.wrapped.clear()


def as_size(number: Number) -> Any:
    """An expression as recorded code sees it."""
    if type(number) is not Expr:
        return number
    wrapped = sizes.assumptions().wrapped
    if number not in wrapped:
        wrapped[number] = (FloatSize if number.is_float else Size)(_Node(number))
    return wrapped[number]


def as_number(size: Any) -> Number:
    """A size as a trace holds it."""
    return size.node.number if isinstance(size, _Symbolic | torch.SymInt | torch.SymFloat | torch.SymBool) else size


def present_value(size: Any) -> Any:
    """A size's value for the shape at hand, with no guard."""
    return sizes.assumptions().value(as_number(size))


def apply(function: Callable[..., int], *arguments: Any) -> Any:
    """For recorded code: a function of sizes that each new shape calls again, so that it needs no guards."""
    return as_size(sizes.apply(function, *map(as_number, arguments)))


def map_numbers(change: Callable[[Any], Any], value: Any) -> Any:
    """A value with each number changed, inside views, lists, tuples, dicts and what layers saved too."""
    kind = type(value)
    if kind is View:
        shape, strides = tuple(map(change, value.shape)), tuple(map(change, value.strides))
        moves = tuple((clock, change(stride)) for clock, stride in value.moves)
        return View(value.buffer, value.dtype, change(value.offset), shape, strides, moves)
    if kind is Saved:
        return replace(value, **map_numbers(change, vars(value)))
    if kind is dict:
        return {key: map_numbers(change, item) for key, item in value.items()}
    if issubclass(kind, list | tuple):
        items = [map_numbers(change, item) for item in value]
        return kind(*items) if hasattr(kind, "_fields") else tuple(items) if kind is torch.Size else kind(items)
    return change(value)


class Placeholder(Tensor):
    """The tensor that recorded code gets for a view."""

    view_in_trace: View
    recorder: object  # the mark of the one that made it
    known = 0  # how many equalities the view has been simplified with
    __torch_function__ = _disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, view: View, recorder: object) -> Placeholder:
        shape, strides = [*map(as_size, view.shape)], [*map(as_size, view.strides)]
        tensor = cls._make_wrapper_subclass(
            cls, shape, strides, as_size(view.offset), dtype=view.dtype, device=view.buffer.device, storage_size=0
        )
        _set_throw_on_mutable_data_ptr(tensor)  # C++ code that goes for its memory would crash
        tensor.view_in_trace, tensor.recorder = view, recorder
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        torch.ops.aten.set_.source_Tensor(self, other)  # which the recorder takes as a new view for this placeholder

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RunError(OUTLIVED)

    # torch would answer with its own SymInts, which are slow and cannot be hashed.

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return torch.Size(map(as_size, self.view_in_trace.shape))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else as_size(self.view_in_trace.shape[dim])

    def stride(self, dim: int | None = None) -> Any:
        strides = self.view_in_trace.strides
        return tuple(map(as_size, strides)) if dim is None else as_size(strides[dim])

    def storage_offset(self) -> Any:
        return as_size(self.view_in_trace.offset)

    def numel(self) -> Any:
        return as_size(math.prod(self.view_in_trace.shape))

    nelement = numel

    @property
    def nbytes(self) -> Any:  # type: ignore[override]
        return self.numel() * self.dtype.itemsize

    def untyped_storage(self) -> NoReturn:
        raise RunError("It uses a tensor's storage, which a recorded tensor lacks. Set `replayable = False`.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(<recorded, without values>, size={tuple(self.shape)}, dtype={self.dtype})"


OUTLIVED = (
    "It uses a tensor that was computed while a replayable layer was recorded, and so has no values. "
    "Pass it on with ctx.save, or set `replayable = False`."
)
