"""Faults that users met in Caffe and its converters, where no test of a single part covers them."""

import pytest
import torch
from large_nets import INPUT, layer
from nets import ready
from torch.testing import assert_close

import torchdag as td
from torchdag.formats.stored import LayerWeights
from torchdag.formats.weights import write_weights

X = torch.arange(6.0, dtype=torch.float64).reshape(2, 3)
SQUARES = "reduction_param { operation: SUMSQ } loss_weight: "


@pytest.mark.parametrize("disable", [(), td.Net.OPTIMIZATIONS], ids=["optimised", "plain"])
def test_flatten_directly_after_reshape_passes_the_gradient(disable):
    net = td.Net.parse(
        INPUT
        + layer("Reshape", "reshaped", ["x"], options="reshape_param { shape { dim: [1, 3, 2] } }")
        + layer("Flatten", "flat", ["reshaped"])
        + layer("Reduction", "loss", ["flat"], options=SQUARES + "1"),
        disable=disable,
    )
    net.forward(scope := ready(net), {"x": X})
    assert_close(net.backward(scope, wrt=["x"])["x"], 2 * X)


@pytest.mark.parametrize(
    "branch",
    [
        layer("Accuracy", "side", ["scaled", "label"]),
        layer("SoftmaxWithLoss", "side", ["scaled", "label"], options="loss_weight: 0"),
    ],
    ids=["accuracy", "weight 0"],
)
def test_a_branch_without_weight_adds_nothing_on_any_call(branch):
    net = td.Net.parse(
        'input: "label" input_shape { dim: 2 }'
        + INPUT
        + layer("Scale", "scaled", ["x"])
        + branch
        + layer("Reduction", "loss", ["scaled"], options=SQUARES + "1")
    )
    scope = ready(net)
    for call in 1, 2:
        net.forward(scope, {"x": X, "label": [2, 0]})
        assert_close(net.loss(scope), X.square().sum())
        assert_close(net.backward(scope, wrt=["x"])["x"], 2 * X)
        assert_close(net.params(scope)["scaled"][0].diff, call * 2 * X.square().sum(0))


def test_a_grouped_deconvolution_has_weights_of_inputs_by_outputs_per_group(tmp_path):
    options = "convolution_param { num_output: 6 group: 2 kernel_h: 2 kernel_w: 5 bias_term: false }"
    net = td.Net.parse(
        'input: "x" input_shape { dim: [1, 4, 3, 3] }' + layer("Deconvolution", "y", "x", options=options)
    )
    weight, x = torch.randn(4, 3, 2, 5), torch.randn(1, 4, 3, 3)
    write_weights(path := tmp_path / "net.caffemodel", "", [LayerWeights("y", "Deconvolution", [weight])])
    net.load_weights(scope := td.Scope(), path)
    assert_close(net.predict(scope, {"x": x})["y"], torch.conv_transpose2d(x, weight, groups=2))
