"""Tops and diffs against torch's own functions and autograd."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from single_layers import assert_matches, draw, one_layer
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import (
    BNLL,
    ELU,
    MVN,
    Add,
    Clip,
    InfogainLoss,
    LayerNorm,
    Log,
    LSTMUnit,
    MatMul,
    Multiply,
    Permute,
    PReLU,
    SigmoidCrossEntropyLoss,
    Softmax,
    Swish,
)

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3), (2, 3)],
        [(4, 1, 3), (2, 1), (3,)],
        [(), (1, 1), (1, 2, 1)],
        [(), ()],
        [(0, 3), (1, 3), (3,)],
    ],
    ids=str,
)
def test_add_and_multiply(shapes):
    assert_matches(Add(), draw(*shapes), lambda *terms: [sum(terms)])
    assert_matches(Multiply(), draw(*shapes), lambda *factors: [math.prod(factors)])


def test_multiply_has_a_gradient_at_zero():
    assert_matches(Multiply(), [torch.zeros(3, dtype=torch.float64), *draw((2, 3))], lambda a, b: [a * b])


@pytest.mark.parametrize(("transpose_a", "transpose_b"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((), ()), ((2,), (2,)), ((2, 3), ()), ((), (2, 3)), ((2, 1), (3,)), ((1,), (2,)), ((0,), ()), ((1,), (0, 2))],
    ids=str,
)
def test_matmul(a_batch, b_batch, transpose_a, transpose_b):
    a_axes, b_axes = "ki" if transpose_a else "ik", "jk" if transpose_b else "kj"
    size = {"i": 3, "j": 5, "k": 4}.get
    assert_matches(
        MatMul(transpose_a=transpose_a, transpose_b=transpose_b),
        draw((*a_batch, *map(size, a_axes)), (*b_batch, *map(size, b_axes))),
        lambda a, b: [torch.einsum(f"...{a_axes},...{b_axes}->...ij", a, b)],
    )


@pytest.mark.parametrize(("scale_term", "bias_term"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(("shape", "axis"), [((2, 3, 4), -1), ((2, 3, 4), 1), ((3, 4), 0), ((3, 1), 1), ((0, 4), 1)])
def test_layer_norm(shape, axis, scale_term, bias_term):
    def reference(x, *params):
        return [
            F.layer_norm(x, shape[axis:], params[0] if scale_term else None, params[-1] if bias_term else None, 0.1)
        ]

    assert_matches(LayerNorm(axis=axis, eps=0.1, scale_term=scale_term, bias_term=bias_term), draw(shape), reference)


def test_layer_norm_starts_with_a_gain_of_1_and_a_bias_of_0():
    net, scope, _ = one_layer(LayerNorm(), draw((3, 2)))
    assert [blob.data.tolist() for blob in net.params(scope)["tested"]] == [[1, 1], [0, 0]]


def test_layer_norm_keeps_its_statistics_exact_in_bfloat16():
    x, seed = torch.tensor([[200.0, 201, 203, 202]]), torch.tensor([[1.0, -1, 2, 0]])
    diffs = []
    for dtype in (torch.float32, torch.bfloat16):
        net, scope, feeds = one_layer(LayerNorm(), [x], dtype)
        net.forward(scope, feeds)
        diffs.append(net.backward(scope, {"y0": seed}, wrt=["x0"])["x0"].float())
    assert_close(*diffs, rtol=0, atol=0.01)


@pytest.mark.parametrize("rows", [(1, 3), (3,), (1, 0)], ids=str)
def test_lstm_unit(rows):
    def reference(c_prev, gates, cont):
        i, f, o, g = gates.chunk(4, -1)
        c = cont[..., None] * f.sigmoid() * c_prev + i.sigmoid() * g.tanh()
        return [c, o.sigmoid() * c.tanh()]

    cont = torch.tensor([1, 0, 0.5], dtype=torch.float64)[: rows[-1]].reshape(rows)
    assert_matches(LSTMUnit(), [*draw((*rows, 2), (*rows, 8)), cont], reference)


@pytest.mark.parametrize(
    ("order", "axes"), [((0, 2, 3, 1), (0, 2, 3, 1)), ((3, 1), (3, 1, 0, 2)), ((), (0, 1, 2, 3))], ids=str
)
def test_permute(order, axes):
    assert_matches(Permute(order=order), draw((2, 3, 4, 5)), lambda x: [x.permute(axes)])


def test_option_blocks_in_a_prototxt():
    net = td.Net.parse("""
        layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 dim: 4 } } }
        layer { name: "p" type: "Permute" bottom: "x" top: "p" permute_param { order: 2 order: 0 } }
        layer { name: "n" type: "LayerNorm" bottom: "p" top: "n" layer_norm_param { axis: 1 bias_term: false } }
        layer { name: "m" type: "MatMul" bottom: "n" bottom: "p" top: "m" matmul_param { transpose_a: true } }
    """)
    assert (net.shapes["p"], net.shapes["m"]) == ((4, 2, 3), (4, 3, 3))


@pytest.mark.parametrize(("mask_shape", "axis"), [((4,), -1), ((2, 1, 4), 2), ((3, 1), 1), ((3, 1), 2), ((), 1)])
def test_masked_softmax(mask_shape, axis):
    def reference(scores, mask):
        weights = scores.exp() * (mask != 0)
        total = weights.sum(axis, keepdim=True)
        return [weights / (total + (total == 0))]

    mask = (torch.arange(math.prod(mask_shape), dtype=torch.float64) % 3 - 1).reshape(mask_shape)
    assert_matches(Softmax(axis=axis), [*draw((2, 3, 4)), mask], reference)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("nonzero", [True, 256, -3, 1e-30])
def test_masked_places_take_no_part_whatever_they_hold(nonzero, dtype, device):
    nan, inf = math.nan, math.inf
    scores = torch.tensor([[-6e4, nan, -6e4, inf], [nan, inf, -inf, 1], [-inf, 3, 0, 0]])
    kept = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0]], dtype=torch.bool)
    seed = torch.tensor([[1, inf, 3, nan], [nan, inf, 1, 1], [inf, 5, 1, 1]])
    net, scope, feeds = one_layer(Softmax(), [scores, kept * nonzero], dtype, device)
    assert net.forward(scope, feeds)["y0"].tolist() == [[0.5, 0, 0.5, 0], [0] * 4, [0, 1, 0, 0]]
    assert net.backward(scope, {"y0": seed}, wrt=["x0"])["x0"].tolist() == [[-0.5, 0, 0.5, 0], [0] * 4, [0] * 4]

    replayed = net.forward(scope, {"x0": torch.zeros(3, 4), "x1": torch.ones_like(kept) * nonzero})
    assert replayed["y0"].tolist() == [[0.25] * 4] * 3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_additive_mask_is_refused_by_a_replayed_plan_too(dtype, device):
    net, scope, feeds = one_layer(Softmax(), [torch.zeros(2, 2), torch.ones(2, 2, dtype=dtype).tril()], dtype, device)
    for low in -math.inf, torch.finfo(dtype).min, -1e4, -100:
        assert net.predict(scope, feeds)["y0"].tolist() == [[1, 0], [0.5, 0.5]]
        with pytest.raises(td.Error, match=r"(?s)tested.*additive.*mask == 0"):
            net.predict(scope, feeds | {"x1": torch.full((2, 2), low, dtype=dtype).triu(1)})
            net.state_dict(scope)  # on a GPU the error comes late
    assert not net.predict(scope, feeds | {"x1": torch.zeros(2, 2, dtype=dtype)})["y0"].any()


@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (ELU(alpha=2), lambda x: F.elu(x, 2)),
        (BNLL(), F.softplus),
        (Log(scale=1e-2, shift=1), lambda x: (x / 100).log1p()),
    ],
)
def test_small_tops_and_diffs_keep_their_digits(layer, reference):
    x = -torch.logspace(-30, 1.8, 200, dtype=torch.float64).float().double().requires_grad_()
    net, scope, feeds = one_layer(layer, [x], torch.float32)
    top = reference(x)
    assert_close(net.forward(scope, feeds)["y0"], top.float(), rtol=1e-6, atol=0)
    diffs = net.backward(scope, {"y0": torch.ones(200)}, wrt=["x0"])["x0"], torch.autograd.grad(top.sum(), x)[0].float()
    assert_close(*diffs, rtol=1e-6, atol=0)


def test_a_nan_that_takes_part_spoils_only_the_places_that_take_part():
    net, scope, feeds = one_layer(Softmax(), [torch.tensor([[math.nan, 1, 2]]), torch.tensor([1, 1, 0])])
    expected = torch.tensor([[math.nan, math.nan, 0]], dtype=torch.float64)
    assert_close(net.forward(scope, feeds)["y0"], expected, equal_nan=True)
    assert_close(net.backward(scope, {"y0": torch.ones(1, 3)}, wrt=["x0"])["x0"], expected, equal_nan=True)


def test_a_mask_has_no_gradient():
    net, scope, feeds = one_layer(Softmax(), draw((2, 3), (3,)))
    net.forward(scope, feeds)
    with pytest.raises(td.Error, match="no gradient"):
        net.backward(scope, {"y0": torch.ones(2, 3)}, wrt=["x1"])


@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (Clip(min=-0.5, max=1), lambda x: F.hardtanh(x, -0.5, 1)),
        (Swish(), F.silu),
        (Swish(beta=-2), lambda x: F.silu(-2 * x) / -2),
        (ELU(alpha=-0.5), lambda x: F.elu(x, -0.5)),
        (BNLL(), F.softplus),
        (PReLU(), F.prelu),
        (MVN(eps=0.5), lambda x: (x - x.mean((2, 3), True)) / (x.std((2, 3), correction=0, keepdim=True) + 0.5)),
    ],
    ids=lambda value: getattr(value, "type", ""),
)
def test_layers_that_keep_the_shape(layer, reference):
    assert_matches(layer, draw((2, 3, 4, 5)), lambda *leaves: [reference(*leaves)])


def test_sigmoid_cross_entropy_has_a_gradient_for_its_targets_too():
    scores, targets = draw((3, 4), (3, 4))
    assert_matches(
        SigmoidCrossEntropyLoss(),
        [scores, targets.sigmoid()],
        lambda x, p: [F.binary_cross_entropy_with_logits(x, p, reduction="sum") / 3],
    )


def test_infogain_is_a_cross_entropy_with_soft_targets():
    scores, matrix = draw((2, 3, 4), (4, 4))
    labels = torch.tensor([[0, 3, 3], [1, 0, 2]])
    assert_matches(
        InfogainLoss(axis=-1, normalization="BATCH_SIZE"),
        [scores, labels.double(), matrix],
        lambda x, _, gains: [F.cross_entropy(x.flatten(0, 1), gains[labels.flatten()])],
    )
