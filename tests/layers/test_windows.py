"""Convolution over any number of axes, its relatives, and stochastic pooling, against their definitions."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from single_layers import OneLayer, assert_matches, draw, randn
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import SPP, Convolution, Deconvolution, Filler, Im2col, Pooling

# The size, kernel, stride, pad and dilation of up to five axes.
AXES = [(4, 2, 2, 1, 3), (3, 2, 1, 0, 1), (4, 1, 2, 0, 1), (2, 3, 1, 1, 1), (1, 1, 1, 0, 2)]


def options(axes):
    names = ("kernel_size", "stride", "pad", "dilation")
    return {name: [axis[i] for axis in AXES[:axes]] or 1 for i, name in enumerate(names, 1)}


def meetings(axes, large, small):
    """Each place in the large plane, tap of the kernel and place in the small plane that a convolution joins."""
    taps = itertools.product(*(range(axis[1]) for axis in AXES[:axes]))
    for tap, at in itertools.product(taps, itertools.product(*map(range, small))):
        place = [i * stride - pad + k * step for i, k, (_, _, stride, pad, step) in zip(at, tap, AXES, strict=False)]
        if all(0 <= index < size for index, size in zip(place, large, strict=True)):
            yield (..., *place), (..., *tap), (..., *at)


def grouped(weights):
    return torch.block_diag(*weights.chunk(2))


@pytest.mark.parametrize("axes", range(6))
def test_convolution_matches_its_definition(axes):
    plane, top_plane = (4, 3, 4, 2, 1)[:axes], (2, 2, 2, 2, 1)[:axes]

    def reference(x, weight, bias):
        top = bias.view(6, *[1] * axes).expand(2, 6, *top_plane).clone()
        for place, tap, at in meetings(axes, plane, top_plane):
            top[at] += x[place] @ grouped(weight[tap]).t()
        return [top]

    assert_matches(Convolution(num_output=6, group=2, **options(axes)), draw((2, 4, *plane)), reference)


@pytest.mark.parametrize("axes", range(6))
def test_deconvolution_matches_its_definition(axes):
    plane, top_plane = (2, 2, 2, 2, 1)[:axes], (4, 3, 3, 2, 1)[:axes]

    def reference(x, weight, bias):
        assert weight.shape[:2] == (4, 3)
        top = bias.view(6, *[1] * axes).expand(2, 6, *top_plane).clone()
        for place, tap, at in meetings(axes, top_plane, plane):
            top[place] += x[at] @ grouped(weight[tap])
        return [top]

    assert_matches(Deconvolution(num_output=6, group=2, **options(axes)), draw((2, 4, *plane)), reference)


@pytest.mark.parametrize("axes", range(6))
def test_im2col_matches_its_definition(axes):
    plane, top_plane = (4, 3, 4, 2, 1)[:axes], (2, 2, 2, 2, 1)[:axes]

    def reference(x):
        top = x.new_zeros(2, 3, *(axis[1] for axis in AXES[:axes]), *top_plane)
        for place, tap, at in meetings(axes, plane, top_plane):
            top[(..., *tap[1:], *at[1:])] = x[place]
        return [top.flatten(1, 1 + axes)]

    assert_matches(Im2col(**options(axes)), draw((2, 3, *plane)), reference)


@pytest.mark.parametrize("factor", [2, 3])
def test_a_bilinear_deconvolution_interpolates(factor):
    shape = {"kernel_size": 2 * factor - factor % 2, "stride": factor, "pad": factor // 2}
    image = randn(1, 2, 4, 4)
    top = OneLayer(Deconvolution(num_output=2, group=2, weight_filler=Filler("bilinear"), **shape), image).forward()
    inside = (..., slice(1, -1), slice(1, -1))  # the rim is blended with zeros
    assert_close(top[inside], F.interpolate(image, scale_factor=factor, mode="bilinear")[inside])


def test_stochastic_pooling_draws_by_share_and_passes_the_diff_to_the_winner():
    window = torch.tensor([[0.0, 1.0], [2.0, 5.0]])
    pooling = OneLayer(Pooling(pool="STOCHASTIC", kernel_size=2), window.expand(100, 100, 2, 2))
    first, second = pooling.forward(), pooling.forward()
    values, counts = first.unique(return_counts=True)
    assert values.tolist() == [1, 2, 5]
    assert_close(counts / 10000, values / 8, rtol=0, atol=0.02)
    assert (first == second).float().mean().item() == pytest.approx(30 / 64, abs=0.02)  # as independent draws agree
    assert_close(pooling.backward(torch.ones_like(second)), (window == second).float())


def test_stochastic_pooling_in_testing_is_the_mean_of_the_draw():
    def sums(blob):
        return F.avg_pool2d(blob, 3, 2, 1, ceil_mode=True, divisor_override=1)

    image = randn(2, 3, 6, 5).abs()
    pooling = OneLayer(Pooling(pool="STOCHASTIC", kernel_size=3, stride=2, pad=1), image, phase="test")
    assert_close(pooling.forward(), sums(image**2) / sums(image))


@pytest.mark.parametrize("phase", ["train", "test"])
def test_stochastic_pooling_refuses_negative_values(phase):
    with pytest.raises(td.Error, match="negative. Put a ReLU"):
        OneLayer(Pooling(pool="STOCHASTIC", kernel_size=1), [[[[1.0, -1.0]]]], phase=phase).forward()


@pytest.mark.parametrize("phase", ["train", "test"])
def test_stochastic_pooling_of_zeros_or_of_no_element_is_zero(phase):
    pooling = OneLayer(Pooling(pool="STOCHASTIC", kernel_size=1, stride=2), [[[[0.0, 7.0, 3.0, 7.0]]]], phase=phase)
    assert_close(pooling.forward().flatten(), torch.tensor([0.0, 3.0, 0.0]))
    assert_close(pooling.backward(torch.ones(1, 1, 1, 3)).flatten()[1:], torch.tensor([0.0, 1.0, 0.0]))


@pytest.mark.parametrize(("pool", "reference"), [("MAX", F.adaptive_max_pool2d), ("AVE", F.adaptive_avg_pool2d)])
def test_spp_gives_rows_of_one_length_for_any_size(pool, reference):
    pyramid = OneLayer(SPP(pyramid_height=3, pool=pool), randn(2, 3, 4, 4))
    for plane in [(4, 4), (8, 12)]:
        pyramid.feeds["x0"] = image = randn(2, 3, *plane)
        assert_close(pyramid.forward(), torch.cat([reference(image, bins).flatten(1) for bins in (1, 2, 4)], 1))
