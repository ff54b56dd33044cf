"""The rules of forward, backward and predict."""

import copy
import pickle

import numpy as np
import pytest
import torch
from nets import assert_diffs_match, batch, leaves, ready, residual_net, residual_twin
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import BatchNorm, Concat, Dropout, Eltwise, Embed, InnerProduct, ReLU, SoftmaxWithLoss, Split, TanH


def test_blobs_and_their_diffs_are_readable_and_match_autograd(device):
    net, feeds = residual_net(), batch()
    scope = ready(net, device)
    params = leaves(net, scope)
    twin = residual_twin(params, **feeds)
    twin["h"].retain_grad()
    twin["loss"].backward()
    assert_close(net.forward(scope, feeds)["loss"].cpu(), twin["loss"].detach())
    net.backward(scope)
    assert_close(scope["sum"].data.cpu(), twin["sum"].detach())
    assert_close(scope["h"].diff.cpu(), twin["h"].grad)
    assert_diffs_match(net, scope, params)


def test_given_diffs_add_to_what_flows_into_inner_blobs_and_losses():
    net, feeds = residual_net(), batch()
    scope = ready(net)
    params, x, extra = leaves(net, scope), feeds["x"].clone().requires_grad_(), torch.randn(6, 4, dtype=torch.float64)
    twin = residual_twin(params, x, feeds["label"])
    (3 * twin["loss"] + (twin["h"] * extra).sum()).backward()
    net.forward(scope, feeds)
    assert_close(net.backward(scope, {"h": extra, "loss": 2}, wrt=["x"])["x"], x.grad)
    assert_diffs_match(net, scope, params)


def test_parameter_diffs_accumulate_over_calls_and_children_but_blob_diffs_do_not():
    net, feeds = residual_net(), batch()
    scope = ready(net)
    params = leaves(net, scope)
    residual_twin(params, **feeds)["loss"].backward()
    net.forward(scope, feeds)
    first = net.backward(scope, wrt=["h"])["h"]
    assert torch.equal(net.backward(scope, wrt=["h"])["h"], first)
    child = scope.child()
    net.forward(child, feeds)
    net.backward(child)
    assert_diffs_match(net, scope, params, times=3)
    net.zero_diffs(child)
    assert_diffs_match(net, scope, params, times=0)


def test_results_belong_to_the_caller():
    net = residual_net()
    scope = ready(net)
    results = [net.forward(scope, batch(seed=seed), outputs=["h", "x"]) for seed in range(3)]
    for seed, result in enumerate(results):
        assert_close(result["h"], residual_twin(leaves(net, scope), **batch(seed=seed))["h"].detach())
        assert torch.equal(result["x"], batch(seed=seed)["x"])


def test_changing_inputs_or_outputs_does_not_affect_backward():
    net, feeds = residual_net(), batch()
    scope = ready(net)
    params = leaves(net, scope)
    residual_twin(params, **feeds)["loss"].backward()
    outputs = net.forward(scope, feeds, outputs=["h", "loss"])
    for tensor in (*feeds.values(), *outputs.values()):
        tensor.zero_()
    net.backward(scope)
    assert_diffs_match(net, scope, params)


def test_one_tensor_fed_twice_does_not_tie_the_plan():
    b = td.Builder()
    b.add(Eltwise(coeff=(1, -2)), b.input("a", (3,)), b.input("b", (3,)), name="y")
    net, scope, ones = b.build(), td.Scope(), torch.ones(3)
    assert net.predict(scope, {"a": ones, "b": ones})["y"].tolist() == [-1] * 3
    assert net.predict(scope, {"a": ones, "b": ones * 2})["y"].tolist() == [-3] * 3


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.numpy(),
        lambda x: x.numpy()[::-1].copy()[::-1],
        lambda x: x.numpy().astype(">f8"),
        lambda x: np.broadcast_to(x.numpy(), x.shape),
        lambda x: x.tolist(),
        lambda x: x.t().contiguous().t(),
        lambda x: torch.cat([x, x])[6:],
        lambda x: x.to_sparse(),
        lambda x: x.to(torch.int16),
        lambda x: x.half(),
        lambda x: x.clone().requires_grad_(),
        lambda x: torch.nn.Parameter(x.clone()),
    ],
)
def test_inputs_may_come_in_any_form(convert, device):
    net, feeds = residual_net(), batch()
    feeds["x"] = feeds["x"].round()
    scope = ready(net, device)
    wanted = net.predict(scope, feeds)["loss"]
    got = net.forward(scope, {"label": feeds["label"].float().numpy(), "x": convert(feeds["x"])})["loss"]
    assert_close(got, wanted)
    assert not got.requires_grad


