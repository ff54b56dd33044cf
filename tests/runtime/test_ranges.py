"""Runs from one named layer to another."""

import pytest
import torch
from nets import assert_diffs_match, batch, leaves, ready, residual_net, residual_twin
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import InnerProduct, ReLU

LAYERS = ["fc1", "h", "fc2", "sum", "head", "loss"]


@pytest.mark.parametrize("cut", range(1, len(LAYERS)))
def test_two_halves_make_the_whole(device, cut):
    net, feeds = residual_net(), batch()
    scope = ready(net, device)
    params, x = leaves(net, scope), feeds["x"].clone().requires_grad_()
    loss = residual_twin(params, x, feeds["label"])["loss"]
    loss.backward()

    for _ in range(2):
        net.forward(scope, {"x": feeds["x"]}, end=LAYERS[cut - 1])
        assert_close(net.forward(scope, {"label": feeds["label"]}, start=LAYERS[cut])["loss"].cpu(), loss)
        assert_close(net.loss(scope).cpu(), loss)
        diffs = net.backward(scope, end=LAYERS[cut])
        assert_close(net.backward(scope, diffs, ["x"], start=LAYERS[cut - 1])["x"].cpu(), x.grad)
    assert_diffs_match(net, scope, params, times=2)


def test_one_layer_at_a_time():
    net, feeds = residual_net(), batch()
    scope = ready(net)
    params = leaves(net, scope)
    residual_twin(params, **feeds)["loss"].backward()
    diffs = None
    for name in LAYERS:
        net.forward(scope, feeds if name == "fc1" else None, start=name, end=name)
    for name in reversed(LAYERS):
        diffs = net.backward(scope, diffs, start=name, end=name)
    assert_diffs_match(net, scope, params)


def test_a_stretch_returns_what_later_layers_read():
    net, feeds = residual_net(), batch()
    scope = ready(net)
    first = net.predict(scope, {"x": feeds["x"]}, end="fc2")
    assert set(first) == {"h", "fc2"}
    wanted = residual_twin(leaves(net, scope), **feeds)["head"]
    assert_close(net.predict(scope, first, start="sum", end="head"), {"head": wanted})


def test_a_blob_changed_in_the_scope_counts_from_start_on():
    net, feeds = residual_net(), batch()
    scope = ready(net)
    net.forward(scope, feeds)
    scope["sum"].data = 0
    bias = net.params(scope)["head"][1].data
    assert_close(net.forward(scope, start="head", outputs=["head"])["head"], bias.expand(6, 3))


def test_an_input_that_is_declared_late_is_kept_too():
    b = td.Builder()
    scores = b.add(InnerProduct(num_output=3), b.input("x", (6, 5)), name="fc")
    b.add(td.layers.SoftmaxWithLoss(), scores, b.input("label", (6,)), name="loss")
    net = b.build()
    scope = ready(net)
    net.forward(scope, batch(), end="fc")
    assert_close(net.forward(scope, start="loss"), net.predict(scope, batch()))
    with pytest.raises(td.Error, match='"label", which was not fed'):
        net.forward(scope, {"x": batch()["x"]}, end="loss")


def test_a_name_that_is_written_in_place_means_its_value_at_the_end():
    b = td.Builder()
    b.add(ReLU(), b.add(InnerProduct(num_output=4), b.input("x", (6, 5)), name="fc"), name="relu", top="fc")
    net, x = b.build(), batch()["x"]
    scope = ready(net)
    weight, bias = (blob.data for blob in net.params(scope)["fc"])
    assert_close(net.forward(scope, {"x": x}, end="fc")["fc"], x @ weight.t() + bias)
    assert_close(scope["fc"].data, x @ weight.t() + bias)
    assert_close(net.backward(scope, {"fc": torch.ones(6, 4)}, ["x"])["x"], weight.sum(0).expand(6, 5))
    assert_close(net.forward(scope, start="relu")["fc"], (x @ weight.t() + bias).relu())


def test_a_feed_or_a_wrt_outside_the_range_is_refused():
    net, feeds = residual_net(), batch()
    scope = ready(net)
    net.forward(scope, feeds)
    with pytest.raises(td.Error, match='neither read nor write "x"'):
        net.backward(scope, wrt=["x"], end="head")
    for name in ("x", "head"):
        with pytest.raises(td.Error, match=f'"{name}" is fed, but'):
            net.forward(scope, {name: scope[name].data}, start="head")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"start": "hed"}, 'no layer "hed".*"head"'),
        ({"start": "head", "end": "fc1"}, "Swap start and end"),
        ({"start": "head"}, 'read "sum", which was not fed'),
        ({"end": "fc1", "outputs": ["head"]}, '"head" is not computed'),
    ],
)
def test_bad_ranges_are_refused(options, words):
    net = residual_net()
    with pytest.raises(td.Error, match=words):
        net.forward(ready(net), batch(), **options)
