"""Small nets that several test files use, and their torch autograd twins."""

from contextlib import contextmanager
from unittest import mock

import torch

import torchdag as td
from torchdag.layers import Eltwise, InnerProduct, SoftmaxWithLoss, TanH
from torchdag.runtime import engine


def residual_net(**options):
    """x -> fc1 -> tanh = h; h + fc2(h) = sum -> head -> loss."""
    b = td.Builder("residual")
    x, label = b.input("x", (6, 5)), b.input("label", (6,))
    h = b.add(TanH(), b.add(InnerProduct(num_output=4), x, name="fc1"), name="h")
    total = b.add(Eltwise(), h, b.add(InnerProduct(num_output=4), h, name="fc2"), name="sum")
    b.add(SoftmaxWithLoss(), b.add(InnerProduct(num_output=3), total, name="head"), label, name="loss")
    return b.build(**options)


def residual_twin(params, x, label):
    def linear(name, bottom):
        return bottom @ params[name][0].t() + params[name][1]

    h = torch.tanh(linear("fc1", x))
    total = h + linear("fc2", h)
    scores = linear("head", total)
    return {"h": h, "sum": total, "head": scores, "loss": torch.nn.functional.cross_entropy(scores, label)}


def batch(size=6, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 5, dtype=torch.float64, generator=generator)
    return {"x": x, "label": torch.randint(3, (size,), generator=generator)}


def ready(net, device="cpu", dtype=torch.float64):
    scope = td.Scope(device, dtype)
    net.init(scope)
    return scope


def leaves(net, scope):
    """Copies of the parameters for autograd."""
    return {
        name: [blob.data.cpu().clone().requires_grad_() for blob in blobs] for name, blobs in net.params(scope).items()
    }


def assert_diffs_match(net, scope, params, times=1):
    for name, blobs in net.params(scope).items():
        for blob, leaf in zip(blobs, params[name], strict=True):
            wanted = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad * times
            torch.testing.assert_close(blob.diff.cpu(), wanted, msg=lambda text: f"{name}: {text}")  # noqa: B023


def weights_of(solver):
    return [blob.data.cpu().clone() for blobs in solver.net.params(solver.scope).values() for blob in blobs]


def same_weights(first, second):
    return all(torch.equal(*pair) for pair in zip(weights_of(first), weights_of(second), strict=True))


@contextmanager
def new_plans():
    """Lists the plans that are made meanwhile."""
    made, make_plan = [], engine.make_plan

    def make_and_list(*arguments):
        made.append(make_plan(*arguments))
        return made[-1]

    with mock.patch.object(engine, "make_plan", make_and_list):
        yield made