def test_labels_keep_their_precision_in_a_half_scope():
    b = td.Builder()
    b.add(Embed(num_output=2, input_dim=1000, bias_term=False), b.input("index", (2,)), name="rows")
    net = b.build()
    scope = ready(net, dtype=torch.bfloat16)
    table = net.params(scope)["rows"][0].data
    for index in (torch.tensor([997, 301]), torch.tensor([997.0, 301.0])):
        assert torch.equal(net.forward(scope, {"index": index})["rows"], table[[997, 301]])


def test_another_batch_size_is_planned_anew_and_a_handle_follows():
    net = residual_net()
    scope = ready(net)
    net.forward(scope, batch())
    handle = scope["h"]
    for size in (1, 9, 6):
        net.forward(scope, batch(size))
        assert_close(handle.data, residual_twin(leaves(net, scope), **batch(size))["h"].detach())


def test_predict_leaves_the_blobs_alone():
    net = residual_net()
    scope = ready(net)
    net.forward(scope, batch(seed=1))
    before = scope["h"].data.clone()
    net.predict(scope, batch(seed=2))
    assert torch.equal(scope["h"].data, before)


def test_a_change_to_a_parameter_takes_effect():
    net, feeds = residual_net(), batch()
    scope = ready(net)
    net.predict(scope, feeds)
    net.params(scope)["fc1"][0].data.numpy()[:] *= 2
    assert_close(net.predict(scope, feeds)["loss"], residual_twin(leaves(net, scope), **feeds)["loss"].detach())


def test_outputs_run_only_what_they_need_and_a_fed_blob_cuts_off_its_producers():
    net, feeds = residual_net(), batch()
    scope = ready(net)
    h = net.forward(scope, {"x": feeds["x"]}, outputs=["h"])["h"]
    assert "head" not in scope
    params, leaf = leaves(net, scope), h.clone().requires_grad_()
    total = leaf + leaf @ params["fc2"][0].t() + params["fc2"][1]
    torch.nn.functional.cross_entropy(total @ params["head"][0].t() + params["head"][1], feeds["label"]).backward()
    net.forward(scope, {"h": h, "label": feeds["label"]})
    assert_close(net.backward(scope, wrt=["h"])["h"], leaf.grad)
    assert_diffs_match(net, scope, params)


def test_a_name_means_its_last_writer_but_the_input_in_feeds_and_wrt():
    b = td.Builder()
    b.add(ReLU(negative_slope=0.5), b.input("x", (2,)), top="x")
    net, scope = b.build(), td.Scope()
    assert net.forward(scope, {"x": [-2.0, 3.0]})["x"].tolist() == [-1, 3]
    assert net.backward(scope, {"x": [1.0, 1.0]}, wrt=["x"])["x"].tolist() == [0.5, 1]


def test_a_gradient_that_nothing_depends_on_is_zeros():
    b = td.Builder()
    b.add(TanH(), b.input("a", (2,)), name="y")
    b.add(TanH(), b.input("b", (2,)), name="z")
    net, scope = b.build(), td.Scope()
    net.forward(scope, {"a": torch.zeros(2), "b": torch.zeros(2)})
    got = net.backward(scope, {"y": torch.ones(2)}, wrt=["b", "a"])
    assert {name: value.tolist() for name, value in got.items()} == {"b": [0, 0], "a": [1, 1]}


def test_a_loss_that_is_also_a_bottom_counts_twice():
    b = td.Builder()
    loss = b.add(SoftmaxWithLoss(), b.input("x", (6, 5)), b.input("label", (6,)), name="loss")
    b.add(TanH(), loss, loss_weight=2)
    net, feeds = b.build(), batch()
    scope, x = ready(net), feeds["x"].clone().requires_grad_()
    entropy = torch.nn.functional.cross_entropy(x, feeds["label"])
    (total := entropy + 2 * entropy.tanh()).backward()
    net.forward(scope, feeds)
    assert_close(net.loss(scope), total.detach())
    assert_close(net.backward(scope, wrt=["x"])["x"], x.grad)


