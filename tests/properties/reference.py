"""What a random net should compute, by torch autograd in float64, and how far from that a result may lie."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .draws import draws

# Of one layer, relative to its largest number.
ROUNDING = {torch.float32: 5e-7, torch.float64: 1e-14, torch.bfloat16: 2**-8, torch.float16: 2**-11}


class Formula(NamedTuple):
    """One layer, as `function(*bottoms, *params)`. Its role is one of these:

    rounds      nothing special
    selects     is exact
    labels      gives integers
    random      also takes uniform draws of its bottom's shape
    loss        gives a number for each row, and the top is their mean
    total       gives one number for all rows
    statistics  also gives its parameters' next values
    remembers   also takes and gives the states that it keeps from call to call
    loop        is a `Loop`
    """

    name: str
    function: Callable
    bottoms: list[str]
    tops: list[str]
    weights: list[float]
    propagate_down: list[bool]
    params: list[str]  # layers that share a parameter have the same key for it
    role: str


class Frame(NamedTuple):
    """Where formulas run. Under a mask they get only the live rows, so no other row can matter."""

    loops: tuple[tuple[str, int], ...] = ()  # the name and the length of each
    indices: tuple[int, ...] = ()
    valid: torch.Tensor | None = None

    def batch(self, blob):
        return len(blob if self.valid is None else self.valid)

    def live_rows(self, blob):
        return blob if self.valid is None else blob[self.valid]

    def all_rows(self, blob, other=None):
        """The masked rows are those of `other`, or zeros."""
        if self.valid is None or blob.dim() == 0:
            return blob
        other = blob.new_zeros(len(self.valid), *blob.shape[1:]) if other is None else other
        return other.index_put([self.valid], blob)


OUTSIDE = Frame()


@dataclass
class Reference:
    params: dict[str, torch.Tensor]
    frozen: set[str] = frozenset()
    force_backward: bool = False
    noise: Callable = lambda like: 0  # stands for rounding errors
    seed: int = 0  # the scope's, just before the call
    statistics: dict[str, torch.Tensor] = field(default_factory=dict)  # those that have changed
    memory: dict[str, list[torch.Tensor]] = field(default_factory=dict)  # the states that layers have kept

    def __post_init__(self):
        self.params = {key: value.double().clone().requires_grad_() for key, value in self.params.items()}

    def run(self, formulas, feeds, inner=(), frame=OUTSIDE):
        """Each blob's last value, and the loss. The feeds named in `inner` replace what their last writers give."""
        blobs, loss = dict(feeds), torch.zeros((), dtype=torch.float64)
        last_writers = {top: formula.name for formula in formulas for top in formula.tops if top in inner}
        for formula in formulas:
            bottoms = [
                blobs[name] if passes or self.force_backward else blobs[name].detach()
                for name, passes in zip(formula.bottoms, formula.propagate_down, strict=True)
            ]
            diffs = []  # of the tops
            bottoms = [self._with_rounded_diff(bottom, diffs) for bottom in bottoms]
            if formula.role == "loop":
                tops, summed = formula.function(self, frame, *bottoms)
                loss = loss + summed
            else:
                tops = self._tops(formula, frame, bottoms)
            tops = [tops] if isinstance(tops, torch.Tensor) else tops
            for name, top, weight in zip(formula.tops, tops, formula.weights, strict=True):
                if formula.role == "labels":
                    blobs[name] = top
                    continue
                is_fed = last_writers.get(name) == formula.name
                top = self._rounded(feeds[name] if is_fed else top, bottoms, exact=is_fed or formula.role == "selects")
                blobs[name] = top
                top.register_hook(diffs.append)
                if weight:
                    loss = loss + weight * (top + self.noise(top)).sum()
        return blobs, loss

    def _tops(self, formula, frame, bottoms):
        function, params = formula.function, [self.params[key] for key in formula.params]
        if formula.role == "statistics":
            return self._with_statistics(formula, *bottoms)
        if formula.role == "loss":
            return function(*bottoms).sum() / max(frame.batch(bottoms[0]), 1)
        if formula.role == "random":
            shape = (frame.batch(bottoms[0]), *bottoms[0].shape[1:])
            return function(
                *bottoms, frame.live_rows(draws(self.seed, formula.name, shape, frame.loops)[frame.indices])
            )
        if formula.role == "remembers":
            top, *states = function(*bottoms, *params, states=self.memory.get(formula.name))
            self.memory[formula.name] = [state.detach() for state in states]
            return top
        return function(*bottoms, *params)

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
            if key not in self.frozen and bottom.numel():
                self.statistics[key] = value.detach() + self.noise(torch.full_like(value, largest(bottom)))
        return top

    def _rounded(self, top, bottoms, exact):
        """A value of its own, so that it has a gradient of its own."""
        top = top.clone() if top.requires_grad else top.clone().requires_grad_()
        if not exact:
            top = top + self.noise(top.detach().abs() + largest(*map(without_padding, bottoms)))
        top.register_hook(lambda diff: diff if diff is None else diff + self.noise(diff))
        return top

    def _with_rounded_diff(self, bottom, top_diffs):
        def rounded(diff):
            return diff if diff is None else diff + self.noise(diff.abs() + largest(*top_diffs))

        if bottom.requires_grad:
            (bottom := bottom.clone()).register_hook(rounded)
        return bottom


