"""Optimizers. AdamW has torch's formula and names for its settings, and the others have Caffe's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Real
from typing import Any, Literal

from typing_extensions import Self

from torchdag.errors import DefinitionError, RunError
from torchdag.layers.options import check_choice
from torchdag.torch_habits import check_optimizer_arguments

Regularization = Literal["L2", "L1"]


@dataclass(frozen=True)
class Optimizer:
    """Each optimizer sees the gradient `g = diff + weight_decay * decay_mult * w`, with `sign(w)` for `w` under L1.

    Its rate is `lr * schedule(iteration) * lr_mult`.
    """

    lr: float
    _: KW_ONLY
    weight_decay: float = 0.0
    regularization_type: Regularization = "L2"
    schedule: Callable[[int], float] | None = None

    def __new__(cls, *values: Any, **named: Any) -> Self:
        check_optimizer_arguments(cls.__name__, [item.name for item in fields(cls)], values, named)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        numbers = [item.name for item in fields(self) if item.type == "float"]
        for name in numbers:
            value, limit = getattr(self, name), 1 if name.startswith(("momentum", "rms")) else math.inf
            if not (isinstance(value, Real) and 0 <= float(value) < limit):
                allowed = "from 0 to below 1" if limit == 1 else "of 0 or more"
                raise DefinitionError(f"{type(self).__name__}: {name} must be a number {allowed}, not {value!r}.")
        check_choice("regularization_type", self.regularization_type, Regularization)
        if not (self.schedule is None or callable(self.schedule)):
            raise DefinitionError(
                "A schedule is a function from the iteration to a factor for lr, such as "
                f"torchdag.schedules.Step(gamma=0.1, stepsize=1000), not {self.schedule!r}."
            )


@dataclass(frozen=True)
class SGD(Optimizer):
    """`v = momentum * v + rate * g`, then `w -= v`."""

    momentum: float = 0.0


@dataclass(frozen=True)
class Nesterov(Optimizer):
    """`v = momentum * v + rate * g`, then `w -= momentum * v + rate * g`."""

    momentum: float = 0.9


@dataclass(frozen=True)
class AdaGrad(Optimizer):
    """`w -= rate * g / (sqrt(s) + delta)`, where `s` is the sum of all `g**2` so far."""

    delta: float = 1e-8


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """`w -= rate * g / (sqrt(s) + delta)`, where `s` is a running mean of `g**2`."""

    rms_decay: float = 0.99
    delta: float = 1e-8


@dataclass(frozen=True)
class AdaDelta(Optimizer):
    """`w -= rate * d` with `d = g * sqrt((u + delta) / (s + delta))`: `s` and `u` average `g**2` and `d**2`."""

    lr: float = 1.0
    momentum: float = 0.95
    delta: float = 1e-6


@dataclass(frozen=True)
class Adam(Optimizer):
    """`momentum` and `momentum2` are the two betas. `delta` is added to the root of the uncorrected second moment."""

    lr: float = 1e-3
    momentum: float = 0.9
    momentum2: float = 0.999
    delta: float = 1e-8


@dataclass(frozen=True)
class AdamW(Optimizer):
    """`torch.optim.AdamW`. The decay is no part of `g`: it subtracts `rate * weight_decay * decay_mult * w`."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = field(default=0.01, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        is_pair = isinstance(self.betas, Sequence) and len(self.betas) == 2
        if not (is_pair and all(isinstance(beta, Real) and 0 <= float(beta) < 1 for beta in self.betas)):
            raise DefinitionError(f"AdamW: betas must be two numbers from 0 to below 1, not {self.betas!r}.")
        object.__setattr__(self, "betas", tuple(map(float, self.betas)))


OPTIMIZERS = {kind.__name__: kind for kind in (SGD, Nesterov, AdaGrad, RMSProp, AdaDelta, Adam, AdamW)}


def history_size(optimizer: Optimizer) -> int:
    """How many tensors of a parameter's shape the optimizer keeps for it."""
    return 2 if isinstance(optimizer, AdaDelta | Adam | AdamW) else 1


def counts_steps(optimizer: Optimizer | None) -> bool:
    """Whether, like torch's, it skips a parameter without a gradient, and so counts each parameter's updates."""
    return isinstance(optimizer, AdamW)


def scheduled_rate(optimizer: Optimizer, iteration: int) -> float:
    try:
        return optimizer.lr if optimizer.schedule is None else optimizer.lr * optimizer.schedule(iteration)
    except OverflowError:
        raise RunError(
            f"The learning rate overflows at iteration {iteration}. Change {optimizer.schedule} so that it decays."
        ) from None


def step_size(optimizer: Optimizer, iteration: int) -> float:
    """The rate as the kernel takes it, which for Adam includes the bias correction."""
    rate, step = scheduled_rate(optimizer, iteration), iteration + 1
    if isinstance(optimizer, Adam):
        return rate * math.sqrt(1 - optimizer.momentum2**step) / (1 - optimizer.momentum**step)
    return rate


def coefficients(optimizer: Optimizer) -> tuple[float, ...]:
    """The kernel's momentum, momentum2 and delta."""
    if isinstance(optimizer, AdamW):
        return *optimizer.betas, float(optimizer.eps)
    momentum2 = getattr(optimizer, "momentum2", getattr(optimizer, "rms_decay", 0))
    return float(getattr(optimizer, "momentum", 0)), float(momentum2), float(getattr(optimizer, "delta", 0))
