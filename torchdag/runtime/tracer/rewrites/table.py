"""The table of ops that are traced as others.

A rewrite is torch code that takes all of the op's arguments, in its schema's order. It may return NotImplemented, which
leaves the op as it is.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._ops import OpOverload

from torchdag.runtime.tracer.gradients.table import overloads
from torchdag.runtime.tracer.tracer import Tracer, current_tracer

Function = TypeVar("Function", bound=Callable[..., Any])
REWRITES: dict[OpOverload, Callable[..., Any]] = {}


def rewrite(names: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        REWRITES.update(dict.fromkeys(overloads(names), function))
        return function

    return enter


def tracer() -> Tracer:
    found = current_tracer.get()
    assert found is not None
    return found
