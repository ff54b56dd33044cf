"""A masked row reaches neither a result nor a gradient. The reference is autograd on the live rows alone."""

import pytest
import torch
from nets import assert_diffs_match, leaves, ready
from torch.nn.functional import batch_norm, linear
from torch.testing import assert_close

import torchdag as td
from torchdag import layers as L

LENGTHS = {"ragged": [5, 2, 4], "an empty row": [0, 5, 3], "all empty": [0, 0, 0], "full": [5, 5, 5]}


def cell(front=lambda b, x: x, loss=None, batch=3, width=4):
    """h = sigmoid(fc(front(x), front(h_prev))), and a loss of h and the target."""
    b = td.Builder("cell")
    x, h = b.input("x", (batch, width)), b.input("h_prev", (batch, width))
    drive = b.add(L.InnerProduct(num_output=width), b.add(L.Concat(), front(b, x), front(b, h)), name="fc")
    h = b.add(L.Sigmoid(), drive, top="h")
    b.add(loss or L.EuclideanLoss(), h, b.input("target", (batch, width)), name="loss")
    return b.build()


def euclidean(h, target, batch):
    return (h - target).square().sum() / 2 / batch


def assert_masks(step, lengths, front=lambda x: x, loss=euclidean, width=4, **options):
    net = td.unroll(step, {"h_prev": "h"}, ["h"], mask="valid", **options)
    scope, batch = ready(net), len(lengths)
    valid, params = torch.arange(5)[:, None] < torch.tensor(lengths), leaves(net, scope)
    x, target, first = (torch.rand(*shape, batch, width, dtype=torch.float64) + 0.5 for shape in ([5], [5], []))
    x[~valid] = target[~valid] = torch.nan
    x, first = x.requires_grad_(), first.requires_grad_()

    h, hs, total = first, [None] * 5, first.sum() * 0
    for t in range(5)[:: -1 if options.get("reverse") else 1]:
        rows = valid[t].nonzero().flatten()
        if len(rows):
            new = linear(torch.cat([front(x[t, rows]), front(h[rows])], 1), *params["fc"]).sigmoid()
            h, total = h.index_copy(0, rows, new), total + loss(new, target[t, rows], batch)
        hs[t] = h
    wanted, seed = {"h": torch.stack(hs), "loss": total}, torch.randn_like(x)
    (total + (wanted["h"] * seed).sum()).backward()

    feeds = {"x": x.detach(), "h_prev": first.detach(), "target": target, "valid": valid}
    assert_close(net.predict(scope, feeds, outputs=wanted), wanted)
    assert_close(net.forward(scope, feeds, outputs=wanted), wanted)
    diffs = {"x": torch.zeros_like(x) if x.grad is None else x.grad, "h_prev": first.grad}
    assert_close(net.backward(scope, {"h": seed}, wrt=diffs), diffs)
    assert_diffs_match(net, scope, params)


def l2_normalized(b, x):
    squares = b.add(L.Reshape(shape=(-1, 1)), b.add(L.Reduction(operation="SUMSQ", axis=1), x))
    return b.add(L.Multiply(), x, b.add(L.Power(power=-0.5), squares))


