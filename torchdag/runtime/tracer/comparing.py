"""Whether two traces compute the same, however their values are numbered."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torchdag.runtime.tracer.body import Body, Value, spelling


def are_alike(first: Body, second: Body, constants: Mapping[Value, Tensor]) -> bool:
    """They must capture the same values, or equal `constants`: a literal is a new tensor in each trace."""

    def is_same(one: Value, other: Value) -> bool:
        if one is other or one not in constants or other not in constants:
            return one is other
        a, b = constants[one], constants[other]
        with _disable_current_modes():
            return a is b or ((a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, 0, 0, equal_nan=True))

    (words, reads), (other_words, other_reads) = _renumbered(first), _renumbered(second)
    return words == other_words and all(map(is_same, reads, other_reads))


def _renumbered(body: Body) -> tuple[str, list[Value]]:
    """A body's spelling with its values numbered as they come up, and what it captures in that order."""
    order: dict[str, int] = {}
    words = re.sub(r"%\d+", lambda value: f"%{order.setdefault(value[0], len(order))}", repr(spelling(body)))
    return words, sorted(body.captured, key=lambda value: order[repr(value)])
