"""Writes a folder of nets, weights and snapshots, with the numbers that they give."""

import os
import sys
from pathlib import Path
from typing import Literal

import numpy as np
import torch

import torchdag as td
from torchdag import layers

SOLVER = """net: "training.prototxt" type: "Adam" base_lr: 0.05 momentum: 0.9 lr_policy: "step" gamma: 0.5 stepsize: 3
random_seed: 7 max_iter: 8 average_loss: 6 test_iter: 1 test_interval: 2 snapshot_after_train: false
"""


@td.register_layer
class StoredGain(td.Layer):
    """A user's layer, with options of its own in the prototxt."""

    factors: tuple[float, ...] = ()
    side: Literal["BOTH", "UPPER"] = "BOTH"

    def forward(self, ctx, bottom):
        return bottom.clamp(min=0 if self.side == "UPPER" else -torch.inf) * sum(self.factors)


def image_net():
    """Caffe's own fields alone, with a shared parameter and statistics."""
    b, shared = td.Builder("image"), td.ParamSpec(name="filters", lr_mult=2)
    top = b.input("x", (2, 3, 6, 6))
    for name in "first", "second":
        top = b.add(layers.Convolution(num_output=3, kernel_size=3, pad=1), top, name=name, params=shared)
        top = b.add(layers.PReLU(), top, top=top.name, name=f"{name}_slopes")
    top = b.add(layers.Scale(bias_term=True), b.add(layers.BatchNorm(), top, name="norm"), name="gain")
    b.add(layers.Pooling(kernel_size=3, stride=2), top, name="y")
    return b.build(phase="test")


def sequence_net():
    """Our extensions to the schema."""
    cell = td.cells.layer_norm_lstm(3, 4, batch=2, name="cell")
    rnn = td.unroll(cell, td.cells.states(cell), ["h"], mask="mask", reset="reset", reverse=True, recompute=True)
    b = td.Builder("sequence")
    inputs = {"x": b.input("x", (5, 2, 3)), "mask": b.input("mask", (5, 2)), "reset": b.input("reset", (5, 2))}
    h = b.embed(rnn, inputs, name="back")["h"]
    scores = b.add(layers.MatMul(transpose_b=True), h, h, execution_chain="chain")
    b.add(StoredGain(factors=(0.1, 2.0), side="UPPER"), scores, name="y")
    return b.build(phase="test", executor="dag", workers=2)


def training_net():
    """Its run depends on all that a snapshot adds to Caffe's: data position, random state and carried states."""
    b, fillers = td.Builder("training"), (layers.Filler("gaussian"), layers.Filler(value=1))
    x, cont = b.add(td.data.DummyData(shape=((3, 2, 4), (3, 2)), data_filler=fillers), name="data", tops=["x", "cont"])
    h = b.add(layers.Dropout(), b.add(layers.LSTM(num_output=4), x, cont, name="lstm"), name="drop")
    b.add(layers.EuclideanLoss(), b.add(layers.BatchNorm(), h, name="norm"), x, name="loss")
    return b.build()


def record():
    generator, expected = torch.Generator().manual_seed(0), {}
    for net in image_net(), sequence_net():
        net.init(scope := td.Scope())
        for blob in (blob for blobs in net.params(scope).values() for blob in blobs):
            blob.data = torch.rand(blob.shape, generator=generator) + 0.1
        net.save(f"{net.name}.prototxt")
        for suffix in "caffemodel", "h5", "safetensors":
            net.save_weights(scope, f"{net.name}.{suffix}")
        feeds = {name: torch.rand(net.shapes[name], generator=generator) for name in net.inputs}
        feeds = {name: values.round() if name in ("mask", "reset") else values for name, values in feeds.items()}
        expected |= {f"{net.name}/{name}": values for name, values in (feeds | net.predict(scope, feeds)).items()}

    training_net().save("training.prototxt")
    Path("solver.prototxt").write_text(SOLVER)
    solver, reports = td.Solver.load("solver.prototxt", progress=False), []
    solver.solve(max_iter=4)
    for format in "BINARYPROTO", "HDF5":
        solver.snapshot("training", format)
    solver.solve(callbacks=[reports.append])
    expected["training/losses"] = [report.loss for report in reports]
    np.savez("expected.npz", **expected)


if __name__ == "__main__":
    folder = Path(__file__).with_name(sys.argv[1])
    folder.mkdir(exist_ok=True)
    if any(folder.iterdir()):
        raise SystemExit(f"{folder} is recorded already.")
    os.chdir(folder)
    record()