def test_several_weighted_tops_with_one_of_them_split():
    b = td.Builder()
    first, _ = b.add(Split(), b.input("x", (2,)), tops=2, loss_weight=[2, 3])
    b.add(ReLU(), first, loss_weight=5)
    net, scope = b.build(), td.Scope()
    net.forward(scope, {"x": [1.0, -1.0]})
    assert net.loss(scope) == 5
    assert net.backward(scope, wrt=["x"])["x"].tolist() == [10, 5]


def test_dropout_draws_anew_on_each_call_and_repeats_with_the_seed(device):
    b = td.Builder()
    b.add(Dropout(), b.input("x", (1000,)), name="y")
    net, scope, feeds = b.build(), td.Scope(device), {"x": torch.ones(1000)}
    scope.seed(3)
    first, second = net.forward(scope, feeds)["y"], net.forward(scope.child(), feeds)["y"]
    assert not torch.equal(first, second)
    assert torch.equal(net.backward(scope, {"y": feeds["x"]}, wrt=["x"])["x"], first)
    scope.seed(3)
    assert torch.equal(net.predict(scope, feeds)["y"], first)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda net, scope: net.forward(scope, {"x": batch()["x"]}), "label.* not fed"),
        (lambda net, scope: net.forward(scope.child(), {}), "not fed"),
        (lambda net, scope: net.forward(scope, {**batch(), "labl": 0}), 'Did you mean "label"'),
        (lambda net, scope: net.forward(scope, batch(), outputs=["haed"]), 'Did you mean "head"'),
        (lambda net, scope: net.forward(scope, batch()["x"]), "mapping"),
        (lambda net, scope: net.forward(batch()), "Scope"),
        (lambda net, scope: net.forward(td.Scope(), batch()), "net.init"),
        (lambda net, scope: net.forward(scope, {**batch(), "x": "text"}), '"x" must be a tensor'),
        (lambda net, scope: net.forward(scope, {**batch(), "x": torch.ones(6, 5) * 1j}), "real numbers"),
        (lambda net, scope: net.forward(scope, {**batch(), "x": torch.ones(6, 7)}), r"fc1.*\(6, 7\).*\(6, 5\)"),
        (lambda net, scope: net.forward(scope, {**batch(), "label": torch.zeros(4)}), "loss.*4 labels"),
        (lambda net, scope: net.forward(scope, {**batch(), "label": torch.full((6,), 7)}), "loss.*index 7"),
        (lambda net, scope: net.backward(scope.child()), "needs a forward"),
        (lambda net, scope: net.backward(scope, {"h": torch.ones(6)}), r"\(6,\).*\(6, 4\)"),
        (lambda net, scope: net.backward(scope, wrt=["label"]), "labels or indices"),
        (lambda net, scope: scope["haed"], 'Did you mean "head"'),
    ],
)
def test_a_bad_call_says_why_and_harms_nothing(call, words, device):
    net = residual_net()
    scope = ready(net, device)
    wanted = net.forward(scope, batch())["loss"]
    with pytest.raises(td.Error, match=words):
        call(net, scope)
    assert torch.equal(net.forward(scope, batch())["loss"], wanted)
    net.backward(scope)


def test_nets_in_one_scope_share_by_layer_name_and_a_clash_raises():
    def net_with(width):
        b = td.Builder()
        b.add(InnerProduct(num_output=width), b.input("x", (6, 5)), name="fc1")
        return b.build()

    net = residual_net()
    scope = ready(net)
    net.forward(scope, batch())
    assert torch.equal(net_with(4).predict(scope, {"x": batch()["x"]})["fc1"], scope["fc1"].data)
    with pytest.raises(td.Error, match=r"fc1.*\(7, 5\).*\(4, 5\)"):
        net_with(7).init(scope)


