"""What a random net should compute, by torch autograd in float64, and how far from that a result may lie."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

ROUNDING = {torch.float32: 5e-7, torch.float64: 1e-14}  # of one layer, relative to its largest number


class Formula(NamedTuple):
    """One layer, as `function(*bottoms, *params)`."""

    name: str
    function: Callable
    bottoms: list[str]
    tops: list[str]
    weights: list[float]
    propagate_down: list[bool]
    params: list[str]  # layers that share a parameter have the same key for it
    role: str  # "rounds"; "selects", which is exact; "loss", which gives one for each row; "statistics"; or "loop"


@dataclass
class Reference:
    params: dict[str, torch.Tensor]
    frozen: set[str] = frozenset()
    force_backward: bool = False
    noise: Callable = lambda like: 0  # stands for rounding errors
    statistics: dict[str, torch.Tensor] = field(default_factory=dict)  # those that have changed

    def __post_init__(self):
        self.params = {key: value.double().clone().requires_grad_() for key, value in self.params.items()}

    def run(self, formulas, feeds, valid=None):
        """Each blob's last value, and the loss. `valid` is the mask of a frame."""
        blobs, loss = dict(feeds), torch.zeros((), dtype=torch.float64)
        for formula in formulas:
            bottoms = [
                blobs[name] if passes or self.force_backward else blobs[name].detach()
                for name, passes in zip(formula.bottoms, formula.propagate_down, strict=True)
            ]
            diffs = []  # of the tops
            bottoms = [self._with_rounded_diff(bottom, diffs) for bottom in bottoms]
            if formula.role == "loop":
                tops, summed = formula.function(self, *bottoms)
                loss = loss + summed
            elif formula.role == "statistics":
                tops = self._with_statistics(formula, *bottoms)
            else:
                tops = formula.function(*bottoms, *(self.params[key] for key in formula.params))
            if formula.role == "loss":
                tops = zeroed(tops, valid).mean()
            tops = [tops] if isinstance(tops, torch.Tensor) else tops
            for name, top, weight in zip(formula.tops, tops, formula.weights, strict=True):
                blobs[name] = top = self._rounded(top, bottoms, exact=formula.role == "selects")
                top.register_hook(diffs.append)
                if weight:
                    loss = loss + weight * (zeroed(top, valid) + self.noise(top)).sum()
        return blobs, loss

    def gradients(self, total, tensors):
        if not total.requires_grad or not tensors:
            return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
        found = torch.autograd.grad(total, list(tensors.values()), retain_graph=True, materialize_grads=True)
        return dict(zip(tensors, found, strict=True))

    def _with_statistics(self, formula, bottom):
        top, after = formula.function(
            bottom, *(self.statistics.get(key, self.params[key]).detach() for key in formula.params)
        )
        for key, value in zip(formula.params, after, strict=True):
            if key not in self.frozen:
                self.statistics[key] = value.detach() + self.noise(bottom.detach().abs().max().expand_as(value))
        return top

    def _rounded(self, top, bottoms, exact):
        """A value of its own, so that it has a gradient of its own."""
        top = top.clone() if top.requires_grad else top.clone().requires_grad_()
        if not exact:
            top = top + self.noise(top.detach().abs() + largest(*bottoms))
        top.register_hook(lambda diff: diff if diff is None else diff + self.noise(diff))
        return top

    def _with_rounded_diff(self, bottom, top_diffs):
        def rounded(diff):
            return diff if diff is None else diff + self.noise(diff.abs() + largest(*top_diffs))

        if bottom.requires_grad:
            (bottom := bottom.clone()).register_hook(rounded)
        return bottom


def zeroed(blob, valid, other=0.0):
    if valid is None or blob.shape[:1] != valid.shape:
        return blob
    return torch.where(valid.view(-1, *[1] * (blob.dim() - 1)), blob, other)


@dataclass
class Loop:
    """`td.unroll`, as its manual describes it."""

    formulas: list[Formula]
    bottoms: list[str]  # the step's names for them
    sequences: list[str]
    states: dict[str, str]
    shapes: dict[str, tuple]
    outputs: list[str]
    losses: set[str]
    reset: str | None
    mask: str | None
    reverse: bool

    def __call__(self, reference, *bottoms):
        given = dict(zip(self.bottoms, bottoms, strict=True))
        states = {name: given.get(name, torch.zeros(self.shapes[name], dtype=torch.float64)) for name in self.states}
        count, frames, total = len(given[self.sequences[0]]), {}, 0
        for frame in range(count)[:: -1 if self.reverse else 1]:
            valid = given[self.mask][frame] != 0 if self.mask else None
            if self.reset:
                states = {name: zeroed(state, given[self.reset][frame] == 0) for name, state in states.items()}
            feeds = given | states | {name: zeroed(given[name][frame], valid) for name in self.sequences}
            blobs, loss = reference.run(self.formulas, feeds, valid)
            states = {name: zeroed(blobs[later], valid, states[name]) for name, later in self.states.items()}
            held = {later: states[name] for name, later in self.states.items() if later not in self.losses}
            frames[frame] = [held.get(name, zeroed(blobs[name], valid)) for name in self.outputs]
            total = total + loss
        stacks = [torch.stack(parts) for parts in zip(*(frames[frame] for frame in range(count)), strict=True)]
        return [*stacks, *states.values()], total


def largest(*tensors):
    return max((tensor.detach().abs().max().item() for tensor in tensors if tensor is not None), default=0)


def assert_agrees(actual, expect, dtype):
    """`expect(noise)` gives the same keys as `actual`. Returns whether any of them needed more than the usual room.

    A fixed tolerance would raise false alarms where a sum cancels or a maximum is a near tie. So a result that misses
    a tight one is allowed as much as the reference itself moves when each of its layers rounds a little differently.
    """
    wanted, rounding = expect(lambda like: 0), ROUNDING[dtype]
    assert {key: value.shape for key, value in actual.items()} == {key: value.shape for key, value in wanted.items()}
    errors = {key: largest(value - wanted[key]) - 8 * rounding * largest(wanted[key]) for key, value in actual.items()}
    errors = {key: error for key, error in errors.items() if not error <= 0}
    is_sensitive = bool(errors)
    for trial in range(16):
        if not errors:
            break
        # Each pattern comes with both signs, so that a tie is broken both ways.
        generator, size = torch.Generator().manual_seed(trial // 2), rounding * (-1) ** trial
        moved = expect(lambda like: size * largest(like) * torch.randn(like.shape, generator=generator).double())  # noqa: B023
        errors = {key: error for key, error in errors.items() if not error <= 2 * largest(moved[key] - wanted[key])}
    assert not errors, {key: f"off by {error:.3g} in {largest(wanted[key]):.3g}" for key, error in errors.items()}
    return is_sensitive