SINGULAR = {
    "log": (lambda b, x: b.add(L.Log(), x), torch.log),
    "root": (lambda b, x: b.add(L.Power(power=0.5), x), torch.sqrt),
    "norm": (l2_normalized, lambda x: x / x.norm(dim=1, keepdim=True)),
    "torch code": (lambda b, x: b.apply(torch.log2, x), torch.log2),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_functions_that_are_singular_at_zero(name):
    assert_masks(cell(SINGULAR[name][0]), LENGTHS["an empty row"], SINGULAR[name][1])


@pytest.mark.parametrize("options", [{"reverse": True}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("lengths", LENGTHS)
def test_any_lengths(lengths, options):
    assert_masks(cell(SINGULAR["log"][0]), LENGTHS[lengths], torch.log, **options)


@pytest.mark.parametrize(("declared", "width"), [(1, 3), (3, 3), (2, 3)])
def test_a_width_that_equals_the_batch(declared, width):
    step = cell(l2_normalized, batch=declared, width=width)
    assert_masks(step, LENGTHS["ragged"], SINGULAR["norm"][1], width=width)


LOSSES = {
    "cosine": lambda h, target: (1 - (h * target).sum(1) / h.norm(dim=1) / target.norm(dim=1)).sum(),
    "worst": lambda h, target: (h - target).abs().max(),
    "mean": lambda h, target: (h / target).log().square().mean(),
    "mean beyond a margin": lambda h, target: (target - h - 0.7).relu().mean(),
}


@pytest.mark.parametrize("is_replayable", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_a_users_loss_gets_the_live_rows(name, is_replayable):
    class Loss(td.Layer):
        bottom_count, is_loss, replayable = (2, 2), True, is_replayable

        def top_shapes(self, bottoms, tops):
            return [()]

        def forward(self, ctx, h, target):
            return LOSSES[name](h, target)

    def loss(h, target, batch):
        return LOSSES[name](h, target) * (len(h) / batch if name.startswith("mean") else 1)

    assert_masks(cell(loss=Loss()), [3, 0, 4], loss=loss)


def centered(x):
    return x - x.mean(0)


class Centered(td.Layer):
    def forward(self, ctx, x):
        return centered(x)


class ReplayedCentered(Centered):
    replayable = True


def test_an_ordinary_layer_gets_the_live_rows():
    assert_masks(cell(lambda b, x: b.add(Centered(), x)), [5, 2, 0, 4], centered)


def test_batch_norm_counts_the_live_rows():
    assert_masks(
        cell(lambda b, x: b.add(L.BatchNorm(), x)), [5, 2, 5], lambda x: batch_norm(x, None, None, training=True)
    )

    b = td.Builder()
    b.add(L.BatchNorm(), b.input("x", (3, 2)), name="norm")
    masked, plain, x = td.unroll(b.build(), mask="valid"), td.unroll(b.build()), torch.randn(4, 3, 2)
    scopes = ready(masked), ready(plain)
    masked.forward(scopes[0], {"x": x, "valid": torch.tensor([1, 0, 1]).expand(4, 3)})
    plain.forward(scopes[1], {"x": x[:, ::2]})
    assert_close(*([blob.data for blob in plain.params(scope)["norm"]] for scope in scopes))


@pytest.mark.parametrize(
    "front",
    [
        lambda b, x: b.add(ReplayedCentered(), x),
        lambda b, x: b.add(L.Softmax(axis=0), x),
        lambda b, x: b.apply(lambda x: x @ x.T @ x, x),
        lambda b, x: b.apply(lambda x: x.flip(0), x),
    ],
)
def test_replayed_layers_that_mix_rows_are_refused(front):
    with pytest.raises(td.Error, match="mixes the rows"):
        assert_masks(cell(front), LENGTHS["ragged"])


def test_an_empty_row_of_a_static_input_may_hold_anything():
    b = td.Builder()
    drive = b.add(L.InnerProduct(num_output=2), b.add(L.Log(), b.input("context", (3, 2))), name="fc")
    b.add(L.Multiply(), drive, b.input("x", (3, 2)), name="y")
    net = td.unroll(b.build(), static=["context"], mask="valid")
    scope = ready(net)
    params, x = leaves(net, scope), torch.rand(2, 3, 2, dtype=torch.float64)
    context = torch.tensor([[1.0, 2.0], [torch.nan, 0.0], [3.0, 4.0]], dtype=torch.float64)
    y = net.forward(scope, {"x": x, "context": context, "valid": torch.tensor([1, 0, 1]).expand(2, 3)})["y"]
    net.backward(scope, {"y": torch.ones_like(y)})
    wanted = linear(context[::2].log(), *params["fc"]) * x[:, ::2]
    wanted.sum().backward()
    assert_close(y[:, ::2], wanted)
    assert not y[:, 1].any()
    assert_diffs_match(net, scope, params)


@pytest.mark.parametrize("is_live", [False, True])
def test_an_empty_row_of_a_static_label_may_be_out_of_range(is_live):
    b = td.Builder()
    rows = b.add(L.Embed(num_output=3, input_dim=4, bias_term=False), b.input("speaker", (2,)), name="table")
    b.add(L.Add(), rows, b.input("x", (2, 3)), name="y")
    net = td.unroll(b.build(), static=["speaker"], mask="valid")
    scope, x = ready(net), torch.rand(1, 2, 3, dtype=torch.float64)
    valid, speaker = torch.tensor([[False, is_live]]), torch.tensor([-1, 2 if is_live else -1])
    params = leaves(net, scope)
    y = net.forward(scope, {"x": x, "speaker": speaker, "valid": valid})["y"]
    net.backward(scope, {"y": torch.ones_like(y)})
    wanted = (params["table"][0][2] + x) * valid[..., None]
    wanted.sum().backward()
    assert_close(y, wanted)
    assert_diffs_match(net, scope, params)


def test_sequences_whose_width_equals_the_batch_need_no_state_to_have_rows():
    b = td.Builder()
    b.add(L.Eltwise(operation="PROD"), b.input("x", (3, 3)), b.input("z", (3, 3)), name="y")
    x, valid = torch.rand(1, 3, 3), torch.tensor([[True, False, True]])
    x[~valid] = torch.nan
    y = td.unroll(b.build(), mask="valid").predict(td.Scope(), {"x": x, "z": x, "valid": valid})["y"]
    assert_close(y, x.square().nan_to_num(0))


@pytest.mark.parametrize("shape", [(0, 2), (3, 2), (3, 1, 2)], ids=str)
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_static_target_has_rows(is_tied, shape):
    b = td.Builder()
    x, context = b.add(L.TanH(), b.input("x", (3, 2)), name="y"), b.input("context", (3, 2))
    guess = b.add(L.Reshape(shape=shape), b.add(L.Add(), x, context) if is_tied else context)
    b.add(L.EuclideanLoss(), guess, b.input("target", (3, 2)), name="loss")
    net = td.unroll(b.build(), static=["context", "target"], mask="valid")
    x, (context, target), valid = torch.rand(2, 3, 2), torch.rand(2, 3, 2), torch.tensor([[1, 0, 1], [1, 0, 0]])
    wanted = (x.tanh() * is_tied + context - target)[valid == 1].square().sum() / 2 / 3
    context[1] = target[1] = torch.nan
    feeds = {"x": x, "context": context, "target": target, "valid": valid}
    assert_close(net.predict(td.Scope(), feeds)["loss"], wanted)


def test_a_layer_on_the_live_rows_is_recomputed():
    assert_masks(cell(lambda b, x: b.add(Centered(), x)), [5, 2, 0, 4], centered, recompute=True)


def test_a_nan_state_does_not_survive_a_reset():
    net = td.unroll(cell(), {"h_prev": "h"}, ["h"], reset="start")
    scope = ready(net)
    feeds = {"x": torch.rand(2, 3, 4), "target": torch.rand(2, 3, 4), "start": torch.tensor([[1, 1, 1], [0, 0, 0]])}

    def run(first):
        net.zero_diffs(scope)
        out = net.forward(scope, feeds | {"h_prev": torch.full((3, 4), first)})
        net.backward(scope)
        return out, net.params(scope)["fc"][0].diff.clone()

    assert_close(run(torch.nan), run(0.0))


@pytest.mark.parametrize("layer", [L.LSTM, L.RNN])
def test_a_nan_state_does_not_survive_a_cont_of_zero(layer):
    b = td.Builder()
    b.add(layer(num_output=2), b.input("x", (3, 1, 2)), b.input("cont", (3, 1)), name="y")
    net = b.build()
    scope, feeds = ready(net), {"x": torch.rand(3, 1, 2), "cont": torch.tensor([[0], [1], [1]])}

    def run():
        net.zero_diffs(scope)
        y = net.forward(scope, feeds)["y"]
        net.backward(scope, {"y": torch.ones_like(y)})
        return y, [blob.diff.clone() for blob in net.params(scope)["y"]]

    clean = run()
    assert net.predict(scope, feeds | {"x": torch.full((3, 1, 2), torch.nan)})["y"].isnan().all()
    assert_close(run(), clean)
