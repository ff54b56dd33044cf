"""Writes a folder of pickled nets and modules, with the numbers that they give."""

import pickle
import sys
from pathlib import Path

import torch

import torchdag as td
from torchdag import layers

PYTHON_NET = """
input: "x" input_shape { dim: 2 dim: 3 }
layer { name: "y" type: "Python" bottom: "x" top: "y" python_param { module: "stored_layer" layer: "Twice" } }
"""


def image_net():
    """With a shared parameter, statistics, and a layer that is frozen in its module."""
    b, shared = td.Builder("image"), td.ParamSpec(name="filters")
    top = b.input("x", (2, 3, 6, 6))
    for name in "first", "second.conv":
        top = b.add(layers.Convolution(num_output=3, kernel_size=3, pad=1), top, name=name, params=shared)
        top = b.add(layers.BatchNorm(), b.add(layers.PReLU(), top, name=f"{name} slopes"), name=f"{name} norm")
    b.add(layers.Pooling(kernel_size=3, stride=2), top, name="y")
    return b.build()


def sequence_net():
    cell = td.cells.layer_norm_lstm(3, 4, batch=2, name="cell")
    b = td.Builder("sequence")
    h = b.embed(td.unroll(cell, td.cells.states(cell), ["h"], reverse=True), {"x": b.input("x", (5, 2, 3))})["h"]
    b.add(layers.InnerProduct(num_output=2, axis=2), h, name="y")
    return b.build(executor="dag")


def data_net():
    """Its module has a place in the data to remember."""
    b = td.Builder("data")
    noise = b.add(td.data.DummyData(shape=((2, 3),), data_filler=(layers.Filler("gaussian"),)), name="noise")
    b.add(layers.InnerProduct(num_output=2), b.add(layers.Add(), noise, b.input("x", (2, 3))), name="y")
    return b.build()


def results(net, module):
    """The net's output, and the module's output, gradients and state after a step."""
    x = torch.arange(torch.Size(net.shapes["x"]).numel()).sin().view(net.shapes["x"])
    net.init(scope := td.Scope(), seed=3)
    found = {"net": net.predict(scope, {"x": x})["y"]}
    y = module(x.requires_grad_())
    y.square().sum().backward()
    found |= {"module": y.detach(), "x.grad": x.grad, **module.state_dict()}
    return found | {f"{name}.grad": it.grad for name, it in module.named_parameters() if it.requires_grad}


def record(folder):
    expected = {}
    for name, net in {
        "image": image_net(),
        "sequence": sequence_net(),
        "data": data_net(),
        "python": td.Net.parse(PYTHON_NET, allow_python=True),
    }.items():
        net.init(scope := td.Scope(), seed=1)
        if name == "image":
            scope.freeze("first slopes")
            scope.freeze("first norm")
        module = td.as_module(net, scope, ["y"])
        module(torch.ones(net.shapes["x"]))
        (folder / f"{name}.net.pickle").write_bytes(pickle.dumps(net))
        torch.save(module, folder / f"{name}.module.pt")
        expected[name] = results(net, module)
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"{sys.argv[1]}-pickles")
    folder.mkdir()
    record(folder)
