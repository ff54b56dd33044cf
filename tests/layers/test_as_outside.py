"""A user's layer gives what its code gives outside the engine, whether it is replayed or runs in Python."""

import contextlib
import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from nets import new_plans
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Add, Filler, Param

MODES = {"python": {}, "replayed": {"replayable": True}, "dynamic": {"dynamic": True}}
FIRST, SECOND = torch.tensor([[3.0, 2, 1], [3, 2, 1]]), torch.tensor([[1.0, 2, 9], [1, 9, 2]])
SCALE = 2.0


def layer_with(forward, backward=None, **attributes):
    methods = {"forward": lambda self, ctx, x: forward(ctx, x)}
    if backward is not None:
        methods["backward"] = lambda self, ctx, diff: backward(ctx, diff)
    return type("Mine", (td.Layer,), methods | attributes)()


def net_of(layer, **options):
    b = td.Builder()
    b.add(layer, b.input("x", (2, 3)), name="y")
    net, scope = b.build(**options), td.Scope()
    net.init(scope)
    return net, scope


def replayed(function):
    """The function as a replayable layer in a net."""
    net, scope = net_of(layer_with(lambda ctx, x: function(x), replayable=True))
    return lambda x: net.predict(scope, {"x": x})["y"]


def in_python(words=""):
    return pytest.warns(UserWarning, match=f'"y".* cannot be replayed, so it runs in Python.*{words}')


@contextlib.contextmanager
def either_way():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cannot be replayed")
        yield


def by_autograd(x, diff):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        x.sin().backward(diff)
    return x.grad


def through_a_view(x, diff):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        y = x.clone()
        y.view(-1).sin_()
        return torch.autograd.grad(y, x, diff)[0]


def by_forward_mode(x, diff):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(torch.autograd.forward_ad.make_dual(x, diff).sin()).tangent


GRADIENTS_OF_SIN = {
    "backward": by_autograd,
    "view": through_a_view,
    "functional": lambda x, diff: torch.autograd.functional.vjp(torch.sin, x, diff)[1],
    "vjp": lambda x, diff: torch.func.vjp(torch.sin, x)[1](diff)[0],
    "vmap": lambda x, diff: torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x) * diff,
    "forward mode": by_forward_mode,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("how", GRADIENTS_OF_SIN)
def test_a_layer_may_use_autograd(how, mode):
    def backward(ctx, diff):
        return GRADIENTS_OF_SIN[how](ctx.saved[0], diff)

    layer = layer_with(lambda ctx, x: ctx.save(x) or x.sin(), backward, **MODES[mode])
    with either_way():
        td.check_gradients(layer, (2, 3))
        for options in {"executor": "dag"}, {"disable": td.Net.OPTIMIZATIONS}:
            net, scope = net_of(layer, **options)
            for x, around in (FIRST, torch.inference_mode()), (SECOND, torch.autocast("cpu")):
                with around:
                    net.forward(scope, {"x": x})
                    assert_close(net.backward(scope, {"y": x}, ["x"])["x"], x * x.cos())


@pytest.mark.parametrize("mode", MODES)
def test_forward_may_save_a_graph_of_autograd(mode):
    def forward(ctx, x):
        with torch.enable_grad():
            x, weight = x.detach().requires_grad_(), ctx.params[0].detach().requires_grad_()
            ctx.save(y := (x * weight).tanh(), x, weight)
        return y

    def backward(ctx, diff):
        x_diff, weight_diff = torch.autograd.grad(ctx.saved[0], ctx.saved[1:], diff, retain_graph=True)
        ctx.param_diffs[0] = ctx.param_diffs[0] + weight_diff
        return x_diff

    with either_way():
        td.check_gradients(layer_with(forward, backward, params=lambda *_: [Param((3,))], **MODES[mode]), (2, 3))


