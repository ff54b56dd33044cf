"""Old and binary nets. from_caffe/record.py says how the files from Caffe were made."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from wire import field

import torchdag as td
from torchdag.formats import extensions
from torchdag.formats.legacy import upgrade

FROM_CAFFE = Path(__file__).parent / "from_caffe"
INPUT = 'input: "x" input_dim: [1, 1, 4, 4] '
V0 = (
    INPUT
    + """
layers { layer { name: "pad" type: "padding" pad: 1 } bottom: "x" top: "p" }
layers { layer { name: "conv" type: "conv" num_output: 1 kernelsize: 1 biasterm: false blobs_lr: 2 }
         bottom: "p" top: "y" }
"""
)
V1 = (
    INPUT
    + """
layers {
  name: "conv" type: CONVOLUTION bottom: "x" top: "y" blobs_lr: 2
  convolution_param { num_output: 1 kernel_size: 1 pad: 1 bias_term: false }
}
"""
)
V2 = (
    INPUT
    + """
layer {
  name: "conv" type: "Convolution" bottom: "x" top: "y" param { lr_mult: 2 }
  convolution_param { num_output: 1 kernel_size: 1 pad: 1 bias_term: false }
}
"""
)


def message(text):
    return text_format.Parse(text, extensions.messages()["NetParameter"]())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.caffemodel"


@pytest.mark.parametrize("version", ["v0", "v1", "v2"])
def test_upgrades_equal_caffes(version):
    net = message((FROM_CAFFE / f"{version}.prototxt").read_text())
    upgrade(net)
    assert str(net) == str(message((FROM_CAFFE / f"{version}.upgraded.prototxt").read_text()))


@pytest.mark.parametrize("text", [V0, V1, V2], ids=["V0", "V1", "current"])
def test_each_format_gives_the_same_net_and_weights_in_text_and_binary(path, text):
    binary = message(text)
    holder = binary.layer[-1] if binary.layer else binary.layers[-1]
    (holder.layer if text is V0 else holder).blobs.add(num=1, channels=1, height=1, width=1, data=[3])
    path.write_bytes(binary.SerializeToString())
    x = np.arange(16.0).reshape(1, 1, 4, 4)
    for net in (td.Net.parse(text), td.Net.load(path)):
        assert net.to_prototxt() == td.Net.parse(V2).to_prototxt()
        net.load_weights(scope := td.Scope(), path)
        assert net.predict(scope, {"x": x})["y"][0, 0].tolist() == np.pad(3 * x[0, 0], 1).tolist()


def test_a_v0_net_keeps_the_newer_parts_that_caffe_drops():
    net = td.Net.parse("""
        input: "x" input_shape { dim: 3 } state { phase: TRAIN }
        layers { layer { name: "a" type: "relu" } bottom: "x" top: "a" include { phase: TEST } }
        layers { name: "b" type: TANH bottom: "x" top: "b" }
    """)
    assert [(layer.name, layer.type) for layer in net.layers] == [("input", "Input"), ("b", "TanH")]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (V1 + 'layer { type: "ReLU" }', 'mixes 1 "layer".*1 of the old "layers"'),
        (V1.replace("CONVOLUTION", "PRELU"), 'line 3.*"conv".*PRELU is not a type of the old V1.*layer { type'),
        (V1.replace("CONVOLUTION", '"Convolution"'), 'line 3.*"Convolution" is not a type of the old V1'),
        (V1.replace("type: CONVOLUTION", ""), '"conv".*no type'),
        (V1[:-2] + "layers { }", 'closing "}"'),
        (V0.replace("kernelsize", "kernel_size"), 'line 3.*"conv".*Did you mean "kernelsize"'),
        ('layers { layer { name: "c" type: "convo" } }', '"c".*"convo".*V0.*Did you mean "conv"'),
        (V0.replace('type: "conv"', 'type: "relu"'), '"conv" .relu. reads the padding layer "pad".*"pool"'),
        (V0.replace('bottom: "p"', 'bottom: "p" bottom: "x"'), '"conv".*"pad".*2 bottom'),
        (V0.replace('bottom: "x"', ""), '"conv".*"pad".*0 bottom'),
    ],
    ids=lambda value: "" if "layers {" in value else value,
)
def test_errors_in_old_nets_say_where_and_what(text, pattern):
    with pytest.raises(td.Error, match=pattern):
        td.Net.parse(text)


def test_a_snapshot_from_caffe_loads_as_the_net_that_was_saved():
    path, recorded = FROM_CAFFE / "net.caffemodel", np.load(FROM_CAFFE / "net.npz")
    net, scope = td.Net.load(path), td.Scope()
    original = td.Net.load(FROM_CAFFE / "net.prototxt", phase="train", stages=["on"])
    assert (net.phase, net.layers, net.outputs) == ("train", original.layers, original.outputs)
    net.load_weights(scope, path)
    net.forward(scope, {"x": recorded["x"]})
    assert net.loss(scope).item() == pytest.approx(0.5 * recorded["loss"], rel=1e-5)


def test_a_snapshot_takes_another_phase():
    net, scope = td.Net.load(FROM_CAFFE / "net.caffemodel", phase="test"), td.Scope()
    net.init(scope)
    net.forward(scope, {"x": np.ones((2, 3))})
    assert net.params(scope)["bn"][2].data.item() == 0  # training would have counted the batch


def relu(extra=b"", name=b"odd"):
    layer = field(1, name) + field(2, b"ReLU") + field(3, b"x") + field(4, b"z") + extra
    return message(V2).SerializeToString() + field(100, layer)


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        pytest.param(relu(field(9999, 1)), '"odd".*fork', id="unknown field"),
        pytest.param(relu(field(123, field(99, 1))), '"odd".*fork', id="unknown option"),
        pytest.param(relu(field(123, field(2, 77))), '"odd".*fork', id="unknown enum value"),
        pytest.param(relu(field(138, field(1, 2))), '"odd".*fork', id="reused block number"),
        pytest.param(relu(field(143, b"\xff\xff")), "fork", id="undecodable"),
        pytest.param(relu(name=b"\xff"), "fork", id="name that is not UTF-8"),
        pytest.param(relu()[:-2], "cut short", id="cut"),
        pytest.param(relu(field(3, b"absent")), "absent", id="bad wiring"),
        pytest.param(field(1, 4) + field(3, b"\x08\x01"), "no definition", id="solver state"),
    ],
)
def test_a_binary_net_that_cannot_be_trusted_is_refused(path, data, pattern):
    path.write_bytes(data)
    with pytest.raises(td.Error, match=f"(?s)net.caffemodel.*{pattern}.*swapped"):
        td.Net.load(path)


def test_a_binary_round_mode_may_be_a_forks_ceil_mode(path):
    pool = 'layer { name: "p" type: "Pooling" bottom: "x" top: "y" pooling_param { kernel_size: 3 round_mode: CEIL } }'
    path.write_bytes(message(INPUT + pool).SerializeToString())
    with pytest.warns(UserWarning, match="'p'.*ceil_mode"), suppress(td.Error):
        td.Net.load(path)


def test_a_changed_binary_net_raises_nothing_else(path):
    data = message(V0).SerializeToString()
    refused = 0
    for index in range(len(data)):
        for byte in (b"\x00", b"\x7f", b"\xff"):
            path.write_bytes(data[:index] + byte + data[index + 1 :])
            try:
                td.Net.load(path)
            except td.Error:
                refused += 1
    assert refused > len(data)
