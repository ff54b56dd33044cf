"""Tops and diffs against torch's own functions, plain loops and autograd. test_cases.py has finite differences."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layers.test_references import assert_matches, draw, one_layer
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import ConvolutionDepthwise, Interp, Normalize, ReLU6, ROIPooling, ShuffleChannel, SmoothL1Loss

IMAGE = (2, 6, 7, 9)


def test_relu6():
    x = torch.cat([draw((40,))[0] * 6, torch.tensor([0.0, 6.0])])
    assert_matches(ReLU6(), [x], lambda x: [F.relu6(x)])
    td.check_gradients(ReLU6(), x)


@pytest.mark.parametrize("options", [{"num_output": 6}, {"num_output": 6, "group": 6}, {"num_output": 12}])
def test_convolution_depthwise(options):
    layer = ConvolutionDepthwise(kernel_size=(3, 2), stride=2, pad=1, **options)
    assert_matches(layer, draw(IMAGE), lambda x, weight, bias: [F.conv2d(x, weight, bias, 2, 1, groups=6)])


@pytest.mark.parametrize(
    ("group", "order"), [(1, [0, 1, 2, 3, 4, 5]), (2, [0, 3, 1, 4, 2, 5]), (3, [0, 2, 4, 1, 3, 5])]
)
def test_shuffle_channel(group, order):
    assert_matches(ShuffleChannel(group=group), draw(IMAGE), lambda x: [x[:, order]])


@pytest.mark.parametrize("across_spatial", [True, False])
@pytest.mark.parametrize("channel_shared", [True, False])
def test_normalize(across_spatial, channel_shared):
    def reference(x, scale):
        assert scale.shape == (() if channel_shared else (6,))
        squares = x.square().sum((1, 2, 3) if across_spatial else 1, keepdim=True)
        return [x / (squares + 0.5).sqrt() * scale.view(-1, 1, 1)]

    layer = Normalize(across_spatial=across_spatial, channel_shared=channel_shared, eps=0.5)
    assert_matches(layer, draw(IMAGE), reference)


def test_normalize_starts_with_a_scale_of_1_and_survives_float16():
    net, scope, feeds = one_layer(Normalize(), [torch.tensor([[0.0, 0.0], [3000.0, 4000.0]])], torch.float16)
    assert_close(net.predict(scope, feeds)["y0"], torch.tensor([[0, 0], [0.6, 0.8]]).half())


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"height": 11, "width": 4}, (11, 4)),
        ({"height": 1, "width": 1}, (1, 1)),
        ({"zoom_factor": 1}, (7, 9)),
        ({"zoom_factor": 3}, (19, 25)),
        ({"shrink_factor": 4}, (2, 3)),
        ({"shrink_factor": 4, "zoom_factor": 2}, (3, 5)),
        ({"zoom_factor": 2, "pad_beg": -1, "pad_end": -2}, (7, 11)),
    ],
)
def test_interp(options, size):
    def weights(old, new):
        return (1 - (torch.linspace(0, old - 1, new, dtype=torch.float64)[:, None] - torch.arange(old)).abs()).relu()

    def reference(x):
        x = x[:, :, 1:-2, 1:-2] if "pad_beg" in options else x
        return [weights(x.shape[2], size[0]) @ x @ weights(x.shape[3], size[1]).T]

    assert_matches(Interp(**options), draw(IMAGE), reference)


def test_interp_to_the_size_of_a_second_bottom():
    bottoms = draw(IMAGE, (1, 1, 10, 3))
    assert_matches(Interp(), bottoms, lambda x, _: [F.interpolate(x, (10, 3), mode="bilinear", align_corners=True)])


def pool_regions(features, regions, grid, scale):
    def span(first, last, place, bins):
        size = np.float32(max(last - first + 1, 1)) / np.float32(bins)
        start, end = math.floor(np.float32(place) * size), math.ceil(np.float32(place + 1) * size)
        return slice(max(first + start, 0), max(first + end, 0))

    top = features.new_zeros(len(regions), features.shape[1], *grid)
    for index, (image, *corners) in enumerate(regions.tolist()):
        x0, y0, x1, y1 = (int(math.copysign(abs(corner * scale) + 0.5, corner)) for corner in corners)
        for row, column in itertools.product(*map(range, grid)):
            window = features[int(image), :, span(y0, y1, row, grid[0]), span(x0, x1, column, grid[1])]
            if window.numel():
                top[index, :, row, column] = window.flatten(1).max(1).values
    return top


@pytest.mark.parametrize("shape", [(-1, 5), (-1, 5, 1, 1), (1, 1, -1, 5)])
def test_roi_pooling(shape):
    regions = torch.tensor(
        [
            [0, 0, 0, 16, 12],  # the whole map
            [1, 1, 5, 9, 13],  # halves, which round up
            [1, -5, -1, 3, 40],  # partly outside
            [0, 30, 30, 40, 40],  # wholly outside
            [1, 8, 8, 2, 2],  # inside out
            [0, 4.4, 4.4, 4.6, 4.6],  # one pixel
            [1, -110, 0, 2, 4],  # 57 / 7 * 7 is above 57 in float32
        ]
    )
    features = draw(IMAGE)[0].mul(2).round()  # with ties, which the first pixel wins
    layer = ROIPooling(pooled_h=2, pooled_w=7, spatial_scale=0.5)
    assert_matches(layer, [features, regions.view(shape)], lambda x, _: [pool_regions(x, regions, (2, 7), 0.5)])


def test_roi_pooling_takes_any_number_of_regions_in_full_precision(device):
    features = torch.arange(8.0).view(1, 1, 1, 8)
    layer = ROIPooling(pooled_h=1, pooled_w=1, spatial_scale=1 / 256)
    net, scope, _ = one_layer(layer, [features, torch.zeros(1, 5)], torch.bfloat16, device)
    for ends, wanted in (([1151, 1152], [4, 5]), ([], []), ([1152, 0, 1151], [5, 0, 4])):
        regions = torch.tensor([[0.0, 0, 0, end, 0] for end in ends]).view(-1, 5)
        assert net.predict(scope, {"x0": features, "x1": regions})["y0"].flatten().tolist() == wanted


@pytest.mark.parametrize(("region", "message"), [([2, 0, 0, 1, 1], "2"), ([0, 0, math.nan, 1, 1], "not finite")])
def test_roi_pooling_refuses_a_bad_region(region, message):
    net, scope, feeds = one_layer(ROIPooling(pooled_h=1, pooled_w=1), [*draw(IMAGE), torch.tensor([region]).float()])
    with pytest.raises(td.Error, match=f"tested.*{message}"):
        net.predict(scope, feeds)


@pytest.mark.parametrize("bottoms", [2, 3, 4])
@pytest.mark.parametrize("sigma", [1, 3])
def test_smooth_l1_loss(bottoms, sigma):
    def reference(prediction, target, inside=1, outside=1):
        error = inside * (prediction - target)
        return [(outside * F.smooth_l1_loss(error, error * 0, reduction="none", beta=sigma**-2)).sum() / 3]

    feeds = draw(*[(3, 8)] * bottoms)
    net, scope, named = one_layer(SmoothL1Loss(sigma=sigma), feeds)
    leaves = [feed.clone().requires_grad_() for feed in feeds]
    (loss,) = reference(*leaves)
    net.forward(scope, named)
    assert_close(net.loss(scope), loss)
    assert_close(list(net.backward(scope, wrt=list(named)).values()), list(torch.autograd.grad(loss, leaves)))
