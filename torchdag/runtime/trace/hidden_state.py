"""Whether a user's code carries a state from call to call in Python, so that one call cannot stand for the others.

Code may well change its surroundings: it fills a cache, counts its calls, or keeps a log. That is a state only if the
code changes it in every call and also reads it. To find out, the code runs once more with a value that cannot be read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from torchdag.runtime.trace.surroundings import Surroundings
from torchdag.runtime.trace.variables import ArrayBytes, GeneratorState, Variable, is_same

DRAWS = "draws random numbers from Python or numpy"


class _WriteOnly:
    """Stands in for a counter or a log."""

    def __add__(self, _: Any) -> _WriteOnly:
        return self

    def append(self, *_: Any, **__: Any) -> None:
        pass

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("This value cannot be read.")

    __radd__ = __sub__ = __add__
    __setitem__ = extend = add = update = append
    __eq__ = __bool__ = _refuse
    __hash__ = object.__hash__


def find_state(surroundings: Surroundings, run: Callable[[], Any]) -> str | None:
    """What state the code has, in words. Since `surroundings` were taken, it has run once, with its caches full.

    Afterwards they are as they were when they were taken.
    """
    changed = surroundings.changed()
    if any(type(variable) is GeneratorState for variable in changed):
        surroundings.restore()
        return DRAWS
    with _unreadable(surroundings, changed) as any_replaced:
        try:
            if any_replaced:
                run()
        except Exception:
            return "reads a Python value that it changes in every call, such as a counter"
    return None


@contextmanager
def _unreadable(surroundings: Surroundings, changed: Sequence[Variable]) -> Iterator[bool]:
    """Replace the numbers that have changed, and the containers that have grown."""
    now = {variable: variable.read() for variable in changed}
    grown = {id(it.holder) for it in changed if type(it) is ArrayBytes or len(now[it]) != len(it.values)}

    def replaced(old: Any, new: Any) -> Any:
        if type(old) is type(new) is tuple and len(old) == len(new):
            items = tuple(map(replaced, old, new))
            return old if is_same(items, old) else items
        is_counter = isinstance(old, int | float | np.number) and not is_same(old, new)
        return _WriteOnly() if is_counter or id(old) in grown else old

    surroundings.restore()
    any_replaced = False
    try:
        for variable in surroundings.variables if changed else ():
            values = replaced(variable.values, now.get(variable, variable.values))
            if values is not variable.values:
                variable.write(values)
                any_replaced = True
        yield any_replaced
    finally:
        surroundings.restore()
