"""Update rules, with Caffe's formulas and Caffe's names for their settings."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import ClassVar

from torchdag.errors import DefinitionError


@dataclass(frozen=True)
class UpdateRule:
    """Each rule sees the gradient `g = diff + weight_decay * decay_mult * w` and the rate `lr * lr_mult`."""

    history_size: ClassVar[int] = 1  # tensors for each parameter

    lr: float

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value, limit = getattr(self, name), 1 if name.startswith("momentum") else math.inf
            if not (isinstance(value, Real) and 0 <= float(value) < limit):
                allowed = "from 0 to below 1" if limit == 1 else "of 0 or more"
                raise DefinitionError(f"{type(self).__name__}: {name} must be a number {allowed}, not {value!r}.")

    def rate(self, iteration: int) -> float:
        return self.lr


@dataclass(frozen=True)
class SGD(UpdateRule):
    """`v = momentum * v + rate * g`, then `w -= v`."""

    momentum: float = 0.0
    weight_decay: float = 0.0


@dataclass(frozen=True)
class Adam(UpdateRule):
    """`momentum` and `momentum2` are the two betas. `delta` is added to the root of the uncorrected second moment."""

    history_size: ClassVar[int] = 2

    lr: float = 1e-3
    momentum: float = 0.9
    momentum2: float = 0.999
    delta: float = 1e-8
    weight_decay: float = 0.0

    def rate(self, iteration: int) -> float:
        step = iteration + 1
        return self.lr * math.sqrt(1 - self.momentum2**step) / (1 - self.momentum**step)
