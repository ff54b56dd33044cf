"""Modules made from nets, each beside the same model in plain torch."""

import torch
from nets import ready
from torch import nn
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import BatchNorm, Eltwise, InnerProduct, TanH


def forked_net(**options):
    b = td.Builder("forked")
    h = b.add(TanH(), b.add(InnerProduct(num_output=4), b.input("x", (6, 5)), name="trunk"), name="h")
    h = b.add(Eltwise(operation="PROD"), h, b.input("gain", (6, 4)), name="gained")
    b.add(InnerProduct(num_output=3), h, name="left")
    b.add(InnerProduct(num_output=2), h, name="right")
    return b.build(**options)


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.left, self.right = nn.Linear(5, 4), nn.Linear(4, 3), nn.Linear(4, 2)

    def forward(self, x, gain):
        h = self.trunk(x).tanh() * gain
        return self.left(h), self.right(h)


def forked_pair(device="cpu", dtype=torch.float64, scope=None, **options):
    net = forked_net(**options)
    module, twin = td.as_module(net, scope or ready(net, device, dtype)), Forked().to(device, dtype)
    twin.load_state_dict(module.state_dict())
    return module, twin


def normed_net():
    b = td.Builder("normed")
    b.add(BatchNorm(), b.add(InnerProduct(num_output=4), b.input("x", (6, 5)), name="fc"), name="norm")
    return b.build()


def draw(*shape, seed=0, device="cpu", dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def inputs(seed=0, size=6, **place):
    return draw(size, 5, seed=seed, **place), draw(size, 4, seed=seed + 100, **place)


def loss_of(model, seed=0, size=6):
    like = next(model.parameters())
    left, right = model(*inputs(seed, size, device=like.device, dtype=like.dtype))
    return left.square().sum() + right.sin().sum()


def grads(model):
    return {name: None if it.grad is None else it.grad.clone() for name, it in model.named_parameters()}


def assert_alike(script, models, **tolerances):
    """The script returns the same for both models, and leaves them with the same parameters and gradients."""
    results = [(script(model), grads(model), dict(model.named_parameters())) for model in models]
    assert_close(*results, **tolerances)
    return results[0][0]
