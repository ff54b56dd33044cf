"""The published models in onnxruntime and in OpenCV 5. See conformance/test_zoo.py for TORCHDAG_ZOO."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conformance.test_conformance import assert_matches, section
from conformance.test_zoo import DEFINITIONS, TRAINED, ZOO, pytestmark  # noqa: F401
from interop.test_onnx_layers import Exported

import torchdag as td

SMALLER = {"colorization-interactive": 64, "fcn-8s": 40, "hed": 75}  # they take any size, and their own is slow
LAST_TYPES = ("Softmax", "Sigmoid", "TanH", "DetectionOutput")


def trained(model):
    folder, scope = Path(ZOO) / model, td.Scope()
    net = td.Net.load(folder / "deploy.prototxt")
    net.load_weights(scope, folder / "weights.caffemodel")
    return net, scope, section(np.load(folder / "expected.npz"), "input")


def untrained(model):
    """Its weights keep the size of the values from layer to layer."""
    net, scope = td.Net.load(Path(ZOO) / model / "deploy.prototxt"), td.Scope()
    net.init(scope)
    generator, types = torch.Generator().manual_seed(0), {layer.name: layer.type for layer in net.layers}
    for layer, blobs in net.params(scope).items():
        for index, values in enumerate(blob.data for blob in blobs):
            if values.dim() > 1:
                bound = (6.5 / values[0].numel()) ** 0.5
                values.uniform_(-bound, bound, generator=generator)
            elif (types[layer], index) in (("BatchNorm", 1), ("BatchNorm", 2), ("Scale", 0), ("Normalize", 0)):
                values.uniform_(0.8, 1.2, generator=generator)
            else:
                values.uniform_(-0.1, 0.1, generator=generator)
    (name,) = net.inputs
    plane = [SMALLER.get(model, size) for size in net.shapes[name][2:]]
    return net, scope, {name: torch.randn(1, net.shapes[name][1], *plane, generator=generator)}


def with_a_second_image(feeds):
    return {name: torch.cat([images[:1].flip(3) * 0.9, images]) for name, images in feeds.items()}


@pytest.mark.parametrize("model", TRAINED + DEFINITIONS)
def test_a_model_predicts_in_onnxruntime(model, tmp_path):
    net, scope, feeds = (trained if model in TRAINED else untrained)(model)
    last = [layer for layer in net.layers if layer.type in LAST_TYPES]
    # A saturated last layer would hide differences, so its bottoms are compared too.
    blobs = list(dict.fromkeys([*net.outputs, *(bottom for layer in last for bottom in layer.bottoms)]))
    exported = Exported(net, scope, tmp_path, blobs, shapes={name: value.shape for name, value in feeds.items()})
    assert [shape[0] for shape in exported.inputs.values()] == ["batch"]
    for batch in (feeds, with_a_second_image(feeds)):
        got, wanted = exported(batch), net.predict(scope, batch, blobs)
        for layer in (layer for layer in last if layer.type == "DetectionOutput"):
            # Rounding may swap nearly equal scores, so the rows' order is judged on the very same bottoms.
            assert got[layer.tops[0]].shape == wanted[layer.tops[0]].shape
            wanted |= net.predict(scope, {bottom: got[bottom] for bottom in layer.bottoms}, layer.tops)
            torch.testing.assert_close(got[layer.tops[0]], wanted[layer.tops[0]], rtol=1e-4, atol=1e-4)
        assert all(top.numel() and top.isfinite().all() for top in wanted.values())
        assert_matches(got, wanted)
    assert any(len(top) == 1 or (top[0] - top[1]).abs().max() > 2e-3 * top.abs().max() for top in wanted.values())
    exported.path.unlink()


@pytest.mark.parametrize("model", TRAINED)
def test_a_trained_model_predicts_in_opencv(model, tmp_path):
    cv2 = pytest.importorskip("cv2", minversion="5")
    net, scope, feeds = trained(model)
    td.export_onnx(net, scope, tmp_path / "net.onnx", shapes={name: value.shape for name, value in feeds.items()})
    peer = cv2.dnn.readNetFromONNX(str(tmp_path / "net.onnx"))
    for batch in (feeds, with_a_second_image(feeds)):
        for name, images in batch.items():
            peer.setInput(images.numpy(), name)
        got = dict(zip(net.outputs, map(torch.from_numpy, peer.forward(net.outputs)), strict=True))
        assert_matches(got, net.predict(scope, batch))
