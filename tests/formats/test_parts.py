import pickle

import pytest
import torch
from torch.nn import functional

import torchdag as td

CONV = """layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
    convolution_param { num_output: 2 kernel_size: 3 weight_filler { type: "xavier" } } }
"""
RELU = 'layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }\n'
INPUT = 'input: "data" input_dim: [1, 3, 5, 6]\n'
DATA = r"""
layer { name: "d" type: "Data" top: "data" top: "label" data_param { source: "gone\train" } include { phase: TRAIN } }
layer { name: "d" type: "ForkData" top: "data" top: "label" fork_param { a: 1 } include { phase: TEST } }
"""
LOSS = 'layer { name: "loss" type: "EuclideanLoss" bottom: "conv" bottom: "label" top: "loss" }\n'
SHAPES = {"data": (1, 3, 5, 6)}
X = torch.linspace(-1, 1, 2 * 3 * 7 * 8).reshape(2, 3, 7, 8).mul(50).sin()


@pytest.fixture
def check(tmp_path):
    """Holds a net, with the weights of another, to torch's convolution and ReLU."""
    whole, scope = td.Net.parse(INPUT + CONV), td.Scope()
    whole.init(scope)
    whole.save_weights(scope, tmp_path / "w.caffemodel")
    weight, bias = (blob.data for blob in whole.params(scope)["conv"])

    def check(net, x=X, seen=X):
        net.load_weights(fresh := td.Scope(), tmp_path / "w.caffemodel")
        assert (net.inputs, net.outputs) == (["data"], ["conv"])
        wanted = functional.conv2d(seen, weight, bias).relu()
        torch.testing.assert_close(net.predict(fresh, {"data": x}), {"conv": wanted})

    return check


@pytest.mark.parametrize(
    "rest",
    [
        'type: "Boxes" boxes_param { anchors: [1, 2] inner { mode: FAST } }',
        'type: "Pooling" pooling_param { wobble: 1 }',
        'type: "Pooling" pooling_param { pool: MEDIAN }',
        'type: "Pooling" pooling_param { kernel_size: 100 }',
        'type: "InnerProduct"',
        'type: "Python" python_param { module: "absent" layer: "Boxes" }',
    ],
)
def test_layers_after_the_outputs_do_not_matter(check, rest):
    text = f'{INPUT}{CONV}{RELU} layer {{ name: "last" bottom: "conv" top: "last" {rest} }}'
    check(td.Net.parse(text, outputs=["conv"]))
    for options in ({}, {"outputs": ["last"]}, {"shapes": SHAPES}):
        with pytest.raises(td.Error, match='"last"'):
            td.Net.parse(text, **options)


@pytest.mark.parametrize("rest", ['type: "ForkData"', 'type: "Data" transform_param { wobble: 1 }'])
def test_an_unknown_layer_does_not_spoil_another_of_its_name(check, rest):
    text = f"""layer {{ name: "d" top: "data" {rest} include {{ phase: TRAIN }} }}
        layer {{ name: "d" top: "data" type: "Input" input_param {{ shape {{ dim: [1, 3, 5, 6] }} }}
                 include {{ phase: TEST }} }} {CONV} {RELU}"""
    check(net := td.Net.parse(text, outputs=["conv"]))
    for options in ({"phase": "train"}, {"outputs": []}):
        with pytest.raises(td.Error, match="does not know"):
            net.with_state(**options)


def test_an_old_net_with_a_forks_type():
    text = INPUT + 'layers { type: RELU bottom: "data" top: "y" } layers { name: "z" type: WARP bottom: "y" top: "z" }'
    assert td.Net.parse(text, outputs="y").shapes["y"] == (1, 3, 5, 6)
    with pytest.raises(td.Error, match=r"(?s)WARP.*outputs=\['y'\].*-blobs y.*shapes=.*-shape"):
        td.Net.parse(text)


@pytest.mark.parametrize(
    "text",
    [
        'layer { type: "Warp" bottom: "conv" top: "conv" }',
        'layer { type: "ReLU" bottom: "conv" top: "conv" relu_param { wobble: 1 } }',
        'layer { type: "ReLU" bottom: "conv" tpo: "conv" }',
        'layer { type: "ReLU" bottom: "conv" top: "conv" exclude { phse: TRAIN } }',
        "wobble: 1",
    ],
)
def test_nothing_unknown_that_could_change_the_outputs_is_skipped(text):
    with pytest.raises(td.Error, match="does not know"):
        td.Net.parse(INPUT + CONV + text, outputs=["conv"])


