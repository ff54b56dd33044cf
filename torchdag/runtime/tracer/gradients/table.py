"""The table of backward rules, and how one is written.

    rule("mul.Tensor", self=lambda diff, other: diff * other, other=lambda diff, self: diff * self)

Each function gives the diff of the argument that it is listed under; None says that the argument has none. The diff is
then summed or expanded to that argument's shape. A function's parameters say what it reads, and only that is saved:

    diff, diff1       the diff of the first result or the second; zeros if there is none
    diffs             those of all results
    given_diffs       the same, with None in the place of zeros
    out, out1, out2   the results
    self, dim, ...    the op's arguments, by the names in its schema
    self_shape, ...   the shape of one, which saves nothing
    wanted            in a joint rule, whether each of its arguments' diffs is wanted

Rules are torch code, so a gradient inside traced code is traced in its turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch._ops import OpOverload

from torchdag.layers import Shape
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.body import Operation, Value, map_values, signature, values_in

Function = Callable[..., Any]
_RESULTS = {"out": 0, "out1": 1, "out2": 2}
_DIFFS = {"diff": 0, "diff1": 1}


class Deferred(NamedTuple):
    """A diff that costs less when it is added to a total as it is computed, as a weight's is."""

    tensor: Callable[[], Tensor]
    add_to: Callable[[Tensor], Any]


class Memory(Protocol):
    """What a forward has left."""

    @property
    def saved(self) -> Mapping[Value, Tensor]: ...

    @property
    def shapes(self) -> Mapping[Value, Shape]: ...

    def or_zeros(self, value: Value, diff: Tensor | None) -> Tensor: ...


class Rule:
    def __init__(self, arguments: Sequence[str], function: Function, parameters: Sequence[str] = ()) -> None:
        self._arguments, self._function = arguments, function
        self._parameters = parameters or function.__code__.co_varnames[: function.__code__.co_argcount]

    def reads(self, operation: Operation) -> Iterator[Value]:
        named = _named(operation)
        return values_in(named[name] for name in self._parameters if name in named)

    def apply(
        self, operation: Operation, diffs: Sequence[Tensor | None], wanted: Sequence[str], memory: Memory
    ) -> Iterator[tuple[str, Any]]:
        """Its arguments' names, each with that one's diff."""
        named, results = _named(operation), operation.results

        def look_up(name: str) -> Any:
            if name in named:
                return map_values(memory.saved.__getitem__, named[name])
            if name.endswith("_shape"):
                return map_values(memory.shapes.__getitem__, named[name.removesuffix("_shape")])
            if name == "wanted":
                return [argument in wanted for argument in self._arguments]
            if name == "given_diffs":
                return diffs
            if name == "diffs":
                return [*map(memory.or_zeros, results, diffs)]  # type: ignore[arg-type]
            return memory.or_zeros(results[_DIFFS[name]], diffs[_DIFFS[name]])  # type: ignore[arg-type]

        given = self._function(*map(look_up, self._parameters))
        return zip(self._arguments, given if len(self._arguments) > 1 else [given], strict=True)


def _named(operation: Operation) -> dict[str, Any]:
    named = dict(zip(signature(operation.op).names, operation.args, strict=True))
    return named | dict(zip(_RESULTS, operation.results, strict=False))


RULES: dict[OpOverload, dict[str, Rule | None]] = {}


def overloads(names: str) -> list[OpOverload]:
    """The ops for names such as "mm sum.dim_IntList". Those that this torch lacks are left out."""
    parts = [name.partition(".") for name in names.split()]
    found = [getattr(getattr(aten, packet, None), overload or "default", None) for packet, _, overload in parts]
    return [op for op in found if op is not None]


def rule(names: str, /, **by_argument: Function | None) -> None:
    for op in overloads(names):
        for name, function in by_argument.items():
            if name in signature(op).names:
                RULES.setdefault(op, {})[name] = function and Rule([name], function)


def joint_rule(names: str, arguments: str, function: Function) -> None:
    """For a function that gives the diffs of several arguments at once."""
    shared = Rule(arguments.split(), function)
    for op in overloads(names):
        RULES.setdefault(op, {}).update(dict.fromkeys(arguments.split(), shared))


def without_gradient(names: str) -> None:
    for op in overloads(names):
        RULES[op] = dict.fromkeys(signature(op).names)