@pytest.mark.parametrize("mode", MODES)
def test_a_layer_may_turn_autocast_on(mode):
    def product(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ torch.full((3, 3), 1.001)

    net, scope = net_of(layer_with(lambda ctx, x: product(x), **MODES[mode]))
    assert torch.equal(net.predict(scope, {"x": FIRST})["y"], product(FIRST).float())


def test_a_programs_op_may_use_autograd():
    net, scope = net_of(td.layers.TanH())
    program, seen = td.Program(net), []
    program.add(lambda y: seen.append(GRADIENTS_OF_SIN["vjp"](y, y)), reads=["y"])
    program.run(scope, {"x": FIRST})
    assert_close(seen, [FIRST.tanh() * FIRST.tanh().cos()])


OUTSIDE = torch.ones(3)
READS = {
    "item": lambda x: x * x.sum().item(),
    "if": lambda x: x if x[0, 0] > 2 else -x,
    "tolist": lambda x: x * x.tolist()[0][0],
    "numpy": lambda x: torch.from_numpy(x.numpy() * 2),
    "mask": lambda x: x * x[x > 2].sum(),
    "nonzero": lambda x: x * (x > 2).nonzero().sum(),
    "list of indices": lambda x: x * x[range(2), list(x.argmax(1))][:, None],
    "list in a slice": lambda x: x * x[:, [x[0].argmax(), x[1].argmax()]].sum(),
    "end of a slice": lambda x: x * x[:, : x[0].argmax()].sum(),
    "tensor": lambda x: x / torch.tensor(data=[x.max()]),
    "Tensor": lambda x: x / torch.Tensor([x.max()]),
    "LongTensor": lambda x: x * torch.LongTensor([x.argmax()]),
    "new": lambda x: x / x.new([x.max()]),
    "tensor_split": lambda x: x * torch.tensor_split(x, x[0].argmax()[None], 1)[1].sum(),
    "array": lambda x: x * float(np.array([x.max()])[0]),
    "text": lambda x: x * float(f"{x.max():.1f}"),
    "apply_": lambda x: x.clone().apply_(abs),
    "resized out": lambda x: torch.add(x, 1, out=torch.empty(0)) * (x * 2).sin(),
    "resized product": lambda x: torch.mm(x, x.T @ x, out=torch.empty(0)) + x.sin(),
    "resize_": lambda x: (x * 2).resize_(3, 2).resize_(2, 3),
    "conjugate": lambda x: torch.fft.fft(x).conj().imag,
    "bottom in place": lambda x: x.mul_(2),
    "outside item": lambda x: x * OUTSIDE.sum().item(),
    "outside in a list": lambda x: x * torch.Tensor([OUTSIDE[0]]),
}


@pytest.mark.parametrize("name", READS)
def test_a_replayable_layer_that_needs_values_runs_in_python(name):
    run = replayed(READS[name])
    for x in FIRST, SECOND:
        OUTSIDE.copy_(x[0])
        with in_python():
            assert_close(run(x), READS[name](x.clone()))


@pytest.mark.parametrize("executor", ["simple", "dag"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("which", ["forward", "backward"])
def test_a_loop_runs_such_a_layer_in_python_too(which, recompute, executor):
    def sine(x, method):
        return torch.sin(x, out=torch.empty(0)) if method == which else x.sin()

    layer = layer_with(
        lambda ctx, x: ctx.save(x, None) or sine(x, "forward"),
        lambda ctx, diff: diff * sine(ctx.saved[0] + torch.pi / 2, "backward"),
        replayable=True,
    )
    b, xs = td.Builder(), torch.randn(5, 2, 3, requires_grad=True)
    b.add(layer, b.add(Add(), b.input("x", (2, 3)), b.input("h", (2, 3))), name="y")
    net, scope = td.unroll(b.build(), {"h": "y"}, ["y"], recompute=recompute).with_state(executor=executor), td.Scope()
    ys = torch.stack([*itertools.accumulate(xs, lambda h, x: (x + h).sin(), initial=0)][1:])
    with in_python("out="):
        assert_close(net.forward(scope, {"x": xs})["y"], ys)
        assert_close(net.backward(scope, {"y": xs}, ["x"])["x"], torch.autograd.grad(ys, xs, xs)[0])


class Settings:
    shared = 2.0

    @property
    def doubled(self):
        return 2 * self.shared


def test_changed_python_values_take_effect(monkeypatch):
    options, items, array, module = types.SimpleNamespace(power=1), [{"shift": 0}], np.ones(3), nn.LeakyReLU(0.5)
    settings, table, slope = Settings(), torch.zeros(3), 1.0

    def function(x):
        x = module(-x * SCALE * slope) ** options.power + items[0]["shift"] + settings.doubled
        return x * torch.tensor(array).float() + table

    def set_slope():
        nonlocal slope
        slope = 3.0

    run = replayed(function)
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SCALE", 5.0),
        set_slope,
        lambda: setattr(options, "power", 2),
        lambda: items[0].update(shift=7),
        lambda: array.fill(2),
        lambda: setattr(module, "negative_slope", 0.25),
        lambda: monkeypatch.setattr(Settings, "shared", 4.0),
        lambda: setattr(settings, "shared", 9.0),
        lambda: setattr(table, "data", torch.ones(3)),
        lambda: table.add_(100),
    ):
        change()
        assert_close(run(FIRST), function(FIRST))


def test_a_layer_that_counts_and_logs_its_calls_is_still_replayed():
    state, log = {"calls": 0, "scale": 2}, []

    def function(x):
        state["calls"] += 1
        log.append("forward")
        return x * state["scale"]

    run = replayed(function)
    for x in FIRST, SECOND, torch.ones(1, 3), FIRST:
        assert_close(run(x), x * 2)
    assert state["calls"] == len(log) == 2  # a batch of 1 has a plan of its own
    state["scale"] = 3
    assert_close(run(FIRST), FIRST * 3)


def warming_up():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * (calls > 8)

    return function


def with_a_history():
    seen = []
    return lambda x: seen.append(None) or x * (len(seen) > 8)


def with_the_last_bottom():
    last = [torch.zeros(2, 3)]

    def function(x):
        change, last[0] = x - last[0], x
        return change

    return function


def with_a_generator():
    generator = np.random.default_rng(0)
    return lambda x: x + torch.from_numpy(generator.random(3, np.float32))


def with_global_draws(seed, draw):
    seed(0)
    return lambda x: x if draw() < 0.7 else -x


@pytest.mark.parametrize(
    "make",
    [
        warming_up,
        with_a_history,
        with_the_last_bottom,
        with_a_generator,
        lambda: with_global_draws(random.seed, lambda: random.uniform(0, 1)),
        lambda: with_global_draws(np.random.seed, np.random.rand),
        lambda: with_global_draws(torch.manual_seed, lambda: torch.rand(())),
    ],
)
def test_a_replayable_layer_with_a_state_runs_in_python(make):
    xs = torch.randn(12, 2, 3)
    wanted = [*map(make(), xs)]
    with in_python():
        assert_close([*map(replayed(make()), xs)], wanted)


def test_a_state_that_cannot_be_put_back_is_refused():
    numbers = itertools.count()
    with pytest.raises(td.Error, match='"y".*other calls each time.*replayable = False'):
        replayed(lambda x: x * next(numbers))(FIRST)


def test_a_large_array_is_either_shared_or_read_in_python():
    table = np.zeros((100_000, 3), np.float32)
    shared, copied = replayed(lambda x: x + torch.from_numpy(table)[:2]), replayed(lambda x: x + float(table[5, 0]))
    for value in 1, 2:
        table[:] = value
        assert_close(shared(FIRST), FIRST + value)
        with in_python("too large"):
            assert_close(copied(FIRST), FIRST + value)


def test_the_type_of_a_size_is_int():
    run = replayed(lambda x: x * x.shape[0] if type(x.shape[0]) is int else x)
    for rows in 2, 5:
        assert_close(run(torch.ones(rows, 3)), torch.full((rows, 3), float(rows)))


def test_backward_may_read_a_size_that_forward_has_left_in_a_variable():
    last = {}
    layer = layer_with(
        lambda ctx, x: last.update(rows=x.shape[0]) or x / x.shape[0],
        lambda ctx, diff: diff / last["rows"],
        replayable=True,
    )
    net, scope = net_of(layer)
    for rows in 2, 5, 2:
        net.forward(scope, {"x": (ones := torch.ones(rows, 3))})
        assert_close(net.backward(scope, {"y": ones}, ["x"])["x"], ones / rows)


def assign_item(items, value):
    items[0] = value


def assign_data(items, value):
    items[0].data = value


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("assign", [assign_item, assign_data])
def test_assignments_to_diffs_and_statistics_count(assign, mode):
    def gain(keeps_old):
        def backward(ctx, diff):
            assign(ctx.param_diffs, ctx.param_diffs[0] * keeps_old + (diff * ctx.saved[0]).sum(0))
            return diff * ctx.params[0]

        options = {"params": lambda *_: [Param((3,))], **MODES[mode]}
        return layer_with(lambda ctx, x: ctx.save(x) or x * ctx.params[0], backward, **options)

    td.check_gradients(gain(keeps_old=True), (2, 3))
    with pytest.raises(td.Error, match="rather than overwrite"):
        td.check_gradients(gain(keeps_old=False), (2, 3))

    options = {"params": lambda *_: [Param((3,), Filler(value=0), learned=False)], **MODES[mode]}
    net, scope = net_of(layer_with(lambda ctx, x: assign(ctx.params, ctx.params[0] + x.sum(0)) or x, **options))
    for x in FIRST, SECOND:
        net.forward(scope, {"x": x})
    assert_close(net.params(scope)["y"][0].data, (FIRST + SECOND).sum(0))


def test_attention_is_random_only_with_dropout():
    def attend(x, dropout=0.0):
        heads = x[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout)[0, 0]

    module = nn.MultiheadAttention(3, 1, dropout=0.5).eval()
    for function in attend, lambda x: module(x, x, x, need_weights=False)[0], lambda x: F.rrelu(-x):
        run = replayed(function)
        with new_plans() as plans, torch.no_grad():
            for x in FIRST, SECOND:
                assert_close(run(x), function(x))
        assert len(plans) == 1
    run = replayed(lambda x: attend(x, 0.5))
    with in_python("draws"):
        assert len({run(FIRST / 9).sum().item() for _ in range(20)}) > 1