@pytest.mark.parametrize("phase", ["train", "test"])
def test_a_training_net_loads_without_its_data(check, phase):
    net = td.Net.parse(DATA + CONV + RELU + LOSS, shapes=SHAPES, phase=phase)
    for same in (net, pickle.loads(pickle.dumps(net)), td.Net.parse(net.to_prototxt()), net.with_state(phase="train")):
        check(same)
    assert net.with_state(shapes=SHAPES | {"label": (1, 2, 3, 4)}).outputs == ["loss"]
    with pytest.raises(td.Error, match='"loss" needs "label"'):
        net.with_state(outputs=["loss"])


def test_an_input_goes_through_the_layers_that_rewrite_it(check):
    double = 'layer { type: "Power" bottom: "data" top: "data" power_param { scale: 2 } }'
    check(td.Net.parse(DATA + double + CONV + RELU, shapes=SHAPES), seen=2 * X)


def test_an_inner_input_is_the_blobs_last_value():
    text = DATA + CONV + RELU + 'layer { type: "Power" bottom: "conv" top: "y" power_param { scale: 2 } }'
    net = td.Net.parse(text, shapes={"conv": (1,)}, outputs=["y"])
    assert net.predict(td.Scope(), {"conv": [-1.0]})["y"].tolist() == [-2.0]


def test_another_phase_has_its_own_layers_or_is_refused():
    noise = 'layer { name: "noise" type: "Noise" bottom: "conv" top: "conv" include { phase: TRAIN } }'
    net = td.Net.parse(INPUT + CONV + noise, outputs=["conv"])
    with pytest.raises(td.Error, match='"Noise"'):
        net.with_state(phase="train")


def test_the_outputs_are_those_named_and_layers_keep_their_names():
    inputs = 'input: ["info", "data"] input_shape { dim: 3 } input_shape { dim: [1, 3, 5, 6] }'
    text = (
        inputs + CONV.replace('top: "conv"', 'top: "other"') + CONV + 'layer { type: "TanH" bottom: "conv" top: "y" }'
    )
    net, scope = td.Net.parse(text, outputs=["y", "conv"]), td.Scope()
    net.init(scope)
    assert (net.inputs, list(net.params(scope))) == (["data"], ["conv#2"])
    assert list(net.predict(scope, {"data": X})) == ["y", "conv"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"outputs": ["cnov"]}, 'Did you mean "conv"'),
        ({"outputs": [3]}, "names of blobs"),
        ({"shapes": {"date": (1,)}}, 'Did you mean "data"'),
        ({"shapes": (1, 3, 5, 6)}, "maps blobs to shapes"),
        ({"shapes": {"data": (1, 3, 5.5, 6)}}, "5.5"),
        ({"shapes": {"conv": (1,)}}, "name the outputs too"),
    ],
)
def test_mistaken_options(options, words):
    with pytest.raises(td.Error, match=words):
        td.Net.parse(INPUT + CONV, **options)


@pytest.mark.parametrize(
    "head",
    [
        'input: "data"',
        'layer { type: "Input" top: "data" }',
        'input: "data" input_dim: [1, 3, 1, 1]',
        'input: "data" input_dim: [-1, 3, -1, -1]',
        'input: "data" input_shape { dim: [1, 3, 0, 0] }',
    ],
)
def test_an_input_without_a_real_shape(check, head):
    with pytest.warns(UserWarning, match='"data" has no real shape'):
        net = td.Net.parse(head + CONV + RELU)
    check(net)
    assert td.Net.parse(head + CONV, shapes={"data": (1, 1, 5, 6)}).shapes["conv"] == (1, 2, 3, 4)


@pytest.mark.filterwarnings("error")
def test_a_bare_input_beside_an_input_layer(check):
    layer = 'layer { type: "Input" top: "data" input_param { shape { dim: [1, 3, 5, 6] } } }'
    check(td.Net.parse('input: ["data", "unused"]' + layer + CONV + RELU))


def test_an_assumed_shape_that_does_not_fit_asks_for_the_real_one():
    with pytest.raises(td.Error, match=r"(?s)have no shape.*shapes=\{\"data\""):
        td.Net.parse('input: "data"' + CONV.replace("kernel_size: 3", "kernel_size: 300"))
