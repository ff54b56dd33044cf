import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from agreement import assert_same, close, gradients
from torch import nn

import torchdag as td
from torchdag.layers import Filler, InnerProduct, ReLU


def assert_as_on_tensors(function, *shapes):
    b = td.Builder()
    result = function(*(b.input(f"x{index}", shape) for index, shape in enumerate(shapes)))
    module = td.as_module(b.build(), td.Scope(dtype=torch.float64), [result.name])
    tensors = [torch.rand(shape).add(0.1).requires_grad_() for shape in shapes]
    assert result.shape == function(*tensors).shape
    assert_same(module(*tensors), function(*tensors), tensors)


@pytest.mark.parametrize(
    "function",
    [
        lambda o, c: o.sigmoid() * c / (o + c),
        lambda a, b: 1 - 2 * a + 3 / b - (-a) ** 2 + 2**b + abs(a - b),
        lambda a, b: a @ b.T + a.mT.sum(dim=0, keepdim=True),
        lambda a, b: a[:, 1:] * b[..., None, 0],
        lambda a, b: torch.where((a > b) & ~(a >= 1), a, b * 2),
        lambda a, b: torch.cat([F.gelu(a), torch.tanh(b)], dim=1),
        lambda a, b: a.chunk(2, 1)[1] * b.max(1, keepdim=True)[0],
        lambda a, b: a.gather(1, b.argmax(1, keepdim=True)),
        lambda a, b: torch.arange(4.0) * a + b * torch.ones(4),
        lambda a, b: a * a * (b > 0.5),
        lambda a, b: a.masked_fill(b.argmax(1, keepdim=True) == 1, 0) + (a.round() != 1) * b,
    ],
)
def test_operators_methods_and_functions(function):
    assert_as_on_tensors(function, (3, 4), (3, 4))


def test_indices_and_masks_are_inputs_like_any_other():
    b = td.Builder()
    scores, actions, keep = b.input("scores", (2, 3)), b.input("actions", (2, 1)), b.input("keep", (2, 1))
    picked = b.apply(lambda s, a: s.log_softmax(1).gather(1, a), scores, actions)
    b.apply(torch.where, keep, picked, 0.0, name="kept")
    module = td.as_module(b.build(), td.Scope(dtype=torch.float64))
    scores, actions, keep = torch.randn(5, 3, requires_grad=True), torch.randint(3, (5, 1)), torch.rand(5, 1) > 0.3
    assert_same(module(scores, actions, keep), scores.log_softmax(1).gather(1, actions) * keep, [scores])


def test_embeddings_masks_and_labels():
    embedding, b = nn.Embedding(1000, 3), td.Builder()
    tokens, hidden, label = b.input("tokens", (2,)), b.input("hidden", (2, 3)), b.input("label", (2,))
    scores = b.apply(embedding, tokens).masked_fill(hidden, -1) * (tokens > 300).unsqueeze(1)
    loss = F.cross_entropy(scores, label)
    module = td.as_module(b.build(), td.Scope(dtype=torch.float64), [loss.name])
    tokens, hidden, label = torch.randint(1000, (6,)), torch.rand(6, 3) > 0.7, torch.randint(3, (6,))
    wanted = F.cross_entropy(embedding(tokens).masked_fill(hidden, -1) * (tokens > 300).unsqueeze(1), label)
    close(got := module(tokens, hidden, label), wanted)
    close(gradients(got, module.parameters()), gradients(wanted, embedding.parameters()))


def test_a_module_applied_twice_trains_one_set_of_weights():
    module, x = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)), torch.randn(4, 3)
    module[0].bias.requires_grad_(False)
    b = td.Builder()
    hidden = b.add(ReLU(), b.apply(module, b.input("x", (2, 3)), name="block"))
    b.apply(lambda it: it.sin().sum(), b.apply(module, hidden), loss_weight=1)
    net, scope = b.build(), td.Scope(dtype=torch.float64)
    td.Solver(net, scope, td.SGD(lr=0.1)).step([x])
    module(module(x).relu()).sin().sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    close(net.state_dict(scope), dict(module.state_dict(prefix="block.")))


def test_applied_modules_follow_the_phase():
    b = td.Builder()
    b.apply(nn.Dropout(0.5).eval(), b.input("x", (100,)), name="y")
    net, x = b.build(), torch.ones(100)
    assert set(net.predict(td.Scope(), {"x": x})["y"].tolist()) == {0, 2}
    close(net.with_state(phase="test").predict(td.Scope(), {"x": x})["y"], x)


def test_a_cell_of_operators_unrolls():
    b = td.Builder("cell")
    x, h = b.input("x", (2, 3)), b.input("h", (2, 3))
    gate = b.add(InnerProduct(num_output=3, weight_filler=Filler("xavier")), x, name="gate").sigmoid()
    following = gate * h + (1 - gate) * x.tanh()
    net = td.unroll(b.build(), {"h": following.name}, [following.name])
    module, xs = td.as_module(net, td.Scope(dtype=torch.float64), [following.name]), torch.randn(4, 5, 3)
    h, hs = torch.zeros(5, 3), []
    for x in xs:
        gate = F.linear(x, module.gate.weight, module.gate.bias).sigmoid()
        hs.append(h := gate * h + (1 - gate) * x.tanh())
    assert_same(module(xs), torch.stack(hs), [*module.parameters()])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_net_of_operators_prints_and_pickles(clone):
    b = td.Builder("small")
    x = b.input("x", (2,))
    y = F.softsign(2 * x.exp()[1:])
    net = clone(b.build())
    assert "small/exp1" in str(net)
    close(net.predict(td.Scope(dtype=torch.float64), {"x": torch.zeros(3)})[y.name], torch.full((2,), 2 / 3))


@pytest.mark.parametrize(
    "mistake, words",
    [
        (lambda b, x: b.add(nn.Linear(3, 3), x), r"b.apply\(module"),
        (lambda b, x: nn.Linear(3, 3)(x), r"b.apply\(module"),
        (lambda b, x: b.apply(nn.ReLU, x), "function or module"),
        (lambda b, x: (x == x.round()) * x, r"a.eq\(b\)"),
        (lambda b, x: x * nn.Parameter(torch.ones(3)), "inside a module"),
        (lambda b, x: x & 3, r"\.bool\(\) or \.long\(\)"),
        (lambda b, x: x @ x, r"test_apply.py, line \d+"),
        (lambda b, x: x + td.Builder().input("x", (2, 3)), "another builder"),
        (lambda b, x: x if x.sum() > 0 else -x, "torch.where"),
    ],
)
def test_mistakes(mistake, words):
    b = td.Builder()
    with pytest.raises(td.Error, match=words):
        mistake(b, b.input("x", (2, 3)))


def test_a_module_that_failed_can_be_applied_under_another_name():
    b, linear = td.Builder(), nn.Linear(3, 2)
    x = b.input("x", (2, 3))
    with pytest.raises(td.Error):
        b.apply(linear, x.T, name="wrong")
    b.apply(linear, x, name="right")
    module = td.as_module(b.build(), td.Scope(dtype=torch.float64), ["right"])
    assert list(module.state_dict()) == ["right.weight", "right.bias"]
    x = torch.randn(2, 3)
    close(gradients(module(x), module.parameters()), gradients(linear(x), linear.parameters()))
