"""Traced code gives what it gives in torch, or is refused: one trace never stands for calls that would differ."""

import copy
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from agreement import assert_scan_agrees, close
from torch import nn
from torch.nn import functional as F
from torch_cells import loop

import torchdag as td

XS = torch.tensor([[[3.0, 2, 1], [3, 2, 1]], [[1, 2, 9], [1, 9, 2]], [[2, 5, 1], [0, 1, 4]]], dtype=torch.float64)
HERE = r"test_as_in_torch.py, line \d+: .*"


def scanned(function, xs):
    return td.scan(lambda x, _: (function(x), None), xs, None)[0]


def in_a_net(function, xs):
    net, scope = td.from_torch(function, xs[0])
    return torch.stack([net.predict(scope, {"x": x})["output"] for x in xs])


def scanned_in_a_net(function, xs):
    net, scope = td.from_torch(lambda xs: scanned(function, xs), xs)
    return net.predict(scope, {"xs": xs})["output"]


each_way = pytest.mark.parametrize("run", [scanned, in_a_net, scanned_in_a_net])

READS = {
    "nested list": lambda x: x[:, [[x[0].argmax()]]],
    "end of a slice": lambda x: x[:, : x[0].argmax()].sum(),
    "tensor": lambda x: x / torch.tensor(data=[x.max()]),
    "Tensor": lambda x: x / torch.Tensor([x.max()]),
    "LongTensor": lambda x: x * torch.LongTensor([x.argmax()]),
    "new": lambda x: x / x.new([x.max()]),
    "tensor_split": lambda x: torch.tensor_split(x, x[0].argmax()[None], 1)[1].sum(),
    "array": lambda x: x * float(np.array([x.max()])[0]),
    "text": lambda x: x * float(f"{x.max():.1f}"),
    "apply_": lambda x: x.clone().apply_(abs),
}


@each_way
@pytest.mark.parametrize("name", READS)
def test_reading_values_is_refused(name, run):
    for _ in range(2):  # a refusal leaves nothing behind that lets the next call pass
        with pytest.raises(td.Error, match=HERE):
            run(READS[name], XS)


def by_autograd(x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.sin().sum(), x)[0]


def attend(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]


SCALES = torch.tensor([2.0, 3.0], dtype=torch.float64)
ORDINARY = {
    "list of indices": lambda x: x[range(2), list(x.argmax(1))],
    "list in a slice": lambda x: x[:, [x[0].argmax(), -1]],
    "resized out": lambda x: torch.add(x, 1, out=torch.empty(0)) * (x * 2).sin(),
    "resized product": lambda x: torch.mm(x, x.T @ x, out=torch.empty(0)) + x.sin(),
    "outside item": lambda x: x * SCALES[1].item(),
    "outside in a list": lambda x: x * torch.tensor([SCALES[0]]),
    "attention": attend,
    "autograd.grad": by_autograd,
    "vjp": lambda x: torch.autograd.functional.vjp(torch.sin, x, x)[1],
    "jvp": lambda x: torch.autograd.functional.jvp(torch.sin, x, x)[1],
    "jacobian": lambda x: torch.autograd.functional.jacobian(torch.sin, x),
    "vmap": lambda x: torch.vmap(torch.dot)(x, x),
}


@each_way
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_code(name, run):
    close(run(ORDINARY[name], XS), torch.stack([*map(ORDINARY[name], XS)]))


def by_forward_mode(x):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(torch.autograd.forward_ad.make_dual(x, x).sin()).tangent


TRANSFORMS = {
    "grad": lambda x: torch.func.grad(lambda x: x.sin().sum())(x),
    "vjp": lambda x: torch.func.vjp(torch.sin, x)[1](x)[0],
    "jacrev": lambda x: torch.func.jacrev(torch.sin)(x),
    "jvp": lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1],
    "hessian": lambda x: torch.func.hessian(lambda x: x.sin().sum())(x),
    "forward mode": by_forward_mode,
    "grad in vmap": lambda x: torch.vmap(lambda row: torch.autograd.grad(row.sin().sum(), row)[0])(x),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@each_way
@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_that_torch_would_take_are_refused(name, run):
    with pytest.raises(td.Error, match=HERE + "cannot be traced"):
        run(TRANSFORMS[name], XS)


def slope(x):
    leaf = x if x.requires_grad else x.clone().detach().requires_grad_()
    return torch.autograd.grad(leaf.sin().sum(), leaf, create_graph=True)[0]


@pytest.mark.parametrize(
    "function",
    [
        slope,
        lambda x: torch.autograd.functional.jvp(torch.sin, 2 * x, x, create_graph=True)[1],
        lambda x: x * by_autograd(x),  # this one detaches whatever the flag says
    ],
)
def test_code_that_looks_at_an_inputs_flag_keeps_its_gradient(function):
    x = XS[0].clone().requires_grad_()
    wanted = function(x)
    net, scope = td.from_torch(function, XS[0])
    close(net.forward(scope, {"x": x})["output"], wanted)
    close(net.backward(scope, {"output": XS[1]}, ["x"])["x"], torch.autograd.grad(wanted, x, XS[1])[0])


