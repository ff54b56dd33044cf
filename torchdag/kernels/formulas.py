"""The instructions of a fused element-wise program, in the order of csrc/common/formulas.h.

An instruction is five numbers: its formula, and the slots of its result and of a, b and c. Slots count through the
inputs, the outputs, the constants and then the values in between. SUM adds a to the sum that its result names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

FORMULAS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "copy": lambda a, b, c: a,
    "add": lambda a, b, c: a + b,
    "sub": lambda a, b, c: a - b,
    "mul": lambda a, b, c: a * b,
    "div": lambda a, b, c: a / b,
    "mul_add": lambda a, b, c: a * b + c,
    "maximum": lambda a, b, c: torch.maximum(a, b),
    "minimum": lambda a, b, c: torch.minimum(a, b),
    "eq": lambda a, b, c: a == b,
    "ne": lambda a, b, c: a != b,
    "gt": lambda a, b, c: a > b,
    "ge": lambda a, b, c: a >= b,
    "where": lambda a, b, c: torch.where(a != 0, b, c),
    "relu": lambda a, b, c: a.relu(),
    "abs": lambda a, b, c: a.abs(),
    "sqrt": lambda a, b, c: a.sqrt(),
    "rsqrt": lambda a, b, c: a.rsqrt(),
    "exp": lambda a, b, c: a.exp(),
    "expm1": lambda a, b, c: a.expm1(),
    "log1p": lambda a, b, c: a.log1p(),
    "erf": lambda a, b, c: a.erf(),
    "sigmoid": lambda a, b, c: a.sigmoid(),
    "tanh": lambda a, b, c: a.tanh(),
    "sigmoid_backward": lambda a, b, c: a * (1 - b) * b,
    "tanh_backward": lambda a, b, c: a * (1 - b * b),
    "threshold_backward": lambda a, b, c: a.masked_fill(b <= c, 0),
}
NUMBERS = {name: number for number, name in enumerate(FORMULAS)}
SUM = len(FORMULAS)


def instructions(code: Sequence[int]) -> Iterator[Sequence[int]]:
    return (code[start : start + 5] for start in range(0, len(code), 5))
