"""AdamW, the schedules and the gradient norm, against torch's own."""

import math

import pytest
import torch
from torch.nn import functional
from torch.optim import lr_scheduler

import torchdag as td
from torchdag.layers import Add, EuclideanLoss, InnerProduct, TanH
from torchdag.solvers.schedules import Cosine, Step, Warmup

SETTINGS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-4, "weight_decay": 0.1}


def two_layers(**options):
    """No loss depends on the layer "unused"."""
    b = td.Builder()
    spec = td.ParamSpec(lr_mult=2, decay_mult=0.5)
    hidden = b.add(TanH(), b.add(InnerProduct(num_output=5), b.input("x", (6, 4)), name="a", params=spec), name="h")
    b.add(InnerProduct(num_output=3), hidden, name="unused")
    b.add(EuclideanLoss(), b.add(InnerProduct(num_output=2), hidden, name="b"), b.input("y", (6, 2)), name="loss")
    net, scope = b.build(**options), td.Scope(dtype=torch.float64)
    net.init(scope)
    return net, scope


def batch():
    return {"x": torch.randn(6, 4, dtype=torch.float64), "y": torch.randn(6, 2, dtype=torch.float64)}


class Twin:
    def __init__(self, net, scope):
        self.weights = {key: value.requires_grad_() for key, value in net.state_dict(scope).items()}
        rest = [value for key, value in self.weights.items() if key != "a.weight"]
        groups = [{"params": rest}, {"params": [self.weights["a.weight"]], "lr": 0.02, "weight_decay": 0.05}]
        self.optimizer = torch.optim.AdamW(groups, **SETTINGS)

    def step(self, *batches, clip=math.inf):
        weights = self.weights
        self.optimizer.zero_grad()
        for feeds in batches:
            hidden = feeds.get("h")
            if hidden is None:
                hidden = functional.linear(feeds["x"], weights["a.weight"], weights["a.bias"]).tanh()
            (
                (functional.linear(hidden, weights["b.weight"], weights["b.bias"]) - feeds["y"]).square().sum() / 12
            ).backward()
        gradients = [value.grad for value in weights.values() if value.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        for gradient in gradients:
            gradient *= min(1, clip / norm) / len(batches)
        self.optimizer.step()
        return norm

    def check(self, net, scope):
        torch.testing.assert_close(net.state_dict(scope), self.weights, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("executor", ["simple", "dag"])
@pytest.mark.parametrize("iter_size, clip", [(1, None), (1, 0.5), (3, None), (3, 2.0), (1, math.inf)])
def test_it_takes_torchs_steps(iter_size, clip, executor):
    net, scope = two_layers(executor=executor)
    twin, solver = (
        Twin(net, scope),
        td.Solver(net, scope, td.AdamW(**SETTINGS), iter_size=iter_size, clip_gradients=clip),
    )
    norms, wanted = [], []
    for _ in range(20):
        batches = [batch() for _ in range(iter_size)]
        solver.step(*batches)
        norms.append(solver.gradient_norm)
        wanted.append(twin.step(*batches, clip=clip or math.inf))
    twin.check(net, scope)
    torch.testing.assert_close(norms, wanted if clip else [None] * 20)


def test_a_program_takes_them_too():
    net, scope = two_layers()
    twin, program = Twin(net, scope), td.Program(net, td.AdamW(**SETTINGS))
    for iteration in range(6):
        (scope.freeze if iteration < 3 else scope.unfreeze)("b", 1)
        twin.weights["b.bias"].requires_grad_(iteration >= 3)
        program.run(scope, feeds := batch())
        twin.step(feeds)
    twin.check(net, scope)


@pytest.mark.parametrize("format", ["BINARYPROTO", "HDF5"])
def test_a_parameter_that_starts_late_has_its_own_corrections_after_a_resume(tmp_path, format):
    net, scope = two_layers()
    twin, solver = Twin(net, scope), td.Solver(net, scope, td.AdamW(**SETTINGS))
    for iteration in range(12):
        if iteration == 7:
            path, scope = solver.snapshot(tmp_path / "run", format), td.Scope(dtype=torch.float64)
            solver = td.Solver(net, scope, td.AdamW(**SETTINGS))
            solver.restore(path)
        (scope.freeze if iteration < 5 else scope.unfreeze)("b", 0)
        twin.weights["b.weight"].requires_grad_(iteration >= 5)
        solver.step(feeds := batch())
        twin.step(feeds)
    twin.check(net, scope)


def test_layers_that_a_feed_cuts_off_do_not_decay():
    net, scope = two_layers()
    twin, solver = Twin(net, scope), td.Solver(net, scope, td.AdamW(**SETTINGS))
    for iteration in range(6):
        feeds = batch() if iteration % 2 else {"h": torch.randn(6, 5, dtype=torch.float64), "y": batch()["y"]}
        solver.step(feeds)
        twin.step(feeds)
    twin.check(net, scope)


def test_a_loop_skips_only_what_no_loss_depends_on():
    b = td.Builder()
    x, h = b.input("x", (2, 3)), b.input("h0", (2, 3))
    b.add(Add(), b.add(InnerProduct(num_output=3), x, name="through_state"), h, name="h")
    b.add(InnerProduct(num_output=3), h, name="read")
    b.add(InnerProduct(num_output=3), h, name="unused")
    loop, b = td.unroll(b.build(), {"h0": "h"}, ["read", "unused"]), td.Builder()
    b.add(EuclideanLoss(), b.embed(loop, {"x": b.input("x", (4, 2, 3))})["read"], b.input("y", (4, 2, 3)))
    solver = td.Solver(net := b.build(), scope := td.Scope(), td.AdamW(lr=0.1))
    before = net.state_dict(scope)
    solver.step(tuple(torch.randn(2, 4, 2, 3)))
    same = {key for key, value in net.state_dict(scope).items() if torch.equal(value, before[key])}
    assert same == {"unused.weight", "unused.bias"}


@pytest.mark.parametrize("betas", [0.9, (0.9,), (0.9, 1), (-0.1, 0.9), ("a", "b")])
def test_bad_betas(betas):
    with pytest.raises(td.Error, match="betas must be two numbers"):
        td.AdamW(betas=betas)


@pytest.mark.parametrize("then", [None, Cosine(20, end_factor=0.1), Step(0.5, 4)], ids=repr)
def test_the_schedules_are_torchs(then):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler = lr_scheduler.LinearLR(optimizer, start_factor=0.2, total_iters=5)
    if then:
        is_cosine = isinstance(then, Cosine)
        after = (
            lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.03) if is_cosine else lr_scheduler.StepLR(optimizer, 4, 0.5)
        )
        scheduler = lr_scheduler.SequentialLR(optimizer, [scheduler, after], [5])
    solver = td.Solver(*two_layers(), td.AdamW(lr=0.3, schedule=Warmup(5, then, start_factor=0.2)))
    for solver.iteration in range(26):
        assert solver.rate == pytest.approx(scheduler.get_last_lr()[0], rel=1e-12)
        optimizer.step()
        scheduler.step()
    assert Cosine(20, 0.1)(1000) == 0.1


@pytest.mark.parametrize(
    "make", [lambda: Warmup(0), lambda: Warmup(5, 0.1), lambda: Cosine(5, -1), lambda: Cosine(0.5)]
)
def test_bad_schedules(make):
    with pytest.raises(td.Error, match="must be"):
        make()


def test_in_a_solver_file(solver_file):
    base = 'net: "net.prototxt" type: "AdamW" base_lr: 0.01 '
    assert td.Solver.load(solver_file('lr_policy: "fixed"', base)).optimizer == td.AdamW(lr=0.01)
    rest = 'momentum: 0.8 momentum2: 0.95 delta: 1e-4 weight_decay: 0.1 lr_policy: "cosine" end_factor: 0.1 '
    solver = td.Solver.load(solver_file(rest + "warmup_iter: 10 start_factor: 0.5 max_iter: 100", base))
    assert solver.optimizer == td.AdamW(**SETTINGS, schedule=Warmup(10, Cosine(90, 0.1), 0.5))
    with pytest.raises(td.Error, match="max_iter, 10, must be above its warmup_iter"):
        td.Solver.load(solver_file(rest + "warmup_iter: 10 max_iter: 10", base))
