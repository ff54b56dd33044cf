"""BN in both dialects and NVCaffe's BatchNorm, against torch's batch_norm and the forks' rules for statistics."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from single_layers import OneLayer, assert_matches, draw, randn
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import BN, BatchNorm

IMAGE = (2, 3, 4, 5)


def test_segnets_bn_uses_the_batch_in_both_phases_or_nothing():
    def normalised(x, gain, bias):
        return [F.batch_norm(x, None, None, gain.flatten(), bias.flatten(), True, eps=1e-9)]

    assert_matches(BN(bn_mode="LEARN"), [draw(IMAGE)[0] * 1e-3], normalised)
    assert_matches(BN(bn_mode="INFERENCE"), draw(IMAGE), lambda x, gain, bias: [x * gain + bias])
    tested = OneLayer(BN(scale_filler=td.layers.Filler(value=2)), randn(*IMAGE), phase="test")
    assert_close(tested.forward(), 2 * F.batch_norm(randn(*IMAGE), None, None, training=True, eps=1e-9))


@pytest.mark.parametrize(
    ("kind", "phase", "order"),
    [
        ('"BN" bn_param { frozen: true }', "train", "gain bias mean variance"),
        ('"BN" bn_param { momentum: 0.95 }', "test", "gain bias mean variance"),
        ('"BatchNorm" batch_norm_param { scale_bias: true eps: 1e-9 }', "test", "mean variance zero gain bias"),
        (
            '"BatchNorm" batch_norm_param { bias_filler {} use_global_stats: false }',
            "test",
            "mean variance nine gain bias",
        ),
    ],
)
def test_a_files_blobs_are_read_in_the_forks_order(kind, phase, order, tmp_path):
    x, (gain, bias, mean, spread) = randn(*IMAGE), randn(4, 3)
    blobs = {"gain": gain, "bias": bias, "mean": mean, "variance": spread.abs() * 1e-4}
    blobs |= {"zero": torch.zeros(1), "nine": torch.full((1,), 9.0)}
    text = f'input: "x" input_shape {{ dim: [2, 3, 4, 5] }} layer {{ name: "n" bottom: "x" top: "y" type: {kind} }}'
    net, scope = td.Net.parse(text, phase=phase), td.Scope()
    net.init(scope)
    for param, name in zip(net.params(scope)["n"], order.split(), strict=True):
        param.data = blobs[name].reshape(param.shape)
    net.save_weights(scope, tmp_path / "n.caffemodel")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        net.load_weights(scope := td.Scope(), tmp_path / "n.caffemodel")
    wanted = F.batch_norm(x, mean, blobs["variance"], gain, bias)
    assert_close(net.predict(scope, {"x": x})["y"], wanted, rtol=1e-4, atol=1e-4)


def test_pspnets_statistics_are_moving_averages_with_the_biased_variance():
    x = randn(*IMAGE)
    tested = OneLayer(BN(momentum=0.75), x)
    for _ in range(2):
        assert_close(tested.forward(), F.batch_norm(x, None, None, training=True))
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    assert_close([param.data for param in tested.params[2:]], [mean * (1 - 0.75**2), variance * (1 - 0.75**2)])


def test_nvcaffes_statistics_start_as_the_first_batchs():
    x = randn(*IMAGE)
    tested = OneLayer(BatchNorm(scale_bias=True, moving_average_fraction=0.75), x)
    variance, mean = torch.var_mean(x, (0, 2, 3))
    tested.forward()
    tested.feeds["x0"] = 2 * x + 1
    tested.forward()
    F.batch_norm(2 * x + 1, mean, variance, training=True, momentum=0.25)
    assert_close([param.data for param in tested.params[:3]], [mean, variance, torch.ones(1)])


def test_five_blobs_for_a_plain_batch_norm_point_to_scale_bias(tmp_path):
    trained, plain = (OneLayer(BatchNorm(scale_bias=flag), randn(*IMAGE)) for flag in (True, False))
    trained.net.save_weights(trained.scope, tmp_path / "n.caffemodel")
    with pytest.raises(td.Error, match="add scale_bias: true"):
        plain.net.load_weights(plain.scope, tmp_path / "n.caffemodel")


def test_intels_filler_adds_no_gain_and_is_not_taken_for_nvcaffes():
    zeros = td.layers.Filler()
    assert len(OneLayer(BatchNorm(filler=zeros), randn(*IMAGE)).params) == 3
    with pytest.raises(td.Error, match="Intel"):
        BatchNorm(filler=zeros, bias_filler=zeros)


@pytest.mark.parametrize(("options", "words"), [({}, "two forks"), ({"bn_mode": "LEARN", "frozen": False}, "mixes")])
def test_a_bn_of_no_one_fork_is_refused(options, words):
    with pytest.raises(td.Error, match=words):
        BN(**options)
