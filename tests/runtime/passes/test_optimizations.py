"""No optimisation changes a result by more than rounding. The nets are float32, which our own kernels need."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close

import torchdag as td
from torchdag import cells
from torchdag.layers import (
    LRN,
    LSTM,
    BatchNorm,
    Concat,
    Convolution,
    Dropout,
    Eltwise,
    EuclideanLoss,
    Filler,
    InnerProduct,
    Pooling,
    ReLU,
    Scale,
    SoftmaxWithLoss,
)

FRAMES, BATCH, CLASSES = 9, 4, 5


def convolve(b, x, outputs, size, **options):
    options = {"pad": size // 2, "bias_filler": Filler("gaussian", std=0.1), **options}
    return b.add(Convolution(num_output=outputs, kernel_size=size, **options), x)


def normalize(b, x):
    scale = Scale(bias_term=True, filler=Filler("uniform", min=0.5, max=1.5))
    return b.add(scale, b.add(BatchNorm(moving_average_fraction=0.5), x))


def classify(b, x):
    scores = b.add(InnerProduct(num_output=CLASSES), x, name="y")
    b.add(SoftmaxWithLoss(), scores, b.input("label", (BATCH,)), name="loss")
    return b.build()


def residual(b):
    x = b.add(ReLU(), normalize(b, convolve(b, b.input("x", (BATCH, 3, 13, 12)), 16, 5, stride=2)))
    x = b.add(Pooling(kernel_size=3, stride=2), x)
    for outputs, stride in ((16, 1), (24, 2)):
        branch = b.add(ReLU(), normalize(b, convolve(b, x, outputs, 3, stride=stride, bias_term=False)))
        branch = normalize(b, convolve(b, branch, outputs, 3, bias_term=False))
        shortcut = x if stride == 1 else normalize(b, convolve(b, x, outputs, 1, stride=stride))
        x = b.add(ReLU(), b.add(Eltwise(), shortcut, branch))
    return classify(b, b.add(Pooling(pool="AVE", global_pooling=True), x))


def inception(b):
    def unit(x, outputs, size):
        top = convolve(b, x, outputs, size)
        return b.add(ReLU(), top, top=top.name)

    x = b.add(LRN(alpha=0.5), b.add(Pooling(kernel_size=3, stride=2), unit(b.input("x", (BATCH, 3, 11, 12)), 18, 3)))
    for _ in range(2):
        pooled = b.add(Pooling(kernel_size=3, pad=1), x)
        x = b.add(Concat(), unit(x, 8, 1), unit(unit(x, 6, 1), 17, 3), unit(unit(x, 2, 1), 3, 5), unit(pooled, 4, 1))
    x = b.add(LRN(local_size=3, norm_region="WITHIN_CHANNEL"), x)
    return classify(b, b.add(Dropout(), b.add(Pooling(pool="AVE", kernel_size=3, stride=2, pad=1), x)))


def depthwise(b):
    x = b.add(ReLU(), convolve(b, b.input("x", (BATCH, 3, 9, 10)), 20, 3))
    for outputs, options in ((16, {"stride": 2}), (12, {"dilation": 2, "pad": 2})):
        x = b.add(ReLU(), normalize(b, convolve(b, x, x.shape[1], 3, group=x.shape[1], **options)))
        x = b.add(ReLU(negative_slope=0.1), convolve(b, x, outputs, 1, group=2))
    return classify(b, b.add(Pooling(global_pooling=True), x))


def regress(b, h):
    y = b.add(InnerProduct(num_output=3, axis=2), h, name="y")
    b.add(EuclideanLoss(), y, b.input("target", y.shape), name="loss")
    return b.build()


def recurrent(make_cell, hidden, **options):
    def build(b):
        cell = make_cell(6, hidden, batch=BATCH)
        inputs = {"x": b.input("x", (FRAMES, BATCH, 6))}
        inputs |= {name: b.input(name, (FRAMES, BATCH)) for name in ("reset", "mask") if name in options}
        return regress(b, b.embed(td.unroll(cell, cells.states(cell), ["h"], **options), inputs)["h"])

    return build


def caffe_lstm(b):
    layer = LSTM(num_output=16, weight_filler=Filler("uniform", min=-0.3, max=0.3))
    return regress(b, b.add(layer, b.input("x", (FRAMES, BATCH, 6)), b.input("mask", (FRAMES, BATCH))))


NETS = {
    "residual": residual,
    "inception": inception,
    "depthwise": depthwise,
    "lstm": recurrent(cells.lstm, 32),  # wide enough for its weights to be packed in groups
    "gru": recurrent(cells.gru, 10, reverse=True, reset="reset", mask="mask"),
    "layer_norm_lstm": recurrent(cells.layer_norm_lstm, 12, recompute=True),
    "caffe_lstm": caffe_lstm,
}


def feeds_for(net, seed):
    generator, limits = torch.Generator().manual_seed(seed), {"label": CLASSES, "reset": 2, "mask": 2}
    return {
        name: torch.randint(limits[name], net.shapes[name], generator=generator)
        if name in limits
        else torch.randn(net.shapes[name], generator=generator)
        for name in net.inputs
    }


@cache
def results(name, device, disable):
    net = NETS[name](td.Builder(name)).with_state(disable=disable)
    net.init(scope := td.Scope(device))

    def params(part):
        return {name: [getattr(blob, part).clone() for blob in blobs] for name, blobs in net.params(scope).items()}

    found = {"predict": net.predict(scope, feeds_for(net, 0), ["y", "loss"])}
    found["forward"] = net.forward(scope, feeds_for(net, 1))
    found["blobs"] = {blob: scope[blob].data.clone() for blob in net.shapes}
    found["backward"] = net.backward(scope, wrt=["x"])
    found["parameter diffs"] = params("diff")
    solver = td.Solver(net, scope, td.SGD(lr=0.01, momentum=0.9))
    found["steps"] = [solver.step(feeds_for(net, seed)) for seed in (2, 3)]
    found["parameters"] = params("data")
    found["test phase"] = net.with_state(phase="test", disable=disable).predict(scope, feeds_for(net, 4), ["y"])
    return found


@pytest.mark.parametrize("off", [*td.Net.OPTIMIZATIONS, "all"])
@pytest.mark.parametrize("name", NETS)
def test_switching_optimizations_off_changes_no_result(name, off, device):
    disable = td.Net.OPTIMIZATIONS if off == "all" else (off,)
    assert_close(results(name, device, disable), results(name, device, ()), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("window", [(-torch.inf, -torch.inf), (1, torch.nan)], ids=["masked", "nan"])
def test_direct_pooling_changes_no_result_that_is_not_finite(window, device):
    b, x, found = td.Builder(), torch.tensor(window).view(1, 1, 1, 2), []
    b.add(Pooling(global_pooling=True), b.input("x", x.shape), name="y")
    for disable in ([], ["direct_pooling"]):
        net, scope = b.build(disable=disable), td.Scope(device)
        found.append((net.forward(scope, {"x": x}), net.backward(scope, {"y": torch.ones(1, 1, 1, 1)}, ["x"])))
    assert_close(*found, equal_nan=True)
