"""Writes a folder of pickled nets, modules, scopes and solvers, with the numbers that they give."""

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


def solver():
    """In a child scope, with data layers, random draws, statistics, a test net, and a weight that started late."""
    b, shared = td.Builder("training"), td.ParamSpec(name="tied")
    noise = td.data.DummyData(shape=((4, 3), (4, 3)), data_filler=(layers.Filler("gaussian"),))
    top, target = b.add(noise, name="noise", tops=["x", "target"])
    for name in "first", "second":
        top = b.add(layers.InnerProduct(num_output=3, bias_term=False), top, name=name, params=shared)
        top = b.add(layers.Dropout(dropout_ratio=0.2), b.add(layers.BatchNorm(), top, name=f"{name} norm"))
    b.add(layers.EuclideanLoss(), b.add(layers.InnerProduct(num_output=3), top, name="y"), target, name="loss")
    net, root = b.build(), td.Scope()
    net.init(root, seed=2)
    optimizer = td.AdamW(lr=0.1, schedule=td.schedules.Warmup(2, td.schedules.Cosine(10), start_factor=0.5))
    made = td.Solver(net, root.child(), optimizer, clip_gradients=1, tests=[(net.with_state(phase="test"), 2)])
    made.scope.freeze("y")
    made.solve(max_iter=3, progress=False)
    made.scope.unfreeze("y", 0)
    net.forward(made.scope)
    net.backward(made.scope)
    return made


def training_results(scope, solver):
    """The scope's diffs after one more backward; and the solver's losses, weights and test after three more steps."""
    net = solver.net
    net.forward(scope)
    net.backward(scope)
    return {
        "diffs": {name: [blob.diff.clone() for blob in blobs] for name, blobs in net.params(scope).items()},
        "steps": [solver.step() for _ in range(3)],
        "weights": net.state_dict(solver.scope),
        "test": solver.test(),
    }


def results(net, module):
    """The net's output, and the module's output, gradients and state after a step."""
    x = torch.arange(torch.Size(net.shapes["x"]).numel()).sin().view(net.shapes["x"])
    net.init(scope := td.Scope(), seed=3)
    found = {"net": net.predict(scope, {"x": x})["y"]}
    y = module(x.requires_grad_())
    y.square().sum().backward()
    found |= {"module": y.detach(), "x.grad": x.grad, **module.state_dict()}
    return found | {f"{name}.grad": it.grad for name, it in module.named_parameters() if it.requires_grad}


def traced_net():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.GELU())
    b = td.Builder("traced")
    hidden = b.embed(td.from_torch(model, torch.ones(5, 3))[0], {"input": b.input("x", (5, 3))})["output"]
    b.apply(torch.nn.Linear(4, 2), hidden.sigmoid() * hidden, name="y")
    return b.build()


def record(folder):
    expected = {}
    for name, net in {
        "image": image_net(),
        "sequence": sequence_net(),
        "data": data_net(),
        "python": td.Net.parse(PYTHON_NET, allow_python=True),
        "traced": traced_net(),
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
    trained = solver()
    (folder / "scope.pickle").write_bytes(pickle.dumps(trained.scope))
    (folder / "solver.pickle").write_bytes(pickle.dumps(trained))
    expected["training"] = training_results(solver().scope, trained)
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"{sys.argv[1]}-pickles")
    folder.mkdir()
    record(folder)
