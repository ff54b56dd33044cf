"""Labels that a half type cannot hold stay exact, wherever they are computed."""

import pytest
import torch
from nets import ready

import torchdag as td
from torchdag import layers as L

LABELS = torch.tensor([257, 301, 2049, 2999])
CLASSES = 3000
pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def one_hot(labels):
    return torch.nn.functional.one_hot(labels, CLASSES).float()


class DropNegative(td.Layer):
    dynamic = True

    def forward(self, ctx, x):
        return x[x >= 0]


@pytest.mark.parametrize(
    ("make", "fed"),
    [
        (lambda b, x: b.add(L.Power(shift=-1), x), LABELS + 1),
        (lambda b, x: b.add(L.AbsVal(), b.add(L.ReLU(negative_slope=1), x)), -LABELS.float()),
        (lambda b, x: b.add(L.Eltwise(coeff=(2, -1)), x, x), LABELS),
        (lambda b, x: b.add(L.Reduction(axis=1), x), torch.stack([LABELS - 7, torch.full((4,), 7)], 1)),
        (lambda b, x: b.add(L.ArgMax(), x), one_hot(LABELS)),
        (lambda b, x: b.apply(lambda x: x - 1, x), LABELS + 1),
        (lambda b, x: b.add(DropNegative(), x), LABELS),
    ],
)
def test_after_other_layers(make, fed, dtype):
    b = td.Builder()
    b.add(L.Accuracy(), b.input("scores", (4, CLASSES)), make(b, b.input("x", fed.shape)), name="accuracy")
    net = b.build()
    assert net.predict(ready(net, dtype=dtype), {"scores": one_hot(LABELS), "x": fed})["accuracy"] == 1


def test_as_a_loops_state_and_sequence(dtype):
    b = td.Builder()
    token = b.add(L.Add(), b.input("token_prev", (4,)), b.input("step", (4,)), top="token")
    b.add(L.Accuracy(), b.input("scores", (4, CLASSES)), token, name="accuracy")
    net = td.unroll(b.build(), {"token_prev": "token"}, ["accuracy"])
    steps = torch.tensor([-257, 259, -1])[:, None].expand(3, 4) * torch.tensor([1, 1, 1, 0])
    feeds = {"token_prev": LABELS, "step": steps, "scores": one_hot(LABELS + steps.cumsum(0))}
    assert net.predict(ready(net, dtype=dtype), feeds)["accuracy"].tolist() == [1, 1, 1]


def test_as_floats_that_torch_code_makes_whole(dtype):
    class Lookup(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(CLASSES, 8)

        def forward(self, token):
            return self.table((token - 1).long())

    model, tokens = Lookup(), LABELS.float() + 1
    net, _ = td.from_torch(model, tokens)
    got = net.predict(ready(net, dtype=dtype), {"token": tokens})["output"]
    assert torch.equal(got, model(tokens).to(dtype))
