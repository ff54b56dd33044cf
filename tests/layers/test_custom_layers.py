"""Users' own layers, and the gradient checker that tests them."""

import threading

import numpy as np
import pytest
import torch
from nets import ready
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Filler, InnerProduct, Param, ReLU


@td.register_layer
class Gain(td.Layer):
    """gain * x ** power, computed in numpy."""

    power: int = 2

    def params(self, bottoms):
        return [Param(bottoms[0][1:], Filler(value=0.5))]

    def forward(self, ctx, bottom):
        ctx.save(bottom.cpu().numpy(), "anything")
        return ctx.params[0] * bottom**self.power

    def backward(self, ctx, top_diff):
        bottom = torch.from_numpy(ctx.saved[0]).to(ctx.device)
        if ctx.param_diffs[0] is not None:
            ctx.param_diffs[0].add_((top_diff * bottom**self.power).sum(0))
        return top_diff * ctx.params[0] * self.power * bottom ** (self.power - 1)


class ReplayedGain(Gain):
    replayable = True

    def forward(self, ctx, bottom):
        ctx.save(bottom)
        return ctx.params[0] * bottom**self.power * torch.tensor(1.0)

    def backward(self, ctx, top_diff):
        ctx.param_diffs[0].add_((top_diff * ctx.saved[0] ** self.power).sum(0))
        return top_diff * ctx.params[0] * self.power * ctx.saved[0] ** (self.power - 1)


def chain(*layers, **options):
    b = td.Builder()
    top = b.input("x", (2, 3))
    for index, layer in enumerate(layers):
        top = b.add(layer, top, name="y" if index == len(layers) - 1 else f"layer{index}")
    return b.build(**options)


def layer_with(forward, backward=None, **attributes):
    methods = {"forward": lambda self, ctx, x: forward(ctx, x), "backward": lambda self, ctx, diff: backward(ctx, diff)}
    return type("Mine", (td.Layer,), methods | attributes)()


@pytest.mark.parametrize("layer", [Gain(power=3), ReplayedGain(power=3)])
def test_a_right_backward_passes(layer):
    assert td.check_gradients(layer, (2, 3)) is None


@pytest.mark.parametrize("layer", [Gain(power=3), ReplayedGain(power=3)])
def test_each_scope_keeps_what_its_layers_saved(layer, device):
    net = chain(ReLU(negative_slope=0.5), layer, ReLU(negative_slope=1))
    root = ready(net, device)
    runs = [(root.child(), torch.randn(2, 3, dtype=torch.float64, requires_grad=True)) for _ in range(3)]
    for scope, x in runs:
        net.forward(scope, {"x": x})
    for scope, x in runs:
        (0.5 * torch.nn.functional.leaky_relu(x, 0.5) ** 3).sum().backward()
        assert_close(net.backward(scope, {"y": torch.ones(2, 3)}, wrt=["x"])["x"].cpu(), x.grad)


def test_a_registered_layer_saves_with_its_options():
    net = td.Net.parse(chain(Gain(power=3)).to_prototxt())
    assert net.predict(ready(net), {"x": np.full((2, 3), 2)})["y"].unique().tolist() == [4]


@pytest.mark.parametrize(("replayable", "calls"), [(False, 3), (True, 1)])
def test_python_runs_on_each_call_unless_the_layer_opts_in(replayable, calls):
    seen = []
    net, scope = chain(layer_with(lambda ctx, x: seen.append(1) or x * 2, replayable=replayable)), td.Scope()
    assert [net.predict(scope, {"x": torch.full((2, 3), value)})["y"].max() for value in (1, 2, 3)] == [2, 4, 6]
    assert len(seen) == calls


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda ctx, x: x * x.sum().item(), "reads a tensor's value"),
        (lambda ctx, x: x if x.sum() > 0 else -x, "reads a tensor's value"),
        (lambda ctx, x: x * x.tolist()[0][0], "tolist"),
        (lambda ctx, x: torch.from_numpy(x.numpy()), "numpy"),
        (lambda ctx, x: x * x[x > 0].sum(), "depends on values"),
        (lambda ctx, x: x * x.nonzero().sum(), "depends on values"),
        (lambda ctx, x: x * torch.tensor([x[0, 0]]), "tensor of a list"),
        (lambda ctx, x: (x * 2).resize_(2, 3), "shape or memory in place"),
        (lambda ctx, x: torch.fft.fft(x).conj().imag, "conjugates"),
        (lambda ctx, x: x.mul_(2), "changes a bottom"),
        (lambda ctx, x, total=torch.zeros(2, 3): total.add_(x), "made outside"),  # noqa: B008
        (lambda ctx, x: x * torch.rand_like(x), "ctx.uniform"),
    ],
)
def test_a_warning_says_why_a_layer_cannot_be_replayed(forward, words):
    with pytest.warns(UserWarning, match=f'"y".*{words}'):
        chain(layer_with(forward, replayable=True)).predict(td.Scope(), {"x": torch.ones(2, 3)})


