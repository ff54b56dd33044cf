"""What `export_onnx` and `torchdag export` write, name and refuse."""

from pathlib import Path

import pytest
import torch
from interop.test_onnx_layers import Exported, filled, onnx, onnxruntime

import torchdag as td
from torchdag.cli import main
from torchdag.layers import Add, Crop, Eltwise, InnerProduct, Permute, Pooling, ReLU, Reshape, Softmax, TanH
from torchdag.limits import Limit

pytestmark = pytest.mark.filterwarnings("error")

NET = """
input: "data" input_shape { dim: [10, 2, 8, 8] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv" convolution_param { num_output: 3 kernel_size: 3 } }
layer { name: "norm" type: "BatchNorm" bottom: "conv" top: "conv" }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "drop" type: "Dropout" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { pool: AVE kernel_size: 3 stride: 2 } }
layer { name: "prob" type: "Softmax" bottom: "pool" top: "prob" include { stage: "soft" } }
"""
FEEDS = {"data": torch.randn(3, 2, 8, 8, generator=torch.Generator().manual_seed(0))}


def test_the_batch_varies_and_blobs_keep_their_names(tmp_path):
    net = td.Net.parse(NET)
    model = Exported(net, filled(net), tmp_path, ["pool", "conv"])
    assert model.inputs == {"data": ["batch", 2, 8, 8]}
    assert model.shapes == {"pool": ["batch", 3, 3, 3], "conv": ["batch", 3, 6, 6]}
    model.assert_predicts(FEEDS)


def test_shapes_replace_the_declared_ones(tmp_path):
    net = td.Net.parse(NET)
    model = Exported(net, filled(net), tmp_path, shapes={"data": (1, 2, 13, 9)})
    model.assert_predicts({"data": torch.randn(2, 2, 13, 9)})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_any_scope_gives_a_float32_model(dtype, device, tmp_path):
    net = td.Net.parse(NET)
    scope = filled(net, device=device, dtype=dtype)
    wanted = net.predict(scope.copy("cpu", torch.float32), FEEDS)
    torch.testing.assert_close(Exported(net, scope.child(), tmp_path)(FEEDS), wanted)


def test_a_float64_scope_is_rounded_with_a_warning(tmp_path):
    net = td.Net.parse(NET)
    with pytest.warns(UserWarning, match="float64.*float32"):
        Exported(net, filled(net, dtype=torch.float64), tmp_path).assert_predicts(FEEDS)


def test_names_that_collide_stay_apart(tmp_path):
    net = td.Net.parse("""
        input: ["x", "x_out", "b/Mul"] input_shape { dim: 2 } input_shape { dim: 2 } input_shape { dim: 2 }
        layer { name: "a" type: "Eltwise" bottom: "x" bottom: "b/Mul" top: "x" }
        layer { name: "b" type: "Power" bottom: "x" top: "x" power_param { scale: 3 shift: 1 } }
        layer { name: "b" type: "Eltwise" bottom: "x" bottom: "x_out" top: "x@a" }
        layer { name: "é" type: "Split" bottom: "x@a" top: "b/constant" top: "à b" }""")
    model = Exported(net, td.Scope(), tmp_path, ["x", "x@a", "b/constant", "à b", "x_out"])
    assert list(model.inputs) == ["x", "x_out", "b/Mul"]
    assert list(model.shapes) == ["x_out_2", "x@a", "b/constant", "à b", "x_out_out"]
    model.assert_predicts({name: torch.randn(5) for name in net.inputs})


def test_a_shared_parameter_is_stored_once(tmp_path):
    b = td.Builder("twins")
    shared = {"params": [td.ParamSpec(name="w"), td.ParamSpec(name="b")]}
    b.add(InnerProduct(num_output=4), b.add(InnerProduct(num_output=4), b.input("x", (2, 4)), **shared), **shared)
    net = b.build()
    model = Exported(net, filled(net), tmp_path)
    model.assert_predicts({"x": torch.randn(3, 4)})
    assert len(onnx.load(model.path).graph.initializer) == 2