def test_init_depends_on_the_seed_alone_and_keeps_what_exists():
    net, scopes = residual_net(), [td.Scope() for _ in range(3)]
    for scope, seed in zip(scopes, (1, 1, 2), strict=True):
        net.init(scope, seed=seed)
    net.init(scopes[0], seed=2)
    first, same, other = (net.params(scope)["fc1"][0].data for scope in scopes)
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_net_can_be_copied(duplicate):
    net = residual_net()
    scope = ready(net)
    assert torch.equal(net.predict(scope, batch())["loss"], duplicate(net).predict(scope, batch())["loss"])


def test_print_shows_layers_shapes_parameters_and_memory():
    rows = [" ".join(line.split()) for line in str(residual_net()).splitlines()]
    assert "fc1 InnerProduct x fc1 [6x4] 24 yes" in rows
    assert "x Input x [6x5] no" in rows
    assert "h_h_0_split Split h 2 x [6x4] yes" in rows
    assert rows[-1].startswith("59 parameters. Memory required")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_running_statistics_survive_many_batches_in_a_half_scope(dtype, device):
    b = td.Builder()
    b.add(BatchNorm(), b.input("x", (2, 1)), name="norm")
    net = b.build()
    scope = ready(net, device, dtype)
    for _ in range(1500):
        net.forward(scope, {"x": [[-7.0], [13.0]]})
    mean, variance, weight = (float(blob.data) for blob in net.params(scope)["norm"])
    assert (mean / weight, variance / weight) == pytest.approx((3, 200), rel=1e-3)
    assert float(net.with_state(phase="test").predict(scope, {"x": [[23.0]]})["norm"]) == pytest.approx(
        2**0.5, rel=0.01
    )


def test_backward_refuses_when_the_outputs_cut_the_loss_off():
    net = residual_net()
    scope = ready(net)
    net.forward(scope, batch(), outputs=["head"])
    with pytest.raises(td.Error, match="left the losses out"):
        net.backward(scope)


def test_a_run_that_draws_nothing_leaves_the_draws_of_others_alone():
    b = td.Builder()
    b.add(Dropout(), b.input("x", (64,)), name="y")
    net, scope, feeds = b.build(), td.Scope(), {"x": torch.ones(64)}
    scope.seed(np.int64(3))
    wanted = net.predict(scope, feeds)["y"]
    scope.seed(3)
    net.with_state(phase="test").predict(scope, feeds)
    assert torch.equal(net.predict(scope, feeds)["y"], wanted)


def test_indices_pass_through_concat_unrounded():
    b = td.Builder()
    joined = b.add(Concat(axis=0), b.input("a", (1,)), b.input("b", (1,)))
    b.add(Embed(num_output=2, input_dim=300), joined, name="rows")
    net = b.build()
    scope = ready(net, dtype=torch.bfloat16)
    rows = net.predict(scope, {"a": [257], "b": [299]})["rows"]
    assert torch.equal(rows, net.params(scope)["rows"][0].data[[257, 299]])


@pytest.mark.parametrize("name", ["param(a, 0)", "saved(a)", "diff(y)", "fed(x)", "given(y)", "loss()", "random_key()"])
def test_a_blob_may_be_named_like_any_other_value(name):
    b = td.Builder()
    top = b.add(td.layers.TanH(), b.input("x", (3, 3)), top=name)
    top = b.add(td.layers.InnerProduct(num_output=3, bias_term=False), top, name="a")
    b.add(td.layers.Dropout(dropout_ratio=0), top, name="y", loss_weight=2)
    net, x = b.build(), torch.randn(3, 3, dtype=torch.float64, requires_grad=True)
    scope = ready(net)
    (blob,) = net.params(scope)["a"]
    weight = blob.data.clone().requires_grad_()
    y = x.tanh() @ weight.T
    (3 * y.sum()).backward()

    assert_close(net.forward(scope, {"x": x})["y"], y)
    assert_close((scope[name].data, net.loss(scope)), (x.tanh(), 2 * y.sum()))
    assert_close((net.backward(scope, {"y": torch.ones(3, 3)}, ["x"])["x"], blob.diff), (x.grad, weight.grad))
    assert_close(td.Solver(net, scope, td.SGD(lr=1)).step({"x": x})["y"], y)
    assert_close(blob.data, weight - weight.grad * 2 / 3)