@pytest.mark.parametrize("replayable", [False, True])
@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda ctx, x: x[0], r"shape \(3,\) for top 0"),
        (lambda ctx, x: (x, x), "2 value"),
        (lambda ctx, x: None, "0 value"),
        (lambda ctx, x: 1 / 0, "ZeroDivisionError"),
        (lambda ctx, x: x * ctx.uniform((2, 3)), "random = True"),
    ],
)
def test_a_layers_mistake_names_the_layer(forward, words, replayable):
    with pytest.raises(td.Error, match=f'Forward of "y" \\(Mine\\).*{words}'):
        chain(layer_with(forward, replayable=replayable)).forward(td.Scope(), {"x": torch.ones(2, 3)})


@pytest.mark.parametrize(
    "forward",
    [
        lambda ctx, x: torch.tensor(0.0).add_(x.sum()) * torch.ones_like(x),
        lambda ctx, x: (x * 2).unsqueeze_(0).squeeze_(0),
        lambda ctx, x: (x * 2).t_().reshape(2, 3),
    ],
)
def test_in_place_work_on_a_layers_own_tensors_replays(forward):
    net, scope = chain(layer_with(forward, replayable=True)), td.Scope()
    for x in torch.randn(3, 2, 3):
        assert_close(net.predict(scope, {"x": x})["y"], forward(None, x))


def test_a_replayable_backward_that_changes_its_top_diff_gets_a_copy():
    layer = layer_with(lambda ctx, x: x * 2, lambda ctx, diff: diff.mul_(2), replayable=True)
    with pytest.warns(UserWarning, match="a top diff.*in place"):
        td.check_gradients(layer, (2, 3))


def test_two_calls_at_once_in_one_scope_raise():
    inside, done = threading.Event(), threading.Event()
    net = chain(layer_with(lambda ctx, x: inside.set() or (done.wait(30) and x)))
    scope, feeds = td.Scope(), {"x": torch.ones(2, 3)}
    thread = threading.Thread(target=net.predict, args=(scope, feeds))
    thread.start()
    try:
        assert inside.wait(120)
        with pytest.raises(td.Error, match="scope.child"):
            net.predict(scope, feeds)
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize(
    ("forward", "backward", "words"),
    [
        (lambda ctx, x: 2 * x, lambda ctx, diff: 2.001 * diff, r"bottom 0 at \(0, 0\)"),
        (lambda ctx, x: x.flip(0), lambda ctx, diff: diff, "finite differences give"),
        (lambda ctx, x: 2 * x, lambda ctx, diff: [None], "is 0,"),
        (lambda ctx, x: 2 * x, lambda ctx, diff: None, "returned nothing"),
        (lambda ctx, x: 2 * x, lambda ctx, diff: diff * torch.nan, "is nan"),
        (lambda ctx, x: x * torch.nan, lambda ctx, diff: diff, "give nan"),
        (lambda ctx, x: x * torch.inf, lambda ctx, diff: diff * torch.inf, "give nan"),
    ],
)
def test_the_checker_catches_a_wrong_backward_and_a_nan(forward, backward, words):
    with pytest.raises(td.Error, match=words):
        td.check_gradients(layer_with(forward, backward), (2, 3))


def test_the_checker_catches_a_parameter_diff_that_is_overwritten():
    class Overwriting(InnerProduct):
        def backward(self, ctx, top_diff):
            ctx.param_diffs[0].zero_()
            return super().backward(ctx, top_diff)

    with pytest.raises(td.Error, match="parameter 0.*rather than overwrite"):
        td.check_gradients(Overwriting(num_output=2), (2, 3))
