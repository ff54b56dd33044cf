"""The layers of SegNet, SENet, YOLO and self-normalising nets, against torch's functions and plain loops."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from single_layers import OneLayer, assert_matches, draw, randn
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Axpy, Dropout, Interp, Mish, Pooling, Reorg, SeLu, SeLuDropout, Upsample


def test_axpy_scales_its_second_bottom():
    assert_matches(Axpy(), draw((2, 3, 1, 1), (2, 3, 4, 5), (2, 3, 4, 5)), lambda a, x, y: [a * x + y])


def test_mish_and_selu():
    x = torch.cat([draw((20,))[0] * 4, torch.tensor([-800.0, 800.0])])
    assert_matches(Mish(), [x], lambda x: [F.mish(x)])
    assert_close(OneLayer(SeLu(), x).forward(), F.selu(x.float()))


def test_selu_dropout_gives_the_two_values_of_torchs_alpha_dropout():
    x = torch.ones(4000)
    top = OneLayer(SeLuDropout(dropout_ratio=0.3), x).forward()
    assert_close(top.unique(), F.alpha_dropout(x, 0.3, training=True).unique())
    assert (top < 0).float().mean() == pytest.approx(0.3, abs=0.03)
    assert_close(OneLayer(SeLuDropout(), x, phase="test").forward(), x)


def test_sample_weights_test_drops_anew_in_each_prediction():
    tested = OneLayer(Dropout(sample_weights_test=True), torch.ones(200), phase="test")
    first, second = (tested.net.predict(tested.scope, tested.feeds)["y0"] for _ in range(2))
    assert first.unique().tolist() == [0, 2] and not torch.equal(first, second)


def test_reorg_moves_each_element_as_darknet_does():
    x, stride = randn(2, 8, 4, 6), 2
    pairs = []  # a place in the bottom's shape, and the same element's place after depth-to-space
    for n, c, h, w in itertools.product(*map(range, x.shape)):
        block, channel = divmod(c, 2)
        pairs.append(((n * 2 + channel) * 8 + h * stride + block // stride) * 12 + w * stride + block % stride)
    assert_close(OneLayer(Reorg(stride=stride), x).forward(), x.flatten()[pairs].view(2, 32, 2, 3))
    assert_close(OneLayer(Reorg(stride=stride, reverse=True), x).forward().flatten()[pairs], x.flatten())


def test_upsample_without_a_mask_repeats():
    layer = Upsample(scale_h=3, scale_w=2)
    assert_matches(layer, draw((2, 3, 4, 5)), lambda x: [F.interpolate(x, scale_factor=(3, 2))])


@pytest.mark.parametrize("options", [{"pad_out_h": True}, {"scale": 2, "upsample_h": 5, "upsample_w": 6}])
def test_upsample_undoes_a_pooling(options):
    b, x = td.Builder(), randn(2, 3, 5, 6).requires_grad_()
    pooled, mask = b.add(Pooling(kernel_size=2, stride=2), b.input("x", x.shape), tops=["pooled", "mask"])
    b.add(Upsample(**options), pooled, mask, name="y")
    net, scope = b.build(), td.Scope()
    wanted = F.max_unpool2d(*F.max_pool2d(x, 2, ceil_mode=True, return_indices=True), 2, output_size=(5, 6))
    wanted.backward(diff := randn(2, 3, 5, 6).cos())
    assert_close(net.predict(scope, {"x": x})["y"], wanted.detach())
    net.forward(scope, {"x": x})
    assert_close(net.backward(scope, {"y": diff}, wrt=["x"])["x"], x.grad)


def test_of_the_elements_for_one_place_the_last_stays():
    tested = OneLayer(Upsample(upsample_h=2, upsample_w=2), [[[[5.0, 6, 7]]]], [[[[3, 0, 3]]]])
    assert tested.forward().flatten().tolist() == [6, 0, 0, 7]
    tested.feeds["x1"] = torch.tensor([[[[3, 0, 4]]]])
    with pytest.raises(td.Error, match="4"):
        tested.forward()


@pytest.mark.parametrize(
    ("layer", "shapes", "words"),
    [
        (Axpy(), [(2, 3, 4, 4), (2, 3, 1, 1), (2, 3, 4, 4)], "one shape"),
        (Axpy(), [(2, 3, 4, 4)] * 3, "first bottom must be"),
        (Interp(use_blob_size=True, zoom_factor=2), [(1, 1, 2, 2)], "second bottom"),
        (Reorg(stride=2), [(1, 3, 4, 4)], "3 channels"),
        (Reorg(stride=2), [(1, 4, 3, 4)], "height and the width"),
        (Upsample(), [(1, 1, 2, 2)], "give scale"),
        (Upsample(scale=2, pad_out_h=True), [(1, 1, 2, 2)], "need a pooling mask"),
        (Upsample(scale=3, pad_out_w=True), [(1, 1, 2, 2)] * 2, "scale of 2"),
        (Upsample(), [(1, 1, 2, 2), (1, 1, 4, 4)], "mask must have"),
    ],
)
def test_bottoms_that_do_not_fit_are_refused(layer, shapes, words):
    with pytest.raises(td.Error, match=words):
        OneLayer(layer, *map(torch.zeros, shapes))
