"""What a user's code can read besides its arguments: global variables, closures, attributes, and what those hold.

No mode of torch's hears of such reads, so we follow the names that the code mentions.
"""

from __future__ import annotations

import os
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from torchdag.runtime.trace.variables import (
    SIMPLE,
    ArrayBytes,
    Attribute,
    ClassAttribute,
    Entry,
    GeneratorState,
    Items,
    KeysAndValues,
    TensorAddress,
    Variable,
)

MOST_ITEMS, MOST_BYTES = 10_000, 1 << 18  # of a container or an array that is still quick to compare
_LIBRARIES = {"torch", "numpy", "torchdag", *sys.stdlib_module_names} - {"__main__"}
# Python and torch follow these without the code naming them.
_IMPLICIT_NAMES = {"__call__", "__getitem__", "__getattr__", "__next__", "__iter__", "__enter__", "__wrapped__"}
_IMPLICIT_NAMES |= {"__func__", "fget", "func", "args", "keywords"}


class Surroundings:
    """All that can be reached from some objects through the names in their code, as it is now."""

    def __init__(self, *roots: Any, names: Iterable[str] = ()) -> None:
        self.variables: list[Variable] = []
        self.objects: dict[int, Any] = {}
        self.too_large: list[Any] = []  # these have no variable
        self._roots, self._names, self._pending = roots, {*names}, list(roots)
        followed: dict[int, int] = {}  # for each object that has attributes, how many names were known at its last turn
        seen: set[tuple[int, str]] = set()
        # A function that is found late may name attributes of an object that was found early.
        while self._pending:
            while self._pending:
                value = self._pending.pop()
                if type(value) not in SIMPLE and id(value) not in self.objects:
                    self.objects[id(value)] = value
                    if not self._open(value):
                        followed[id(value)] = -1
            for key, count in followed.items():
                if count < len(self._names):
                    followed[key] = len(self._names)
                    for kind, holder, name in self._attributes(self.objects[key]):
                        if (id(holder), name) not in seen:
                            seen.add((id(holder), name))
                            self._add(kind(holder, name))

    def anew(self) -> Surroundings:
        return Surroundings(*self._roots, names=self._names)

    def mentions(self, name: str) -> bool:
        return name in self._names

    def changed(self) -> list[Variable]:
        return [variable for variable in self.variables if variable.has_changed()]

    def restore(self) -> None:
        for variable in self.changed():
            variable.write(variable.values)

    def _add(self, variable: Variable) -> None:
        self.variables.append(variable)
        self._pending += variable.values

    def _open(self, value: Any) -> bool:
        """Follow all that a value holds. False if it may have attributes, which are followed by their names."""
        kind = type(value)
        if issubclass(kind, tuple | frozenset):
            self._pending += value
        elif issubclass(kind, list | set | deque | dict):
            if len(value) > MOST_ITEMS:
                self.too_large.append(value)
            else:
                self._add(KeysAndValues(value) if issubclass(kind, dict) else Items(value))
        elif kind is np.ndarray:
            if value.nbytes > MOST_BYTES or value.dtype.hasobject:
                self.too_large.append(value)
            else:
                self._add(ArrayBytes(value))
        elif issubclass(kind, Tensor):
            if kind in (Tensor, nn.Parameter):
                self.variables.append(TensorAddress(value))
        elif issubclass(kind, random.Random | np.random.RandomState | np.random.Generator):
            if kind is not random.SystemRandom:
                self._add(GeneratorState(value))
        elif kind is MethodType:
            self._pending += value.__self__, value.__func__
        elif kind is FunctionType:
            self._open_function(value)
        elif issubclass(kind, nn.Module):  # torch's own code calls it, and reads its attributes
            self._pending += vars(value), value.forward
        elif issubclass(kind, type):  # the code may make an object of it
            self._pending.append(vars(value).get("__init__"))
        elif kind is BuiltinMethodType or (_is_library(kind.__module__) and hasattr(kind, "__self__")):
            self._pending.append(getattr(value, "__self__", None))
        return kind in (tuple, list, set, dict, np.ndarray, Tensor, nn.Parameter, MethodType)

    def _open_function(self, function: FunctionType) -> None:
        if _is_library(function.__globals__.get("__name__")):
            return
        names = set(_names_in(function.__code__))
        self._names |= names
        if function.__defaults__ or function.__kwdefaults__:
            self._add(Attribute(function, "__defaults__"))
            self._pending.append(function.__kwdefaults__)
        for name in names & function.__globals__.keys():
            if isinstance(function.__globals__[name], ModuleType):
                self._pending.append(function.__globals__[name])
            else:
                self._add(Entry(function.__globals__, name))
        for cell in function.__closure__ or ():
            self._add(Attribute(cell, "cell_contents"))
        if "random" in names:
            self._pending += random, np.random
        if names & {"environ", "getenv"}:
            self._pending.append(vars(os.environ))

    def _attributes(self, value: Any) -> Iterator[tuple[type[Variable], Any, str]]:
        """Where Python would look for the names that are known so far."""
        kind = type(value)
        if issubclass(kind, ModuleType) and _is_library(value.__name__):
            if value is random or value is np.random:
                self._pending.append(value.random)  # a method of the global generator
            return
        names, is_class = self._names | _IMPLICIT_NAMES, issubclass(kind, type)
        # A module's own attributes are followed as a whole.
        own = None if is_class or issubclass(kind, nn.Module) else _own_attributes(value)
        found = names.intersection(own or ())
        for cls in value.__mro__ if is_class else kind.__mro__:
            for name in names.intersection(vars(cls)):
                if type(vars(cls)[name]) is MemberDescriptorType:
                    if not is_class and (name in _IMPLICIT_NAMES or not _is_library(cls.__module__)):
                        yield Attribute, value, name
                elif not _is_library(cls.__module__):
                    yield ClassAttribute, cls, name
                    found.add(name)  # the object may get one of its own
        if own is not None:
            yield from ((Entry, own, name) for name in found)


def code_of(function: Any, depth: int = 2) -> tuple[Any, ...]:
    """The same for callables that run the same code, as far as a quick look tells. A closure may be new each time."""
    if type(function) is partial:
        parts = [function.func, *function.args, *function.keywords.values()]
    elif type(function) is FunctionType:
        cells = [Attribute(cell, "cell_contents").values[0] for cell in function.__closure__ or ()]
        parts = [*cells, *(function.__defaults__ or ())]
    elif type(function) is MethodType:
        parts = [function.__func__, function.__self__]
    else:
        return (type(function),)
    inner = [code_of(part, depth - 1) for part in parts if depth and callable(part)]
    return getattr(function, "__code__", None), *inner


def _own_attributes(value: Any) -> dict[str, Any] | None:
    """Without asking the object, whose `__getattr__` might do anything."""
    try:
        own = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return None
    return own if isinstance(own, dict) else None


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    """With its strings, which `getattr` may take."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant
