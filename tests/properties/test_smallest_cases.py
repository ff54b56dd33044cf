"""The smallest net for each kind of fault that has been found."""

import pytest
import torch
from nets import ready
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Add, BatchNorm, Concat, Convolution, Embed, SoftmaxWithLoss, TanH

from .growing import Recipe
from .trials import latest_first, registered, try_net
from .user_layers import NumpySine


def test_a_blob_that_a_loop_takes_and_ignores_is_readable():
    step = td.Builder()
    step.add(TanH(), step.input("x", (2,)), top="y")
    step.input("ignored", (2,))
    b = td.Builder()
    x = b.input("x", (3, 2))
    b.embed(td.unroll(step.build(), outputs=["y"]), {"x": x, "ignored": b.add(TanH(), x, top="side")})
    net, scope = b.build(), td.Scope()
    net.forward(scope, {"x": torch.ones(3, 2)})
    assert_close(scope["side"].data, torch.ones(3, 2).tanh())


def test_an_empty_part_of_a_diff_waits_for_the_call_that_makes_it():
    b = td.Builder()
    both = b.add(Concat(axis=2), b.input("x", (2, 3, 5, 2)), b.add(TanH(), b.input("z", (2, 3, 5, 2))))
    b.add(Convolution(num_output=4, kernel_size=1), both, name="y")
    with registered():
        net, empty = b.build(executor=latest_first.__name__, disable=td.Net.OPTIMIZATIONS), torch.ones(0, 3, 5, 2)
        y = net.forward(scope := ready(net), {"x": empty, "z": empty})["y"]
        assert net.backward(scope, {"y": y}, wrt=["z"])["z"].shape == empty.shape


def test_a_masked_loop_with_no_frames_is_not_taken_to_mix_its_rows():
    with registered():
        assert "mask" in try_net(Recipe(seed=7767, genes=[22078], ends_in_loop=True), torch.float64, 0)


def test_a_layer_in_python_is_recomputed_inside_another_loop():
    b = td.Builder()
    b.add(NumpySine(), b.input("x", (1,)), name="y")
    net = td.unroll(td.unroll(b.build(), recompute=True))
    scope, x = ready(net), torch.arange(6.0).double().view(2, 3, 1)
    net.params(scope)["y"][0].data = 2
    net.forward(scope, {"x": x})
    assert_close(net.backward(scope, {"y": torch.ones_like(x)}, ["x"])["x"], 2 * x.cos())


def test_backward_in_halves_passes_a_late_input_that_is_rewritten_in_place():
    b = td.Builder()
    first = b.add(TanH(), b.input("x", (2,)), name="first")
    b.add(Add(), b.input("late", (2,)), first, name="second", top="late", loss_weight=1)
    net, scope = b.build(), td.Scope()
    net.forward(scope, {"x": torch.zeros(2), "late": torch.zeros(2)})
    diffs = net.backward(scope, end="late")
    assert_close(net.backward(scope, diffs, ["x"], start="first"), {"x": torch.ones(2)})


@pytest.mark.parametrize("shape", [(400_000, 2), (400_000, 2, 1, 1), (400_000,)])
@pytest.mark.parametrize("disable", [(), td.Net.OPTIMIZATIONS], ids=["optimised", "plain"])
def test_batch_norm_keeps_the_mean_of_a_tall_blob(shape, disable):
    b = td.Builder()
    b.add(BatchNorm(), b.input("x", shape), top="y")
    net = b.build(disable=disable)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) + 1000
    wanted = (x.double() - x.double().mean(0)) / x.double().std(0)
    assert_close(net.predict(ready(net, dtype=torch.float32), {"x": x})["y"], wanted.float(), atol=1e-3, rtol=0)


def fanned_out_step():
    b = td.Builder("step")
    x, h_prev, label = b.input("x", (2, 3)), b.input("h_prev", (2, 3)), b.input("label", (2,))
    b.add(SoftmaxWithLoss(), b.add(Add(), x, h_prev, h_prev, top="h"), label, name="loss")
    b.add(Embed(num_output=1, input_dim=5), label, name="table")
    return b.build()


@pytest.mark.parametrize(
    ("states", "width", "complaint"),
    [
        ({"h_prev": "h_prev_h_prev"}, 3, 'Did you mean "h_prev"'),
        ({"h_prev": "label"}, 3, r'Its bottoms: "x" \(1, 2, 3\), "label"'),
        ({"h_prev": "h"}, 4, r'Its bottoms: "x" \(2, 4\), "h_prev" \(2, 3\), "h_prev"'),
    ],
)
def test_errors_name_blobs_as_the_user_does(states, width, complaint):
    with pytest.raises(td.Error, match=complaint) as caught:
        net = td.unroll(fanned_out_step(), states)
        net.predict(ready(net), {"x": torch.ones(4, 2, width), "label": torch.ones(4, 2)})
    assert "split" not in str(caught.value)


@pytest.mark.parametrize(("label", "output"), [(3, "loss"), (5, "table")])
def test_a_label_out_of_range_names_its_blob(label, output):
    net = td.unroll(fanned_out_step(), {"h_prev": "h"}, mask="valid")
    feeds = {"x": torch.ones(4, 2, 3), "label": torch.full((4, 2), label), "valid": torch.ones(4, 2)}
    if output == "table":
        del feeds["x"]
    with pytest.raises(td.Error, match=f'"{output}".* index {label} .* its bottom "label"'):
        net.predict(ready(net), feeds, [output])
