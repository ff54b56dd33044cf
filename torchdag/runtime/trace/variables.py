"""Places that hold Python values. Each remembers what it held, tells whether that has changed, and can put it back."""

from __future__ import annotations

import operator
import pickle
import random
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch._C import DisableTorchFunction

SIMPLE = {int, float, complex, bool, str, bytes, type(None)}
_ABSENT = object()


def is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return type(one) in SIMPLE and one == other


class Variable:
    def __init__(self, holder: Any, name: str = "") -> None:
        self.holder, self.name = holder, name
        self.values = self.read()
        self.ignored: Collection[int] = ()  # the places among the values whose changes do not count

    def read(self) -> Sequence[Any]:
        raise NotImplementedError

    def write(self, values: Sequence[Any]) -> None:
        raise NotImplementedError

    def has_changed(self) -> bool:
        now = self.read()
        if len(now) != len(self.values):
            return True
        if all(map(operator.is_, now, self.values)):
            return False
        return any(index not in self.ignored for index in self.differences(now))

    def differences(self, now: Sequence[Any]) -> list[int]:
        return [index for index, pair in enumerate(zip(now, self.values, strict=False)) if not is_same(*pair)]


class Entry(Variable):
    """One name among a module's globals, or in an object's `__dict__`."""

    def read(self) -> Sequence[Any]:
        return (self.holder.get(self.name, _ABSENT),)

    def write(self, values: Sequence[Any]) -> None:
        if values[0] is _ABSENT:
            self.holder.pop(self.name, None)
        else:
            self.holder[self.name] = values[0]

    def has_changed(self) -> bool:
        return self.holder.get(self.name, _ABSENT) is not self.values[0] and super().has_changed()


class Attribute(Variable):
    """A slot, or what a closure's cell holds."""

    def read(self) -> Sequence[Any]:
        try:
            return (getattr(self.holder, self.name),)
        except (AttributeError, ValueError):  # it is not set yet
            return (_ABSENT,)

    def write(self, values: Sequence[Any]) -> None:
        with suppress(AttributeError):  # it may be read-only
            if values[0] is _ABSENT:
                delattr(self.holder, self.name)
            else:
                setattr(self.holder, self.name, values[0])


class ClassAttribute(Attribute):
    def read(self) -> Sequence[Any]:
        return (vars(self.holder).get(self.name, _ABSENT),)


class Items(Variable):
    """Those of a list, a set or a deque."""

    def read(self) -> Sequence[Any]:
        return tuple(self.holder)

    def write(self, values: Sequence[Any]) -> None:
        self.holder.clear()
        (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(values)


class KeysAndValues(Variable):
    def read(self) -> Sequence[Any]:
        return (*dict.keys(self.holder), *dict.values(self.holder))

    def write(self, values: Sequence[Any]) -> None:
        count = len(values) // 2
        for key in self.holder.keys() - values[:count]:
            del self.holder[key]
        for key, value in zip(values[:count], values[count:], strict=True):
            self.holder[key] = value


class ArrayBytes(Variable):
    def read(self) -> Sequence[Any]:
        return (self.holder.tobytes(),)

    def write(self, values: Sequence[Any]) -> None:
        if self.holder.flags.writeable:
            self.holder[...] = np.frombuffer(values[0], self.holder.dtype).reshape(self.holder.shape)


class TensorAddress(Variable):
    """A plan reads a tensor's numbers anew in each run, but an assignment to `.data` moves them."""

    def read(self) -> Sequence[Any]:
        with DisableTorchFunction():
            try:
                return self.holder.data_ptr(), self.holder.shape, self.holder.stride()
            except RuntimeError:  # a sparse tensor has no one address
                return ()

    def write(self, values: Sequence[Any]) -> None:
        pass  # recorded code cannot move a tensor


class GeneratorState(Variable):
    """That of a random generator of Python's or numpy's."""

    def read(self) -> Sequence[Any]:
        if isinstance(self.holder, random.Random):
            return (pickle.dumps(self.holder.getstate()),)
        if isinstance(self.holder, np.random.RandomState):
            return (pickle.dumps(self.holder.get_state(legacy=False)),)
        return (pickle.dumps(self.holder.bit_generator.state),)

    def write(self, values: Sequence[Any]) -> None:
        state = pickle.loads(values[0])
        if isinstance(self.holder, random.Random):
            self.holder.setstate(state)
        elif isinstance(self.holder, np.random.RandomState):
            self.holder.set_state(state)
        else:
            self.holder.bit_generator.state = state
