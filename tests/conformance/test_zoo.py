"""Published models, which are not in the repository. TORCHDAG_ZOO names the folder that has a folder for each.

A model has `deploy.prototxt`, and either `weights.caffemodel` with `expected.npz`, or `shapes.json`.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from conformance.test_conformance import assert_matches, section
from nets import new_plans

import torchdag as td

ZOO = os.environ.get("TORCHDAG_ZOO")
TRAINED = [
    "hyperlpr-characters",
    "hyperlpr-finemapping-fp16",
    "lenet-v1",
    "mtcnn-onet",
    "mtcnn-pnet",
    "mtcnn-rnet",
    "retinaface-widerface",
    "ultraface-rfb-320",
    "wechat-qr-detect",
    "wechat-qr-sr",
    "yufacedetectnet-v1",
]
DEFINITIONS = [
    "alexnet",
    "caffenet",
    "colorization-interactive",
    "densenet-121",
    "fcn-8s",
    "googlenet",
    "hed",
    "mobilenet-ssd",
    "mobilenet-v2",
    "res10-face-ssd",
    "resnet-50",
    "squeezenet-1.1",
    "vgg-16-v1",
]

pytestmark = pytest.mark.skipif(not ZOO, reason="TORCHDAG_ZOO does not name the folder of models")


def start(model, device):
    folder = Path(ZOO) / model
    net, scope = td.Net.load(folder / "deploy.prototxt"), td.Scope(device=device)
    net.init(scope)
    return folder, net, scope


def detection_tops(net):
    return [top for layer in net.layers if layer.type == "DetectionOutput" for top in layer.tops]


@pytest.mark.parametrize("model", TRAINED)
def test_a_trained_model_gives_the_recorded_outputs(model, device):
    folder, net, scope = start(model, device)
    net.load_weights(scope, folder / "weights.caffemodel")
    arrays = np.load(folder / "expected.npz")
    inputs, wanted = section(arrays, "input"), section(arrays, "output")
    for run in (net.forward, *[net.predict] * 3):
        run(scope, {name: value * 0.5 for name, value in inputs.items()})  # exposes a plan that froze what it saw
        got = {name: top.cpu() for name, top in run(scope, inputs).items()}
        for name in detection_tops(net):  # rows with nearly equal scores may come in any order
            assert got[name].shape == wanted[name].shape
            got[name] = got[name][:, :, torch.cdist(wanted[name][0, 0].double(), got[name][0, 0].double()).argmin(1)]
        assert_matches(got, wanted)


@pytest.mark.parametrize("model", DEFINITIONS)
def test_a_definition_has_the_recorded_shapes(model, device):
    folder, net, scope = start(model, device)
    wanted = json.loads((folder / "shapes.json").read_text())
    params = {layer: [list(blob.shape) for blob in blobs] for layer, blobs in net.params(scope).items()}
    assert {layer: params.get(layer) for layer in wanted["params"]} == wanted["params"]
    outputs = net.predict(scope, {name: torch.rand(net.shapes[name]) for name in net.inputs})
    shapes = {name: list(top.shape) for name, top in outputs.items()}
    for name in detection_tops(net):  # the record has the most rows that there can be
        assert shapes[name][2] <= wanted["outputs"][name][2]
        shapes[name][2] = net.shapes[name][2]
    assert shapes == wanted["outputs"]


# The others end in an InnerProduct, which fixes the image's size. Those take other batch sizes.
ANY_IMAGE_SIZE = [
    *("mtcnn-pnet", "retinaface-widerface", "ultraface-rfb-320", "wechat-qr-detect", "wechat-qr-sr"),
    *("yufacedetectnet-v1", "colorization-interactive", "densenet-121", "fcn-8s", "hed", "mobilenet-ssd"),
    *("mobilenet-v2", "res10-face-ssd", "squeezenet-1.1"),
]


def with_weights(model, device):
    folder, net, scope = start(model, device)
    if model in TRAINED:
        net.load_weights(scope, folder / "weights.caffemodel")
        return net, scope
    kinds, generator = {layer.name: layer.type for layer in net.layers}, torch.Generator().manual_seed(0)
    for layer, blobs in net.params(scope).items():
        for index, blob in enumerate(blobs):
            is_gain = (kinds[layer], index > 0) in (("BatchNorm", True), ("Scale", False))
            size = blob.data[0].numel() ** -0.5 if blob.data.dim() > 1 else 0.01
            blob.data = torch.randn(blob.shape, generator=generator) * size + is_gain
    return net, scope


@pytest.mark.parametrize("model", [*TRAINED, *DEFINITIONS])
def test_a_plan_made_for_one_size_is_right_for_another(model, device):
    """The reference is recorded for its one shape, and runs torch's own kernels with no pass."""
    net, scope = with_weights(model, device)
    reference, generator = net.with_state(disable=td.Net.OPTIMIZATIONS), torch.Generator().manual_seed(0)
    detections = [layer for layer in net.layers if layer.type == "DetectionOutput"]
    outputs = [name for layer in detections for name in layer.bottoms] or None  # scores may tie in random nets

    def feeds(batch, height, width):
        shapes = [net.shapes[name] for name in net.inputs]
        if model in ANY_IMAGE_SIZE:
            shapes = [(1, shape[1], height, width) for shape in shapes]
        else:
            shapes = [(batch, *shape[1:]) for shape in shapes]
        return {name: torch.rand(shape, generator=generator) for name, shape in zip(net.inputs, shapes, strict=True)}

    large = model in ("mobilenet-ssd", "res10-face-ssd", "wechat-qr-detect")  # so that no feature map is one cell
    extra = 200 if large else 0
    net.predict(scope, feeds(3, 96 + extra, 128 + extra), outputs)
    other = feeds(2, 128 + extra, 96 + extra)
    with new_plans() as plans:
        got = net.predict(scope, other, outputs)
    assert not plans
    for name, wanted in reference.predict(scope, other, outputs).items():
        torch.testing.assert_close(got[name], wanted, rtol=0, atol=2e-4 * wanted.abs().max().item())
