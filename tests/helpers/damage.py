"""Small files of every kind, what a user does with each, and seeded ways to damage them."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import torchdag as td
from torchdag.data import read_mean
from torchdag.formats.blobs import encode_blob

CONFORMANCE = Path(__file__).parents[1] / "conformance"
NUMBERS = [b"0", b"1", b"2", b"7", b"-1", b"-3", b"0.5", b"1e39", b"nan", b"-inf", b"4294967295", b"1000000000000"]
TOKEN = re.compile(rb'"[^"\n]*"|[-\w.]+|\S')
NUMBER = re.compile(rb"(?<=[: \[])-?\d[\d.e-]*")

SOLVER = """
base_lr: 0.01 lr_policy: "step" gamma: 0.5 stepsize: 2 type: "Adam" momentum: 0.9 iter_size: 1 average_loss: 2
test_iter: 1 test_interval: 2 max_iter: 2 display: 1 clip_gradients: 10 random_seed: 3 snapshot_after_train: false
net_param {
  layer {
    name: "data" type: "DummyData" top: "x" top: "cont"
    dummy_data_param {
      shape { dim: 3 dim: 2 dim: 4 } shape { dim: 3 dim: 2 } data_filler { type: "uniform" } data_filler { value: 1 }
    }
  }
  layer {
    name: "rnn" type: "RNN" bottom: "x" bottom: "cont" top: "h"
    recurrent_param { num_output: 2 weight_filler { type: "xavier" } }
  }
  layer { name: "norm" type: "BatchNorm" bottom: "h" top: "h" }
  layer { name: "loss" type: "Reduction" bottom: "h" top: "loss" loss_weight: 1 reduction_param { operation: SUMSQ } }
}
"""


def damage_bytes(data, random):
    start = random.randrange(len(data))
    end = start + random.choice([1, 1, 2, 4, 8, 32])
    head, middle, tail = data[:start], data[start:end], data[end:]
    flipped = bytes([middle[0] ^ 1 << random.randrange(8)]) + middle[1:]
    others = [flipped] * 3 + [random.randbytes(len(middle)), bytes(len(middle)), b"\xff" * len(middle), b"", middle * 2]
    return random.choice([head, *(head + other + tail for other in others)])


def damage_text(data, random):
    """Mostly in ways that still parse, which reach further."""
    kind = random.randrange(6)
    if kind == 0:
        return damage_bytes(data, random)
    if kind == 1:
        lines = data.splitlines(keepends=True)
        index = random.randrange(len(lines))
        lines[index : index + 1] = random.choice([[], [lines[index]] * 2, [random.choice(lines)]])
        return b"".join(lines)
    if kind == 2:
        tokens = list(TOKEN.finditer(data))
        old = random.choice(tokens)
        new = random.choice([b"", *(token[0] for token in tokens if (token[0][:1] == b'"') == (old[0][:1] == b'"'))])
    else:
        old, new = random.choice(list(NUMBER.finditer(data)) or [TOKEN.search(data)]), random.choice(NUMBERS)
    return data[: old.start()] + new + data[old.end() :]


class Sample(NamedTuple):
    path: Path
    data: bytes
    use: Callable[[Path], None]

    def damaged(self, random):
        return (damage_text if self.path.suffix == ".prototxt" else damage_bytes)(self.data, random)

    def survives(self, data):
        """Whether the content could be used. Any failure but a td.Error goes on to the caller."""
        self.path.write_bytes(data)
        try:
            self.use(self.path)
        except td.Error:
            return False
        finally:
            self.path.write_bytes(self.data)
        return True


def is_small(net):
    """Damage may also make a large net that is valid, and only slow."""
    return all(math.prod(size or 1 for size in shape) < 100_000 for shape in net.shapes.values())


def use_net(path):
    net, scope = td.Net.load(path), td.Scope()
    assert str(net) and td.Net.parse(net.to_prototxt()).shapes == net.shapes
    if is_small(net):
        net.init(scope)
        outputs = net.forward(scope, {name: torch.ones(net.shapes[name]) for name in net.inputs})
        net.backward(scope, outputs)


def use_solver(path):
    solver = td.Solver.load(path)
    if is_small(solver.net):
        feeds = {name: torch.ones(solver.net.shapes[name]) for name in solver.net.inputs}
        solver.solve([feeds] * 4, max_iter=2, progress=False, snapshot_prefix=None, snapshot=0)


def state_of(solver):
    """All that a snapshot holds, in a form that compares by bits."""
    prefix = Path(solver.settings.snapshot_prefix).with_name("probe")
    state = Path(solver.snapshot(prefix, "BINARYPROTO"))
    return state.read_bytes(), state.with_suffix(".caffemodel").read_bytes()


def samples(folder):
    """By kind of file."""

    def sample(name, use, data=None):
        path = folder / name
        if data is not None:
            path.write_bytes(re.sub(rb"(?m)^#.*\n", b"", data))
        return Sample(path, path.read_bytes(), use)

    def recorded(use, *groups):
        paths = sorted(path for group in groups for path in CONFORMANCE.glob(f"{group}/*.prototxt"))
        return [sample(path.name, use, path.read_bytes()) for path in paths]

    own_solver = sample("solver.prototxt", use_solver, SOLVER.encode())
    solver = td.Solver.load(own_solver.path)
    solver.solve(progress=False)
    states = [Path(solver.snapshot(format=format)) for format in ("BINARYPROTO", "HDF5")]
    models = [Path(str(state).replace("solverstate", "caffemodel")) for state in states]
    solver.net.save_weights(solver.scope, folder / "weights.safetensors")
    (folder / "mean.binaryproto").write_bytes(encode_blob(np.ones((1, 3, 2, 2), np.float32)))
    np.save(folder / "mean.npy", np.ones((3, 2, 2)))

    def loading(load):
        def use(path):
            solver.step()  # away from what the files hold
            before = state_of(solver)
            try:
                load(path)
            except td.Error:
                assert state_of(solver) == before, "a failed load changed the solver or its scope"
                raise
            try:
                solver.solve(max_iter=solver.iteration + 1, progress=False, test_interval=0)
                state_of(solver)
            except td.Error:
                solver.restore(folder / "whole_iter_2.solverstate")
                raise

        return use

    solver.snapshot(folder / "whole")
    load_weights, restore = loading(lambda path: solver.net.load_weights(solver.scope, path)), loading(solver.restore)
    binary_net = Path(__file__).parents[1] / "formats/from_caffe/net.caffemodel"
    (folder / "binary.caffemodel").write_bytes(binary_net.read_bytes())
    return {
        "net": recorded(use_net, "core", "graph", "hazard", "layers", "legacy", "recurrent"),
        "unrolled": [sample("unrolled.prototxt", use_net, unrolled().to_prototxt().encode())],
        "solver": [own_solver] * 10 + recorded(use_solver, "solver"),
        "binary_net": [sample("binary.caffemodel", use_net)],
        "caffemodel": [
            sample(models[0].name, load_weights),
            sample(models[0].name, loading(lambda _: solver.restore(states[0]))),
        ],
        "hdf5": [sample(models[1].name, load_weights)],
        "safetensors": [sample("weights.safetensors", load_weights)],
        "mean": [sample(name, read_mean) for name in ("mean.binaryproto", "mean.npy")],
        "state": [sample(states[0].name, restore)],
        "hdf5_state": [sample(states[1].name, restore)],
    }


def unrolled():
    b = td.Builder("cell")
    x, h = b.input("x", (2, 3)), b.input("h_prev", (2, 3))
    total = b.add(td.layers.Add(), x, b.add(td.layers.InnerProduct(num_output=3), h))
    b.add(td.layers.TanH(), b.add(td.layers.LayerNorm(), total), name="h")
    return td.unroll(b.build(), states={"h_prev": "h"}, outputs=["h"], reset="reset", mask="mask")