def warming_up():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * (calls > 50)

    return function


def with_a_history():
    seen = []
    return lambda x: seen.append(None) or x * (len(seen) > 50)


def with_the_last_input():
    last = [torch.zeros(2, 3)]

    def function(x):
        change, last[0] = x - last[0], x
        return change

    return function


class Smoothing(nn.Module):
    mean = None

    def forward(self, x):
        self.mean = x if self.mean is None else 0.9 * self.mean + 0.1 * x
        return self.mean


class FirstSeen(nn.Module):
    first = None

    def forward(self, x):
        if self.first is None:
            self.first = x
        return x - self.first


def with_a_generator():
    generator = np.random.default_rng(0)
    return lambda x: x if generator.random() < 0.9999 else -x


def with_an_iterator():
    numbers = itertools.count()
    return lambda x: x * next(numbers)


@each_way
@pytest.mark.parametrize(
    "make",
    [
        warming_up,
        with_a_history,
        with_the_last_input,
        Smoothing,
        FirstSeen,
        with_a_generator,
        with_an_iterator,
        lambda: lambda x: x if random.random() < 0.9999 else -x,
        lambda: lambda x: x if np.random.rand() < 0.9999 else -x,
    ],
)
def test_a_state_in_python_is_refused(make, run):
    with pytest.raises(td.Error, match="state of its own|random numbers|for its next call|counter|no longer computes"):
        run(make(), XS)


def test_a_cell_that_starts_to_draw_is_refused():
    def cell(x, h):
        return x, x if forcing and random.random() < forcing else h + x

    forcing = 0
    close(td.scan(cell, XS, XS[0]), loop(cell, XS, XS[0]))
    forcing = 1e-9  # the same ops, in all likelihood
    with pytest.raises(td.Error, match="random numbers"):
        td.scan(cell, XS, XS[0])


class Logging(nn.Module):
    """It writes to its attributes, but no call reads what another has computed from its inputs."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls, self.log = nn.Linear(3, 3), 0, []

    def forward(self, x):
        self.calls += 1
        self.input, self.last = x, self.linear(x)
        self.log.append(self.last)
        return self.last.tanh()


@each_way
def test_counters_and_logs_are_no_state(run):
    model = Logging()
    wanted = copy.deepcopy(model)(XS)
    for _ in range(2):
        close(run(model, XS), wanted)


def test_what_a_cell_keeps_does_not_pass_for_the_last_frames():
    model = Logging()
    scanned(model, XS)
    for use in lambda: model.last.sum(), lambda: torch.stack(model.log), lambda: model.last.detach().cpu().numpy():
        with pytest.raises(td.Error, match="Return the tensor in y or the state"):
            use()
    close(torch.zeros_like(model.last), torch.zeros(2, 3))
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.double():
        close(twin(XS[0]), model.linear(XS[0]).tanh())


def test_a_penalty_that_a_cell_keeps_never_loses_its_gradient():
    weight, kept = torch.ones(3, requires_grad=True), {}

    def function(x):
        kept["penalty"] = weight.square().sum()
        return x * weight

    ys = scanned(function, XS)
    close(kept["penalty"], torch.tensor(3.0))
    with pytest.raises(td.Error, match="compute it before the scan"):
        (ys.sum() + kept["penalty"]).backward()


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_a_weight_that_a_hook_computes_in_each_call():
    linear = nn.utils.weight_norm(nn.Linear(3, 3))
    for _ in range(2):
        assert_scan_agrees(lambda x, h: (h, linear(x + h).tanh()), XS, XS[0], [*linear.parameters()])


def test_autocast_in_a_cell_shares_no_cast_with_the_code_around_it():
    linear, xs = nn.Linear(3, 3).float(), XS.float()

    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            return linear(x)

    with torch.autocast("cpu", torch.bfloat16):
        got, wanted = scanned(function, xs), linear(xs)
    gradients = [torch.autograd.grad(ys.sum(), linear.weight) for ys in (got, wanted)]
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0)


def test_the_type_of_a_size_is_int():
    def function(x):
        return x * x.shape[0] if type(x.shape[0]) is int else x

    net, scope = td.from_torch(function, XS[0])
    for x in torch.ones(2, 3), torch.ones(5, 3):
        close(net.predict(scope, {"x": x})["output"], function(x))


def test_a_new_plan_never_takes_other_constants_than_the_first():
    table = np.ones(3)
    net, scope = td.from_torch(lambda x: x * torch.tensor(table.tolist()), XS[0])
    close(net.predict(scope, {"x": XS[0]})["output"], XS[0])
    table[0] = 5
    with pytest.raises(td.Error, match="no longer computes"):
        net.predict(scope, {"x": XS[0, :1]})