def chain(shape, *layers):
    b = td.Builder("chain")
    blob = b.input("x", shape)
    for index, layer in enumerate(layers):
        blob = b.add(layer, blob, name=f"layer{index}")
    return b.build()


@pytest.mark.parametrize("shape", [(0, -1), (-1, 6), (1, -1, 2), (0, 0, 1, -1), (2, -1)])
def test_a_reshape_means_for_any_batch_what_it_does_in_predict(shape, tmp_path):
    Exported(chain((4, 2, 3), Reshape(shape=shape)), td.Scope(), tmp_path).assert_predicts({"x": torch.randn(7, 2, 3)})


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([TanH(), Reshape(shape=(4, 24))], "Reshape"),
        ([Reshape(shape=(4, -1)), InnerProduct(num_output=2)], "InnerProduct"),
        ([Permute(order=(2, 1, 0)), Pooling(kernel_size=3, stride=2)], "Pooling"),
    ],
)
def test_a_net_that_needs_its_declared_batch_keeps_it_with_a_warning(layers, cause, tmp_path):
    net = chain((4, 2, 3, 4), *layers)
    with pytest.warns(UserWarning, match=rf'"layer1" \({cause}\) fixes axis 0 of "x" at 4'):
        model = Exported(net, filled(net), tmp_path)
    assert model.inputs == {"x": [4, 2, 3, 4]}
    model.assert_predicts({"x": torch.randn(4, 2, 3, 4)})


def test_many_inputs_share_the_batch_and_one_has_none(tmp_path):
    b, names = td.Builder("many"), [f"x{index}" for index in range(12)]
    b.add(Add(), b.add(Eltwise(), *(b.input(name, (3, 2)) for name in names)), b.input("bias", (2,)))
    model = Exported(b.build(), td.Scope(), tmp_path)
    assert model.inputs == {name: ["batch", 2] for name in names} | {"bias": [2]}
    model.assert_predicts({name: torch.randn(9, 2) for name in names} | {"bias": torch.randn(2)})


def test_a_crop_follows_a_size_that_varies(tmp_path):
    b = td.Builder("crop")
    b.add(Crop(axis=0, offset=(0, 1)), b.input("x", (3, 4)), b.input("like", (3, 2)))
    model = Exported(b.build(), td.Scope(), tmp_path)
    assert model.inputs == {"x": ["batch", 4], "like": ["batch_2", 2]}
    model.assert_predicts({"x": torch.randn(9, 4), "like": torch.zeros(5, 2)})


def test_a_mask_declared_for_one_row_takes_any_number(tmp_path):
    b = td.Builder("masked")
    b.add(Softmax(), b.input("scores", (1, 5)), b.input("mask", (1, 5)))
    model = Exported(b.build(), td.Scope(), tmp_path)
    for rows in (1, 4):
        model.assert_predicts({"scores": torch.randn(4, 5), "mask": torch.eye(rows, 5) == 0})


def test_an_additive_mask_gives_nan_and_not_the_opposite(tmp_path):
    b = td.Builder("masked")
    b.add(Softmax(), b.input("scores", (2, 2)), b.input("mask", (2, 2)))
    td.export_onnx(b.build(), td.Scope(), path := tmp_path / "net.onnx")
    feeds = {"scores": torch.zeros(2, 2).numpy(), "mask": torch.tensor([[0, -1e9], [1, -1]]).numpy()}
    top = torch.from_numpy(onnxruntime.InferenceSession(path).run(None, feeds)[0])
    assert top[0, 1].isnan() and top[1].tolist() == [0.5, 0.5]


class Leaky(ReLU):
    def forward(self, ctx, bottom):
        return bottom / 2