def without_padding(blob):
    """The numbers whose size matters for rounding, which labels' does not."""
    return blob.detach().nan_to_num(0) if blob.is_floating_point() else None


def zeroed(blob, kept):
    return torch.where(kept.view(-1, *[1] * (blob.dim() - 1)), blob, 0.0)


@dataclass
class Loop:
    """`td.unroll`, as its manual describes it."""

    name: str
    formulas: list[Formula]
    bottoms: list[str]  # the step's names for them
    sequences: list[str]
    states: dict[str, str]
    shapes: dict[str, tuple]  # of the step's inputs
    outputs: dict[str, tuple]  # with their shapes. One may reuse an input's name, with another shape
    losses: set[str]
    reset: str | None
    mask: str | None
    reverse: bool

    def __call__(self, reference, outer, *bottoms):
        given = dict(zip(self.bottoms, bottoms, strict=True))
        states = {name: given.get(name, torch.zeros(self.shapes[name], dtype=torch.float64)) for name in self.states}
        count, frames, total = len(given[self.sequences[0]]), {}, 0
        for index in range(count)[:: -1 if self.reverse else 1]:
            valid = given[self.mask][index] != 0 if self.mask else None
            frame = Frame((*outer.loops, (self.name, count)), (*outer.indices, index), valid)
            if self.reset:
                states = {name: zeroed(state, given[self.reset][index] == 0) for name, state in states.items()}
            feeds = given | states | {name: given[name][index] for name in self.sequences}
            feeds = {name: frame.live_rows(it) for name, it in feeds.items() if name not in (self.mask, self.reset)}
            blobs, loss = reference.run(self.formulas, feeds, frame=frame)
            states = {name: frame.all_rows(blobs[later], states[name]) for name, later in self.states.items()}
            held = {later: states[name] for name, later in self.states.items() if later not in self.losses}
            frames[index] = [held.get(name, frame.all_rows(blobs[name])) for name in self.outputs]
            total = total + loss
        stacks = [
            torch.stack([frames[index][place] for index in range(count)])
            if count
            else torch.zeros(0, *shape, dtype=torch.float64)
            for place, shape in enumerate(self.outputs.values())
        ]
        return [*stacks, *states.values()], total


def largest(*tensors):
    return max((it.detach().abs().max().item() for it in tensors if it is not None and it.numel()), default=0)


def _noise(seed, size, repeats):
    """If it `repeats`, all frames of a loop err alike, as they do once its state has settled."""
    generator = torch.Generator().manual_seed(seed)

    def noise(like):
        if repeats:
            generator.manual_seed(seed)
        return size * largest(like) * torch.randn(like.shape, generator=generator).double()

    return noise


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
        moved = expect(_noise(trial // 2, rounding * (-1) ** trial, repeats=dtype.itemsize == 2 and trial >= 12))
        errors = {key: error for key, error in errors.items() if not error <= 2 * largest(moved[key] - wanted[key])}
    assert not errors, {key: f"off by {error:.3g} in {largest(wanted[key]):.3g}" for key, error in errors.items()}
    return is_sensitive
