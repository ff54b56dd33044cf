import pytest
import torch

import torchdag as td

INPUT = 'layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 } } }\n'


def linear(name, bottom, extra="", top=None):
    options = "inner_product_param { num_output: 3 }"
    return (
        f'layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}" top: "{top or name}" {options} {extra} }}\n'
    )


FROZEN = "param { lr_mult: 0 } param { lr_mult: 0 }"
LOSS = "loss_weight: 1"


def test_splits_are_named_and_wired_as_in_caffe():
    net = td.Net.parse(INPUT + linear("a", "x") + linear("again", "a", LOSS, top="a") + linear("b", "a"))
    assert [(layer.name, layer.bottoms, layer.tops) for layer in net.layers[2:]] == [
        ("again", ("a",), ("a",)),
        ("a_again_0_split", ("a",), ("a_again_0_split_0", "a_again_0_split_1")),
        ("b", ("a_again_0_split_1",), ("b",)),
    ]
    assert net.outputs == ["a", "b"]


def test_a_split_does_not_take_a_name_that_the_net_uses():
    net = td.Net.parse(INPUT + linear("x_in_0_split", "x", top="x_in_0_split_1") + linear("b", "x"))
    assert len({layer.name for layer in net.layers}) == 4
    assert len(net.shapes) == 5


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (linear("a", "x", FROZEN) + linear("b", "a", LOSS), {"b"}),
        (linear("a", "x") + linear("b", "a", FROZEN + LOSS), {"a", "b"}),
        (linear("a", "x") + linear("b", "a", "propagate_down: false " + LOSS), {"b"}),
        (linear("a", "x") + linear("side", "a") + linear("b", "a", LOSS), {"a", "a_a_0_split", "b"}),
        (linear("a", "x") + linear("b", "a"), set()),
        ("force_backward: true " + linear("a", "x", FROZEN) + linear("b", "a", "propagate_down: false"), {"a", "b"}),
    ],
)
def test_who_needs_backward(text, wanted):
    assert {layer.name for layer in td.Net.parse(INPUT + text).layers if layer.needs_backward} == wanted


def test_repeated_and_missing_names_get_suffixes_and_their_own_parameters(tmp_path):
    text = linear("fc", "x", top="a") + linear("fc", "a", top="b") + linear("", "b", top="c") + linear("", "c", top="d")
    net, scope, loaded = td.Net.parse(INPUT + text), td.Scope(), td.Scope()
    net.init(scope)
    assert list(net.params(scope)) == ["fc", "fc#2", "InnerProduct", "InnerProduct#2"]
    net.params(scope)["fc#2"][0].data = 2
    net.save_weights(scope, tmp_path / "weights.caffemodel")
    net.load_weights(loaded, tmp_path / "weights.caffemodel")
    assert [float(blobs[0].data.sum()) for blobs in net.params(loaded).values()] == [0, 18, 0, 0]


def test_a_bottom_defined_later_says_to_reorder():
    with pytest.raises(td.Error, match="Reorder the layers"):
        td.Net.parse(INPUT + linear("b", "a") + linear("a", "x"))


def test_sharers_must_agree_on_multipliers():
    text = linear("a", "x", 'param { name: "w" lr_mult: 1 }') + linear("b", "a", 'param { name: "w" lr_mult: 2 }')
    with pytest.raises(td.Error, match='lr_mult 1.0 in layer "a", 2.0 in layer "b"'):
        td.Net.parse(INPUT + text)


def test_a_twin_without_the_owner_still_sees_a_shared_parameter():
    owner = linear("a", "x", 'param { name: "w" } include { phase: TRAIN }')
    net, scope = td.Net.parse(INPUT + owner + linear("b", "x", 'param { name: "w" }'), phase="train"), td.Scope()
    net.init(scope)
    net.params(scope)["a"][0].data = 1
    assert net.with_state(phase="test").predict(scope, {"x": torch.ones(2, 3)})["b"].unique().tolist() == [3]


def test_stages_and_level_given_at_load_replace_the_files():
    text = 'state { stage: "a" level: 1 }' + INPUT + linear("a", "x", 'include { stage: "a" }')
    text += linear("b", "x", 'include { stage: "b" min_level: 2 }')
    assert td.Net.parse(text).outputs == ["a"]
    assert td.Net.parse(text, stages=["b"], level=2).outputs == ["b"]
    assert td.Net.parse(text, level=2).with_state(stages=["a", "b"]).outputs == ["a", "b"]
