"""Random ops in traced code: their distributions, when they draw anew, and what repeats them."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchdag as td

COUNT = 20_000
WEIGHTS = torch.tensor([1.0, 0.0, 3.0, 4.0])

# Each gets a vector of ones, and should give what it gives in torch.
DRAWS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand_like": torch.rand_like,
    "uniform_": lambda x: x.clone().uniform_(-2, 3),
    "randn": lambda x: torch.randn(x.shape),
    "randn_like": torch.randn_like,
    "normal_": lambda x: x.clone().normal_(2, 3),
    "normal": lambda x: torch.normal(x, 2 * x),
    "normal of a shape": lambda x: torch.normal(1.0, 0.5, x.shape),
    "exponential_": lambda x: x.clone().exponential_(2),
    "randint": lambda x: torch.randint(-2, 5, x.shape),
    "randint_like": lambda x: torch.randint_like(x, 3),
    "bernoulli": lambda x: torch.bernoulli(0.3 * x),
    "bernoulli_": lambda x: x.clone().bernoulli_(0.8),
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in place": lambda x: F.dropout(x.clone(), 0.3, inplace=True),
    "dropout of channels": lambda x: F.dropout2d(x.view(4, -1, 1, 1), 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True).round(decimals=3),
    "multinomial": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 1),
    "multinomial with replacement": lambda x: torch.multinomial(WEIGHTS, x.shape[0], replacement=True),
    "multinomial without replacement": lambda x: torch.multinomial(x[:, None] * WEIGHTS, 2)[:, 1],
    "gumbel_softmax": lambda x: F.gumbel_softmax(x[:, None] * WEIGHTS)[:, 2],
    "Normal": lambda x: torch.distributions.Normal(x, 2 * x).rsample(),
    "Categorical": lambda x: torch.distributions.Categorical(logits=x[:, None] * WEIGHTS).sample(),
}


def run(net, scope, x):
    return net.forward(scope, {net.inputs[0]: x})["output"]


def distance(first, second):
    """Kolmogorov and Smirnov's: the largest gap between two samples' distribution functions."""
    first, second = (sample.flatten().double().sort().values for sample in (first, second))
    points = torch.cat([first, second]) + 1e-5  # past equal values that were rounded differently
    return (torch.searchsorted(first, points) - torch.searchsorted(second, points)).abs().max() / len(first)


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_torchs_distribution_and_repeat_only_by_the_seed(name):
    torch.manual_seed(0)
    ones = torch.ones(COUNT)
    net, scope = td.from_torch(lambda x: DRAWS[name](x), ones)
    scope.seed(1)
    first, second = run(net, scope, ones), run(net, scope, ones)
    assert distance(first, DRAWS[name](ones)) < 3 / math.sqrt(COUNT)
    assert not torch.equal(first, second)
    scope.seed(1)
    assert torch.equal(run(net, scope, ones), first)
    scope.seed(2)
    assert not torch.equal(run(net, scope, ones), first)


def test_two_draws_in_one_call_are_independent():
    ones = torch.ones(COUNT)
    net, scope = td.from_torch(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]), ones)
    scope.seed(0)
    assert run(net, scope, ones).corrcoef()[0, 1].abs() < 4 / math.sqrt(COUNT)


def test_a_net_leaves_torchs_generator_alone():
    net, scope = td.from_torch(nn.Dropout(), torch.ones(50))
    before = torch.get_rng_state()
    run(net, scope, torch.ones(50))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("training", [True, False])
def test_dropout_follows_the_phase(training):
    ones = torch.ones(200)
    net, scope = td.from_torch(nn.Dropout().train(training), ones)
    assert torch.equal(run(net, scope, ones), ones) != training
    assert torch.equal(run(net.with_state(phase="test"), scope, ones), ones)
    assert run(net.with_state(phase="train"), scope, ones).unique().tolist() == [0, 2]


@pytest.mark.parametrize("noisy", [lambda x: F.dropout(x, 0.4), lambda x: x * torch.randn_like(x)])
def test_the_backward_has_the_forwards_draws(noisy):
    net, scope = td.from_torch(noisy, torch.ones(100))
    for size in (100, 100, 70):
        ones = torch.ones(size)
        factors = run(net, scope, ones)
        torch.testing.assert_close(net.backward(scope, {"output": ones}, wrt=["x"])["x"], factors)


def test_a_generator_is_refused():
    with pytest.raises(td.Error, match="cannot use a generator"):
        td.from_torch(lambda x: x + torch.rand(3, generator=torch.Generator()), torch.ones(3))


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout()

    def forward(self, x, total):
        kept = self.dropout(x)
        return kept, total + kept


def scanned(xs, cell=None):
    return td.scan(cell or Dropping(), xs, torch.zeros_like(xs[0]))[0]


def all_frames_differ(*runs):
    frames = torch.cat(runs).flatten(1)
    return len(frames.unique(dim=0)) == len(frames)


def test_a_scan_draws_anew_in_each_frame_and_call():
    ones = torch.ones(6, 2, 50)
    assert all_frames_differ(scanned(ones), scanned(ones))


def test_a_scan_in_a_net_draws_anew_and_goes_back_with_the_same_draws():
    ones, cell = torch.ones(6, 2, 50), lambda x, total: (F.dropout(x), total + x)
    net, scope = td.from_torch(lambda xs: scanned(xs, cell), ones)
    first, second = run(net, scope, ones), run(net, scope, ones)
    assert all_frames_differ(first, second)
    assert torch.equal(net.backward(scope, {"output": ones}, wrt=["xs"])["xs"], second)


def test_a_scan_repeats_by_torchs_seed():
    def draws(seed):
        torch.manual_seed(seed)
        return scanned(torch.ones(6, 2, 50))

    assert torch.equal(draws(1), draws(1))
    assert not torch.equal(draws(1), draws(2))


def test_each_scan_goes_back_with_its_own_draws():
    inputs = [torch.ones(6, 2, 50, requires_grad=True) for _ in range(2)]
    results = [scanned(xs) for xs in inputs]
    sum(results).sum().backward()
    for xs, ys in zip(inputs, results, strict=True):
        assert torch.equal(xs.grad, ys)


def test_a_scan_follows_the_cells_mode():
    ones, cell = torch.ones(6, 2, 50), Dropping()
    for training in (True, False, True):
        assert torch.equal(scanned(ones, cell.train(training)), ones) != training
