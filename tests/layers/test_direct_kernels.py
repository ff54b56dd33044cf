"""Our own convolution and pooling kernels, which only float32 on the CPU takes, on random geometries."""

import random

import pytest
import torch
from nets import ready
from torch.nn import functional as F
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Convolution, LayerNorm, Pooling


def whole_numbers(shape):
    """Every order of summing gives these the same result."""
    return torch.randint(-3, 4, shape).float()


def one_layer(layer, shape, **options):
    b = td.Builder()
    b.add(layer, b.input("x", shape), name="y")
    return b.build(**options)


@pytest.mark.parametrize("seed", range(110))
def test_a_convolution_equals_torchs(seed):
    rng = random.Random(seed)
    axes, group = rng.choice([1, 2, 2, 2, 3]), rng.choice([1, 1, 1, 2, 3, 20])
    inputs, outputs = (group * rng.choice([1, 1, 3, 16, 21, 70][: 6 if group < 20 else 3]) for _ in range(2))
    kernel, stride, pad, dilation = (
        tuple(rng.choice(choices) for _ in range(axes))
        for choices in ([1, 2, 3, 5], [1, 1, 2, 3], [0, 1, 2, 4], [1, 1, 1, 2])
    )
    if seed >= 80:  # without padding, a narrow top's diff is scattered
        group, kernel = 1, (*kernel[:-1], rng.choice([3, 5]))
        stride, pad, dilation = (*stride[:-1], 1), (*pad[:-1], 0), (*dilation[:-1], 1)
    sizes = (
        max(1, (k - 1) * d + 1 - 2 * p) + rng.randrange(12 // axes)
        for k, p, d in zip(kernel, pad, dilation, strict=True)
    )
    x = whole_numbers((rng.choice([1, 2, 6]), inputs, *sizes))
    options = {"stride": stride, "dilation": dilation}
    layer = Convolution(num_output=outputs, kernel_size=kernel, pad=pad, group=group, bias_term=seed % 3 > 0, **options)
    net = one_layer(layer, x.shape)
    scope = ready(net, dtype=torch.float32)
    blobs = net.params(scope)["y"]
    for blob in blobs:
        blob.data = whole_numbers(blob.shape)

    leaves = [tensor.double().requires_grad_() for tensor in (x, *(blob.data for blob in blobs))]
    y = getattr(F, f"conv{axes}d")(*leaves, padding=pad, groups=group, **options)
    y.backward(seed_diff := whole_numbers(y.shape))
    assert torch.equal(net.predict(scope, {"x": x})["y"], y)
    assert torch.equal(net.forward(scope, {"x": x})["y"], y)
    diffs = [net.backward(scope, {"y": seed_diff}, ["x"])["x"], *(blob.diff for blob in blobs)]
    assert_close(diffs, [leaf.grad.float() for leaf in leaves], rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(40))
def test_max_pooling_equals_that_by_torchs_kernel_ties_included(seed):
    rng = random.Random(seed)
    options = {"round_mode": rng.choice(["CEIL", "FLOOR"])}
    for side in "hw":
        kernel = rng.randint(1, 4)
        options |= {f"kernel_{side}": kernel, f"stride_{side}": rng.randint(1, 4), f"pad_{side}": rng.randrange(kernel)}
    x = whole_numbers((rng.randint(1, 3), rng.choice([1, 3, 16, 21]), rng.randint(4, 9), rng.randint(4, 9)))
    layer = Pooling(**options) if seed else Pooling(global_pooling=True)
    seed_diff, results = whole_numbers(one_layer(layer, x.shape).shapes["y"]), []
    for disable in ([], ["direct_pooling"]):
        net, scope = one_layer(layer, x.shape, disable=disable), td.Scope()
        values = net.predict(scope, {"x": x}), net.forward(scope, {"x": x})
        results.append((*values, net.backward(scope, {"y": seed_diff}, ["x"])))
    assert_close(*results, rtol=0, atol=0)


def test_one_element_wins_a_window_with_more_places_than_float32_can_count():
    x = torch.zeros(1, 1, 4097, 4096)
    x[0, 0, -1, -4] = 1
    net, scope = one_layer(Pooling(global_pooling=True), x.shape), td.Scope()
    assert torch.equal(net.backward(scope, net.forward(scope, {"x": x}), ["x"])["x"], x)


@pytest.mark.parametrize("width", [7, 1000, 5000])
def test_layer_norm_makes_zeros_of_a_constant_row(width):
    x = torch.tensor([[123.1], [-0.7], [98765.4]]).expand(3, width)
    net = one_layer(LayerNorm(scale_term=False, bias_term=False), x.shape)
    assert not net.predict(td.Scope(), {"x": x})["y"].any()


@pytest.mark.parametrize(("scale", "eps"), [(1e20, 1e-5), (3e37, 1e-5), (1e-25, 0)])
def test_layer_norm_takes_rows_whose_squares_leave_float32(scale, eps):
    x, seed_diff = torch.randn(2, 3, 40, generator=torch.Generator().manual_seed(0))
    x[1] *= scale
    net, scope = one_layer(LayerNorm(eps=eps, scale_term=False, bias_term=False), x.shape), td.Scope()
    traced, _ = td.from_torch(lambda x: {"y": F.layer_norm(x, [40], eps=eps)}, x)
    y = F.layer_norm(leaf := x.double().requires_grad_(), [40], eps=eps)
    y.backward(seed_diff)
    unit = torch.tensor([[1], [scale], [1]])
    for each in net, traced:
        assert_close(each.forward(scope, {"x": x})["y"], y.float())
        assert_close(each.backward(scope, {"y": seed_diff}, ["x"])["x"] * unit, leaf.grad.float() * unit)


@pytest.mark.parametrize(("stride", "pad", "group"), [(1, 0, 1), (1, 1, 1), (2, 0, 1), (2, 1, 2), (3, 2, 1)])
def test_an_infinite_weight_reaches_only_the_diffs_that_it_touches(stride, pad, group):
    x = torch.ones(2, 4, 7, 6)
    net = one_layer(Convolution(num_output=4, kernel_size=3, stride=stride, pad=pad, group=group), x.shape)
    scope = ready(net, dtype=torch.float32)
    weight, seed_diff = net.params(scope)["y"][0].data, torch.ones(net.shapes["y"])
    for tap in range(9):
        weight.fill_(1)[3, 1, tap // 3, tap % 3] = torch.inf
        leaf = x.double().requires_grad_()
        F.conv2d(leaf, weight.double(), None, stride, pad, 1, group).backward(seed_diff)
        net.forward(scope, {"x": x})
        assert torch.equal(net.backward(scope, {"y": seed_diff}, ["x"])["x"], leaf.grad)
