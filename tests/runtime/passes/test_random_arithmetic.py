"""Random element-wise programs in a user's layer, recorded and optimised, against the same code run eagerly."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Param

SHAPES = [(4, 4), (4, 4), (3, 6), (1, 5), (6, 1), (17, 18), (2, 3, 4), (3, 3, 3), (2, 1, 4), (7,)]

# These keep whole numbers whole and small, so no rounding can hide an error or flip a comparison.
NEW = [
    lambda a, b, c: a + b,
    lambda a, b, c: a.sub(b, alpha=2),
    lambda a, b, c: 1 - a,
    lambda a, b, c: -a,
    lambda a, b, c: a.relu(),
    lambda a, b, c: a.abs() - b,
    lambda a, b, c: a.clone(),
    lambda a, b, c: a.contiguous() * 2,
    lambda a, b, c: (a * b + c).clamp(-9, 9),
    lambda a, b, c: torch.addcmul(a, b, c, value=-1).clamp_(-9, 9),
    lambda a, b, c: torch.maximum(a, b),
    lambda a, b, c: torch.where(a > b, a, c),
    lambda a, b, c: a * (b <= 0),
    lambda a, b, c: a.masked_fill(b == c, 3),
    lambda a, b, c: (a != b).logical_not().to(a.dtype),
    lambda a, b, c: torch.full_like(a, 2),
    lambda a, b, c: a.remainder(5),  # neither this nor the next can be fused
    lambda a, b, c: a.flip(0),
]
IN_PLACE = [
    lambda a, b: a.add_(b),
    lambda a, b: a.sub_(b, alpha=2),
    lambda a, b: a.mul_(b).clamp_(-9, 9),
    lambda a, b: a.copy_(b),
    lambda a, b: a.masked_fill_(b > 0, -1),
    lambda a, b: a.ge_(b),
    lambda a, b: a.neg_(),
    lambda a, b: a.relu_(),
    lambda a, b: a.fill_(1),
    lambda a, b: torch.minimum(a, b, out=a),
]


class Program:
    """Makes torch calls that depend only on the seed and the shapes."""

    def __init__(self, seed, shape, given):
        self.rng, self.shape = random.Random(seed), tuple(shape)
        self.values, self.first_own = list(given), len(given)
        self.plain = self.rng.choice([0.3, 0.7, 0.95])  # how often an operand is taken as it is
        steps = [self.compute] * 5 + [self.update] * 3 + [self.swap, self.halves, self.sum, self.cat, self.pad]
        self.compute()
        for step in self.rng.choices(steps + [self.product] * (len(shape) == 2), k=self.rng.randint(3, 20)):
            step()

    def pick(self, first=0):
        return self.rng.choice(self.values[first:][-self.rng.choice([2, 5, 100]) :])

    def some_shape(self):
        if self.rng.random() < self.plain:
            return self.shape
        return self.rng.choice([self.shape[::-1], tuple(max(1, size - 1) for size in self.shape)])

    def part(self, value, shape):
        """A view of at most that shape: transposed, shifted or with gaps."""
        if self.rng.random() > self.plain:
            value = value.permute(self.rng.sample(range(len(shape)), len(shape)))
        slices = []
        for have, want in zip(value.shape, shape, strict=True):
            step = self.rng.choice([1, 2]) if have >= 2 * want else 1
            start = self.rng.randint(0, max(0, have - want * step))
            slices.append(slice(start, start + want * step, step))
        return value[tuple(slices)]

    def operand(self, shape, value=None):
        """A view that broadcasts to the shape."""
        value = self.part(self.pick() if value is None else value, shape)
        for axis, size in enumerate(shape):
            if value.shape[axis] != size or self.rng.random() > 0.7 + 0.3 * self.plain:
                value = value.narrow(axis, self.rng.randrange(value.shape[axis]), 1)
        return value.squeeze(0) if self.rng.random() < 0.5 else value

    def full(self, shape):
        return self.operand(shape).expand(shape)

    def compute(self):
        shape = self.some_shape()
        self.values.append(self.rng.choice(NEW)(self.full(shape), self.operand(shape), self.operand(shape)))

    def update(self):
        owner, source = self.pick(self.first_own), self.pick()
        target = self.part(owner, self.some_shape())
        other = self.operand(target.shape, source)
        if source is owner:  # torch leaves the result of a partial overlap undefined
            other = self.rng.choice([target, other.clone()])
        self.rng.choice(IN_PLACE)(target, other)

    def swap(self):
        one = self.part(self.pick(self.first_own), self.shape)
        two = self.part(self.pick(self.first_own), one.shape)
        if one.shape == two.shape:
            old_one, old_two = one.clone(), two + 1
            one.copy_(old_two)
            two.copy_(old_one)

    def halves(self):
        value = self.pick(self.first_own).movedim(self.rng.randrange(len(self.shape)), 0)
        if half := len(value) // 2:
            parts = self.rng.choice([(value[:half], value[-half:]), (value[: 2 * half : 2], value[1::2])])
            for _ in range(2):
                self.rng.choice(IN_PLACE)(*self.rng.sample(parts, 2))

    def sum(self):
        axes = list(range(len(self.shape)))
        axes.remove(self.rng.choice([axes[-1], *axes]))
        self.values.append(self.full(self.some_shape()).sum(axes, keepdim=True))
        if self.rng.random() < 0.5 or min(self.shape) > 4:
            self.values[-1].clamp_(-50, 50)

    def cat(self):
        shape = self.some_shape()
        parts = [self.full(shape) for _ in range(self.rng.randint(1, 3))]
        self.values.append(torch.cat(parts, self.rng.randrange(-1, len(shape))))
        if self.rng.random() < 0.5:
            self.values.append(self.rng.choice(NEW)(*self.rng.choices(parts, k=3)))

    def pad(self):
        amounts = self.rng.choices([0, 1, 2], k=2 * self.rng.randint(1, len(self.shape)))
        self.values.append(F.pad(self.full(self.some_shape()), amounts, value=self.rng.choice([0, 2])))

    def product(self):
        rows, columns = self.shape
        left, right = self.full(self.shape).clamp(-3, 3), self.full((columns, columns))
        self.values.append(torch.addmm(self.operand((rows, columns)), left, right).clamp_(-9, 9))

    def result(self):
        """A state: a fused result, one that a call allocates, or any view, such as of a bottom or a cat."""
        value = self.full(self.shape)
        return self.rng.choice([value.clamp(-9, 9), value.remainder(7), value, value])


class Scramble(td.Layer):
    """Its backward is another random program, which reads some of what forward made."""

    seed: int
    bottom_count = top_count = (2, 2)
    replayable = True

    def params(self, bottoms):
        return [Param(bottoms[0])]

    def forward(self, ctx, x, h):
        program = Program(self.seed, x.shape, [ctx.params[0], h, x])
        ctx.save(program.pick(), program.pick())
        return program.full(x.shape), program.result()

    def backward(self, ctx, y_diff, h_diff):
        program = Program(-self.seed - 1, y_diff.shape, [ctx.params[0], *ctx.saved, h_diff, y_diff])
        ctx.param_diffs[0].add_(program.operand(y_diff.shape))
        return program.full(y_diff.shape), program.result()


def eagerly(layer, weight, x, h, y_diff, order):
    weight_diff, y, x_diff, contexts = torch.zeros_like(weight), torch.empty_like(x), torch.empty_like(x), {}
    for frame in order:
        ctx = contexts[frame] = SimpleNamespace(params=[weight], param_diffs=[weight_diff])
        ctx.save = lambda *saved, ctx=ctx: setattr(ctx, "saved", saved)
        y[frame], h = layer.forward(ctx, x[frame], h)
    h_diff = torch.zeros_like(h)
    for frame in reversed(order):
        x_diff[frame], h_diff = layer.backward(contexts[frame], y_diff[frame], h_diff)
    return y, h, x_diff, h_diff, weight_diff


def check_program(seed, device, unrolled):
    rng, generator = random.Random(f"options {seed}"), torch.Generator().manual_seed(seed)
    shape, dtype = rng.choice(SHAPES), rng.choice([torch.float32, torch.float32, torch.float64])
    frames, reverse = (rng.choice([1, 2, 3, 8]), rng.random() < 0.3) if unrolled else (1, False)
    options = rng.choice([{}, {}, {"executor": "dag"}, {"disable": rng.sample(td.Net.OPTIMIZATIONS, 2)}])
    weight, h, x, y_diff = (
        torch.randint(-4, 5, (*lead, *shape), generator=generator).to(device, dtype)
        for lead in ((), (), (frames,), (frames,))
    )
    layer, b = Scramble(seed=seed), td.Builder()
    b.add(layer, b.input("x", shape), b.input("h_prev", shape), name="scramble", tops=["y", "h"])
    y, last, x_diff, h_diff, weight_diff = eagerly(layer, weight, x, h, y_diff, range(frames)[:: -1 if reverse else 1])
    if unrolled:
        net = td.unroll(b.build(), {"h_prev": "h"}, ["y"], reverse=reverse, recompute=rng.random() < 0.2)
        net, tops = net.with_state(**options), {"y": y, "h_final": last}
    else:
        net, tops, x, y_diff, x_diff = b.build(**options), {"y": y[0], "h": last}, x[0], y_diff[0], x_diff[0]

    net.init(scope := td.Scope(device=device, dtype=dtype))
    (blob,) = net.params(scope)["scramble"]
    blob.data.copy_(weight)
    feeds = {"x": x, "h_prev": h}
    assert_close(net.predict(scope, feeds, list(tops)), tops, rtol=0, atol=0)
    assert_close(net.forward(scope, feeds, list(tops)), tops, rtol=0, atol=0)
    assert_close(net.backward(scope, {"y": y_diff}, list(feeds)), {"x": x_diff, "h_prev": h_diff}, rtol=0, atol=0)
    assert_close(blob.diff, weight_diff, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(100))
def test_a_random_program_equals_eager(seed, device):
    check_program(seed, device, unrolled=False)


@pytest.mark.parametrize("seed", range(100, 180))
def test_a_random_program_in_a_loop_equals_eager(seed, device):
    check_program(seed, device, unrolled=True)
