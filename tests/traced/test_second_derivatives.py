"""A loss that holds `torch.autograd.grad` has the gradients that autograd gives it."""

import pytest
import torch
from against_autograd import assert_agrees
from torch.nn import functional as F

import torchdag as td

ACTIVATIONS = [
    *(torch.tanh, torch.sigmoid, torch.sin, torch.exp, torch.erf, torch.atan, torch.abs, torch.square),
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.gelu, F.silu, F.mish, F.softplus, F.softsign),
    *(F.logsigmoid, F.hardtanh, F.hardswish, F.tanhshrink, F.glu, F.normalize),
]
FUNCTIONS = {
    **{function.__name__: lambda x, w, function=function: function(x @ w) for function in ACTIVATIONS},
    "tanh gelu": lambda x, w: F.gelu(x @ w, approximate="tanh"),
    "softmax": lambda x, w: (x @ w).softmax(1),
    "log_softmax": lambda x, w: (x @ w).log_softmax(1),
    "logsumexp": lambda x, w: (x @ w).logsumexp(1),
    "layer_norm": lambda x, w: F.layer_norm(x, (4,), w[0], w[1]),
    "batch_norm": lambda x, w: F.batch_norm(x, None, None, w[0], w[1], training=True),
    "group_norm": lambda x, w: F.group_norm((x[:, :, None] * w), 2, w[0], w[1]),
    "rms_norm": lambda x, w: F.rms_norm(x, (4,), w[0]),
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "bmm": lambda x, w: torch.bmm(x[:, None], w * x[:, :, None]),
    "einsum": lambda x, w: torch.einsum("bi,ij,bj->b", x, w, x),
    "mv and dot": lambda x, w: (x @ w[0]).dot(x[:, 0]),
    "quotient": lambda x, w: x / (1 + (x @ w) ** 2).sqrt(),
    "parts": lambda x, w: torch.cat([x[:, :1] * x[:, 2:], x @ w], 1),
    "convolution": lambda x, w: F.conv1d(x[:, None], w[:, None, :3], w[0], stride=2, padding=1),
    "deconvolution": lambda x, w: F.conv_transpose1d(x[:, None], w[None], w[0], stride=2),
    "attention": lambda x, w: F.scaled_dot_product_attention(x @ w, x, x),
}


def derivative(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def inputs(rows):
    return torch.randn(rows, 4, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64) / 2


def check(function):
    torch.manual_seed(0)
    net, scope = td.from_torch(function, *inputs(3))
    for rows in (3, 5):
        assert_agrees(net, scope, function, inputs(rows))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_penalty_on_the_gradient(name):
    check(lambda x, w: (derivative(FUNCTIONS[name](x, w).sin(), x).square().sum(),))


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "sin", "gelu", "softplus", "softmax", "einsum", "parts"])
def test_a_loss_of_the_second_derivative(name):
    check(lambda x, w: (derivative(derivative(FUNCTIONS[name](x, w).sin(), x), x).square().mean(),))


def test_without_create_graph_the_gradient_is_a_constant():
    check(lambda x, w: (torch.autograd.grad((x @ w).tanh().sum(), x)[0] * x,))
