import math

import pytest
import torch
from nets import batch, leaves, ready, residual_net, residual_twin
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import InnerProduct, ReLU, SoftmaxWithLoss

MULTIPLIERS = {"fc1": (2.0, 0.5), "fc2": (0.0, 1.0)}  # of the weights; all others have 1 and 1


def net_with_multipliers():
    text = residual_net().to_prototxt()
    for name, (lr_mult, decay_mult) in MULTIPLIERS.items():
        text = text.replace(
            f'name: "{name}"', f'name: "{name}" param {{ lr_mult: {lr_mult} decay_mult: {decay_mult} }}'
        )
    return td.Net.parse(text)


def sgd(gradient, state, rate, step):
    state["v"] = 0.9 * state.get("v", 0) + rate * gradient
    return state["v"]


def adam(gradient, state, rate, step):
    state["m"] = 0.8 * state.get("m", 0) + 0.2 * gradient
    state["v"] = 0.9 * state.get("v", 0) + 0.1 * gradient**2
    return rate * math.sqrt(1 - 0.9**step) / (1 - 0.8**step) * state["m"] / (state["v"].sqrt() + 0.01)


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("iter_size", "clip"), [(1, None), (3, None), (2, 0.5)])
@pytest.mark.parametrize(
    ("optimizer", "formula"),
    [
        (td.SGD(lr=0.1, momentum=0.9, weight_decay=0.01), sgd),
        (td.Adam(lr=0.1, momentum=0.8, momentum2=0.9, delta=0.01, weight_decay=0.01), adam),
    ],
)
def test_training_follows_caffes_formulas(optimizer, formula, iter_size, clip, by_hand, device):
    net = net_with_multipliers()
    scope = ready(net, device)
    params, states = leaves(net, scope), {}
    multipliers = {
        leaf: MULTIPLIERS.get(name, (1, 1)) if index == 0 else (1, 1)
        for name in params
        for index, leaf in enumerate(params[name])
    }
    learned = [leaf for leaf, (lr_mult, _) in multipliers.items() if lr_mult]
    solver = td.Solver(net, scope, optimizer, iter_size=iter_size, clip_gradients=clip)
    for step in range(1, 6):
        solver.lr = 0.1 / step
        batches = [batch(seed=step * 10 + index) for index in range(iter_size)]
        loss = sum(residual_twin(params, **feeds)["loss"] for feeds in batches)
        if by_hand:
            for feeds in batches:
                net.forward(child := scope.child(), feeds)
                net.backward(child)
            solver.update()
        else:
            assert_close(solver.step(*batches)["loss"].cpu(), loss.detach() / iter_size)
        gradients = torch.autograd.grad(loss, learned)
        norm = math.sqrt(sum(float(gradient.square().sum()) for gradient in gradients))
        scale = min(1, clip / norm if clip else 1) / iter_size
        with torch.no_grad():
            for leaf, gradient in zip(learned, gradients, strict=True):
                lr_mult, decay_mult = multipliers[leaf]
                decayed = gradient * scale + 0.01 * decay_mult * leaf
                leaf -= formula(decayed, states.setdefault(leaf, {}), 0.1 / step * lr_mult, step)
    assert solver.iteration == 5
    for name, blobs in net.params(scope).items():
        for blob, leaf in zip(blobs, params[name], strict=True):
            assert_close(blob.data.cpu(), leaf.detach())
            assert not blob.diff.any()


def test_a_step_starts_from_zero_diffs_and_takes_a_sequence():
    net = residual_net()
    clean, stale = (td.Solver(net, ready(net), td.SGD(lr=0.1)) for _ in range(2))
    net.forward(stale.scope, batch(seed=9))
    net.backward(stale.scope)
    loss = clean.step(batch())["loss"]
    stale.step(list(batch().values()))
    assert torch.equal(net.loss(stale.scope), loss)
    assert torch.equal(net.params(clean.scope)["fc1"][0].data, net.params(stale.scope)["fc1"][0].data)


def test_several_nets_update_a_shared_parameter_once():
    b = td.Builder()
    b.add(InnerProduct(num_output=4), b.input("x", (6, 5)), name="fc1", loss_weight=1)
    nets, scope = [residual_net(), b.build()], td.Scope()
    solver = td.Solver(nets, scope, td.SGD(lr=1.0, weight_decay=0.5))
    weight = nets[1].params(scope)["fc1"][0]
    weight.data, weight.diff = 2, 3
    solver.update()
    assert weight.data.unique().tolist() == [-2]
    with pytest.raises(td.Error, match="several nets"):
        solver.step(batch())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_dtype_learns(dtype, device):
    solver = td.Solver(residual_net(), td.Scope(device, dtype), td.Adam(lr=0.05))
    losses = [solver.step(batch())["loss"] for _ in range(40)]
    assert losses[-1].dtype == dtype
    assert losses[-1] < losses[0] / 10


def test_a_bad_label_changes_no_parameter(device):
    net = residual_net()
    solver = td.Solver(net, td.Scope(device), td.SGD(lr=0.1))
    solver.step(batch())
    before = net.params(solver.scope)["head"][0].data.clone()
    with pytest.raises(td.Error, match='"loss".*index -2'):
        solver.step({**batch(), "label": torch.full((6,), -2)})
        net.state_dict(solver.scope)  # on a GPU the error comes late
    assert solver.iteration == 1
    assert torch.equal(net.params(solver.scope)["head"][0].data, before)


def without_loss():
    b = td.Builder()
    b.add(SoftmaxWithLoss(), b.add(ReLU(), b.input("x", (6, 5))), b.input("label", (6,)), loss_weight=0)
    return b.build()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: td.SGD(lr=-1), "lr"),
        (lambda: td.Adam(momentum2=1), "momentum2"),
        (lambda: td.Solver(residual_net(), td.Scope(), "sgd"), "optimizer"),
        (lambda: td.Solver(residual_net(), td.Scope(), td.Adam()).step(*batch().values()), "A batch is one argument"),
        (lambda: td.Solver(residual_net(), td.Scope(), td.Adam()).step([batch()["x"]]), "needs 2 value"),
        (lambda: td.Solver(without_loss(), td.Scope(), td.Adam()).step(batch()), "no loss"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    with pytest.raises(td.Error, match=words):
        mistake()
