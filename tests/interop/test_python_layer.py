import sys

import pytest
import torch

import torchdag as td

MODULE = """
import caffe
import numpy as np

setups = []


class Gain(caffe.Layer):
    def setup(self, bottom, top):
        setups.append(self.phase)
        self.blobs.add_blob(bottom[0].channels)
        self.blobs[0].data[...] = float(self.param_str)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)

    def forward(self, bottom, top):
        self.seen = bottom[0].data.copy()
        top[0].data[...] = self.seen * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * self.seen).sum(0)
        if propagate_down[0]:
            bottom[0].diff[...] = top[0].diff * self.blobs[0].data


class Positives(caffe.Layer):
    def setup(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        kept = bottom[0].data[bottom[0].data > 0]
        top[0].reshape(len(kept))
        top[0].data[...] = kept


class DoubleInPlace(caffe.Layer):
    def forward(self, bottom, top):
        bottom[0].data[...] *= 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] *= 2


class Counter(caffe.Layer):
    count = 0

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.count += 1
        top[0].data[0] = self.count
"""


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_layers", None)


def text(layer, top="y", param_str="1.5", module="own_layers"):
    return f"""input: "x" input_shape {{ dim: 2 dim: 3 }}
        layer {{ name: "own" type: "Python" bottom: "x" top: "{top}"
                 python_param {{ module: "{module}" layer: "{layer}" param_str: "{param_str}" }} }}"""


def ready(text, device="cpu", dtype=torch.float32, **options):
    net, scope = td.Net.parse(text, allow_python=True, **options), td.Scope(device, dtype)
    net.init(scope)
    return net, scope


def test_nothing_is_imported_without_consent(tmp_path):
    (tmp_path / "net.prototxt").write_text(text("Gain"))
    (tmp_path / "solver.prototxt").write_text('net: "net.prototxt" base_lr: 1 lr_policy: "fixed"')
    calls = [
        lambda: td.Net.parse(text("Gain")),
        lambda: td.Net.load(tmp_path / "net.prototxt"),
        lambda: td.Solver.load(tmp_path / "solver.prototxt"),
        lambda: td.Net.parse(f'layer {{ type: "Unroll" unroll_param {{ step {{ {text("Gain")} }} }} }}'),
    ]
    for call in calls:
        with pytest.raises(td.Error, match='module "own_layers".*allow_python=True'):
            call()
    assert "own_layers" not in sys.modules
    td.Solver.load(tmp_path / "solver.prototxt", allow_python=True)
    assert sys.modules["own_layers"].setups == [0]
    assert "caffe" not in sys.modules


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("top", ["x", "y"])
def test_values_and_gradients_match_autograd(device, dtype, top):
    net, scope = ready(text("Gain", top) + f'layer {{ type: "TanH" bottom: "{top}" top: "z" }}', device, dtype)
    gain = torch.full((3,), 1.5, dtype=dtype, requires_grad=True)
    for rows in 2, 5, 1:
        x, seed = torch.randn(rows, 3, dtype=dtype, requires_grad=True), torch.randn(rows, 3, dtype=dtype)
        (wanted := torch.tanh(x * gain)).backward(seed)
        torch.testing.assert_close(net.forward(scope, {"x": x})["z"].cpu(), wanted)
        torch.testing.assert_close(net.backward(scope, {"z": seed}, wrt=["x"])["x"].cpu(), x.grad)
    torch.testing.assert_close(net.params(scope)["own"][0].diff.cpu(), gain.grad)


def test_setup_runs_once_with_the_phase():
    net, scope = ready(text("Gain"))
    net.forward(scope, {"x": torch.ones(2, 3)})
    net.with_state(phase="train")
    assert sys.modules["own_layers"].setups == [1, 0]


def test_forward_may_resize_its_tops():
    net, scope = ready(text("Positives") + 'layer { type: "Power" bottom: "y" top: "z" power_param { power: 2 } }')
    for x, squares in ([[1, -2, 3]], [1, 9]), ([[4, 5, 6]], [16, 25, 36]), ([[-1, 0, 0]], []):
        assert net.predict(scope, {"x": torch.tensor(x)})["z"].tolist() == squares


def test_an_in_place_layer_has_one_blob_for_bottom_and_top():
    (net, scope), x = ready(text("DoubleInPlace", "x")), torch.ones(2, 3)
    assert torch.equal(net.forward(scope, {"x": x})["x"], 2 * x)
    assert torch.equal(net.backward(scope, {"x": x}, wrt=["x"])["x"], 2 * x)


def test_each_scope_has_an_instance():
    net, first = ready(text("Counter").replace('bottom: "x"', ""))
    net.init(second := td.Scope())
    assert [net.predict(scope, outputs=["y"])["y"].item() for scope in (first, first, second, first)] == [1, 2, 1, 3]


def test_backward_refuses_an_instance_that_has_moved_on():
    (net, scope), x = ready(text("Gain")), torch.ones(2, 3)
    net.forward(scope, {"x": x})
    net.predict(scope, {"x": 2 * x})
    with pytest.raises(td.Error, match='"own".*forward again'):
        net.backward(scope, {"y": x})


@pytest.mark.parametrize(
    "definition, message",
    [
        (text("Gain", module="absent"), 'no module "absent". Put its folder on PYTHONPATH'),
        (text("Absent"), "has no attribute 'Absent'"),
        (text("Gain", param_str="much"), r"ValueError.*much.*own_layers.py, line 12"),
    ],
)
def test_a_failed_setup_names_the_cause(definition, message):
    with pytest.raises(td.Error, match=f'"own".*{message}'):
        ready(definition)