def test_all_refusals_come_in_one_message_and_leave_the_file_alone(tmp_path):
    extra = """
        layer { name: "noise" type: "DummyData" top: "label" dummy_data_param { shape { dim: [10, 3, 3] } } }
        layer { name: "loss" type: "SoftmaxWithLoss" bottom: "pool" bottom: "label" top: "loss" }
        layer { name: "score" type: "Accuracy" bottom: "pool" bottom: "label" top: "score" }"""
    b = td.Builder.from_net(td.Net.parse(NET + extra, phase="train"))
    b.add(Leaky(), "pool", name="mine")
    net, path = b.build(phase="train"), tmp_path / "net.onnx"
    path.write_text("earlier")
    with pytest.raises(td.Error) as caught:
        td.export_onnx(net, filled(net), path)
    reasons = {line.split('"')[1]: line for line in str(caught.value).splitlines()[1:-1]}
    words = {"norm": 'phase="test"', "drop": "train phase", "noise": "data layer", "loss": "a loss"}
    words |= {"score": "no counterpart", "mine": "code of its own"}
    assert reasons.keys() == words.keys() and all(words[layer] in reason for layer, reason in reasons.items())
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"
    Exported(net.with_state(phase="test"), filled(net), tmp_path, ["pool"]).assert_predicts(FEEDS)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"net": "net.prototxt"}, "takes a Net"),
        ({"scope": None}, "needs a torchdag.Scope"),
        ({"scope": td.Scope()}, "no parameters for the layer"),
        ({"outputs": ["pol"]}, 'Did you mean "pool"'),
        ({"outputs": []}, "no output"),
        ({"shapes": (1, 2, 8, 8)}, "maps inputs to shapes"),
        ({"shapes": {"date": (1, 2, 8, 8)}}, 'Did you mean "data"'),
        ({"shapes": {"data": (None, 2, 8, 8)}}, "whole number"),
        ({"shapes": {"data": (1, 5, 8, 8)}}, r'"conv".*\(3, 2, 3, 3\).*\(3, 5, 3, 3\)'),
        ({"shapes": {"data": (1, 2, 2, 2)}}, '"conv".*kernel spans 3'),
        ({"path": "missing/net.onnx"}, "cannot be written"),
    ],
)
def test_a_bad_call_is_explained(change, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = td.Net.parse(NET)
    with pytest.raises(td.Error, match=words):
        td.export_onnx(**{"net": net, "scope": filled(net), "path": "net.onnx"} | change)
    assert not list(tmp_path.iterdir())


def test_a_model_beyond_protobufs_limit_is_refused(tmp_path, monkeypatch):
    net, path = chain((1, 100), InnerProduct(num_output=100)), tmp_path / "net.onnx"
    td.export_onnx(net, filled(net), path)
    written = path.read_bytes()
    monkeypatch.setattr("torchdag.limits.FILE", Limit(len(written) - 1, "bytes"))
    with pytest.raises(td.Error, match="2 GB"):
        td.export_onnx(net, filled(net), path)
    assert path.read_bytes() == written


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text("state { phase: TRAIN }" + NET)
    net = td.Net.parse(NET, stages=["soft"])
    net.save_weights(scope := filled(net), "net.caffemodel")
    command = ["export", "-model", "net.prototxt", "-weights", "net.caffemodel", "-stage", "soft"]

    assert main([*command, "-size", "9,12", "-blobs", "prob,conv", "--output=mon réseau.onnx"]) == 0
    images = torch.randn(2, 2, 9, 12)
    got = onnxruntime.InferenceSession("mon réseau.onnx").run(None, {"data": images.numpy()})
    wanted = net.predict(scope, {"data": images}, ["prob", "conv"])
    torch.testing.assert_close(list(map(torch.from_numpy, got)), list(wanted.values()))

    assert main([*command[:3], "-output", "net.onnx"]) == 1
    assert "give its trained weights" in capsys.readouterr().err
    assert main([*command, "-output", "./net.caffemodel"]) == 1
    assert "would overwrite net.caffemodel" in capsys.readouterr().err
