"""A body: what torch code computes, as operations on values that are written once.

An operation is one of ATen's ops, or one of ours:

    UNIFORM(size, device)                          float32 draws from [0, 1)
    CUSTOM(inputs, outputs, backward)              gives `outputs` as they are; `backward` makes the inputs' diffs
    SCAN(sequences, carries, step, reverse, mask)  gives the last carries, and then the step's other outputs stacked

A body inside an operation may read the values around it. Arguments are tuples, in the order of the op's schema.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from torchdag.runtime.trace.schemas import schema_of

UNIFORM, CUSTOM, SCAN = "uniform", "Function", "Unroll"


class Value:
    """A tensor in a body. Its number is its own among all values of that body and of those inside it."""

    __slots__ = ("dtype", "number")

    def __init__(self, number: int, dtype: torch.dtype) -> None:
        self.number, self.dtype = number, dtype

    def __repr__(self) -> str:
        return f"%{self.number}"


class Operation(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    results: tuple[Value | None, ...]  # None where the op returns no tensor
    tracked: bool  # gradients flow through it; they do not under no_grad, or through a detach
    name: str = ""  # of the module that made it
    place: str = ""  # the user's file and line

    @property
    def type(self) -> str:
        return type_of(self.op)


def type_of(op: Any) -> str:
    """What an op is called in tables and profiles."""
    return op if type(op) is str else op.overloadpacket.__name__.strip("_")


class Body(NamedTuple):
    inputs: tuple[Value, ...]
    operations: tuple[Operation, ...]
    outputs: tuple[Value | None, ...]
    captured: tuple[Value, ...]  # what it reads from around it


def make_body(inputs: Sequence[Value], operations: Sequence[Operation], outputs: Sequence[Value | None]) -> Body:
    """A body of those operations that the outputs need. One that gives nothing is a check, and stays."""
    needed, alive = dict.fromkeys(values_in(outputs)), []
    for operation in reversed(operations):
        if not operation.results or any(result in needed for result in operation.results):
            alive.append(operation)
            needed.update(dict.fromkeys(values_in(operation.args)))
            for result in operation.results:
                needed.pop(result, None)
    captured = sorted(needed.keys() - inputs, key=lambda value: value.number)
    return Body(tuple(inputs), tuple(reversed(alive)), tuple(outputs), tuple(captured))


def values_in(args: Iterable[Any]) -> Iterator[Value]:
    for arg in args:
        kind = type(arg)
        if kind is Value:
            yield arg
        elif kind is Body:
            yield from arg.captured
        elif kind is tuple:
            yield from values_in(arg)


def map_values(change: Callable[[Value], Any], arg: Any) -> Any:
    """An argument, or a tuple of them, with each value changed."""
    kind = type(arg)
    if kind is tuple:
        return tuple([map_values(change, item) for item in arg])
    return change(arg) if kind is Value else arg


def all_operations(body: Body) -> Iterator[Operation]:
    """Those in inner bodies too."""
    for operation in body.operations:
        for arg in operation.args:
            if type(arg) is Body:
                yield from all_operations(arg)
        yield operation


def spelling(body: Body) -> tuple[Any, ...]:
    """Equal for bodies that compute the same. Arguments count as text, by which 1 is not 1.0 and NaN is NaN."""
    words: list[Any] = [repr((body.inputs, body.outputs))]
    for operation in body.operations:
        args = operation.args
        if operation.op is SCAN or operation.op is CUSTOM:
            words.append(spelling(args[2]))
            args = (*args[:2], *args[3:])
        words += operation.op, repr((args, operation.results, operation.tracked))
    return tuple(words)


class Signature(NamedTuple):
    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    positional: int  # how many may be passed by position


@cache
def signature(op: OpOverload) -> Signature:
    arguments = schema_of(op).arguments
    defaults = [tuple(it.default_value) if type(it.default_value) is list else it.default_value for it in arguments]
    return Signature(tuple(it.name for it in arguments), tuple(defaults), sum(not it.kwarg_only for it in arguments))


def call(function: Callable[..., Any], op: OpOverload, args: Sequence[Any]) -> Any:
    """Call a function that has the op's signature with all of the op's arguments."""
    names, _, positional = signature(op)
    if positional == len(names):
        return function(*args)
    return function(*args[:positional], **dict(zip(names[positional:], args[positional:], strict=True)))


def as_results(returned: Any) -> list[Any]:
    """What an op returned, as one list."""
    if isinstance(returned, list | tuple):
        return list(returned)
    return [] if returned is None else [returned]
