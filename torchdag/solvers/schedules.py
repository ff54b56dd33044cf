"""Learning-rate policies. Each maps the iteration to a factor for `lr`, as any function of your own may."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real

from torchdag.errors import DefinitionError
from torchdag.layers.options import whole_number

__all__ = ["Cosine", "Exp", "Inv", "MultiStep", "Poly", "Sigmoid", "Step", "Warmup"]


@dataclass(frozen=True)
class _Policy:
    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = f"{type(self).__name__}: {field.name}", getattr(self, field.name)
            if field.type == "int":
                whole_number(name, value, least=1)
            elif field.name == "then":
                if not (value is None or callable(value)):
                    raise DefinitionError(f"{name} must be a schedule, such as Cosine(max_iter=1000), not {value!r}.")
            elif field.type != "float":
                steps = value if isinstance(value, Sequence) else [value]
                object.__setattr__(self, field.name, tuple(whole_number(name, step, least=0) for step in steps))
            elif not (isinstance(value, Real) and math.isfinite(value)):
                raise DefinitionError(f"{name} must be a number, not {value!r}.")
            elif field.name != "power" and float(value) < 0 and not isinstance(self, Sigmoid):
                raise DefinitionError(f"{name} must be 0 or more, not {value!r}.")


@dataclass(frozen=True)
class Step(_Policy):
    gamma: float
    stepsize: int

    def steps(self, iteration: int) -> int:
        return iteration // self.stepsize

    def __call__(self, iteration: int) -> float:
        return self.gamma ** self.steps(iteration)


@dataclass(frozen=True)
class MultiStep(_Policy):
    gamma: float
    stepvalue: Sequence[int]

    def steps(self, iteration: int) -> int:
        return sum(value <= iteration for value in self.stepvalue)

    def __call__(self, iteration: int) -> float:
        return self.gamma ** self.steps(iteration)


@dataclass(frozen=True)
class Exp(_Policy):
    gamma: float

    def __call__(self, iteration: int) -> float:
        return self.gamma**iteration


@dataclass(frozen=True)
class Inv(_Policy):
    gamma: float
    power: float

    def __call__(self, iteration: int) -> float:
        return (1 + self.gamma * iteration) ** -self.power


@dataclass(frozen=True)
class Poly(_Policy):
    """It stays at 0 from `max_iter` on."""

    power: float
    max_iter: int

    def __call__(self, iteration: int) -> float:
        return (1 - iteration / self.max_iter) ** self.power if iteration < self.max_iter else 0.0


@dataclass(frozen=True)
class Sigmoid(_Policy):
    """It rises for a positive `gamma` and falls for a negative one, passing 1/2 at `stepsize`."""

    gamma: float
    stepsize: int

    def __call__(self, iteration: int) -> float:
        exponent = -self.gamma * (iteration - self.stepsize)
        return 1 / (1 + math.exp(min(exponent, 700)))  # more would overflow


@dataclass(frozen=True)
class Cosine(_Policy):
    """Half a cosine from 1 down to `end_factor`, where it stays from `max_iter` on."""

    max_iter: int
    end_factor: float = 0.0

    def __call__(self, iteration: int) -> float:
        height = (1 + math.cos(math.pi * min(iteration / self.max_iter, 1))) / 2
        return self.end_factor + (1 - self.end_factor) * height


@dataclass(frozen=True)
class Warmup(_Policy):
    """A straight line from `start_factor` up to 1 at `warmup_iter`, where the schedule `then` starts at its own 0."""

    warmup_iter: int
    then: Callable[[int], float] | None = None
    start_factor: float = 0.0

    def __call__(self, iteration: int) -> float:
        if iteration < self.warmup_iter:
            return self.start_factor + (1 - self.start_factor) * iteration / self.warmup_iter
        return 1.0 if self.then is None else self.then(iteration - self.warmup_iter)


def steps_before(schedule: Callable[[int], float] | None, iteration: int) -> int:
    """How often the rate has stepped before this iteration: a snapshot's `current_step`."""
    if isinstance(schedule, Warmup):
        return steps_before(schedule.then, iteration - schedule.warmup_iter)
    return schedule.steps(iteration - 1) if isinstance(schedule, Step | MultiStep) and iteration > 0 else 0


def resumed(schedule: Callable[[int], float] | None, iteration: int, steps: int) -> Callable[[int], float] | None:
    """The schedule of a run that goes on at `iteration`. As in Caffe, a MultiStep's first `steps` are behind it."""
    if isinstance(schedule, Warmup):
        return replace(schedule, then=resumed(schedule.then, iteration - schedule.warmup_iter, steps))
    if not isinstance(schedule, MultiStep) or steps <= schedule.steps(iteration):
        return schedule
    ahead = sorted(schedule.stepvalue)[steps:]
    return replace(schedule, stepvalue=[max(iteration - 1, 0)] * steps + ahead)
