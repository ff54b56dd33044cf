"""AutoCrop lines its bottoms up: symmetric filters leave a ramp as it is, so any shift would show."""

import pytest
import torch
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import AutoCrop, Convolution, Crop, Deconvolution, Filler, Permute, Pooling, ReLU

BLUR = Convolution(num_output=1, kernel_size=3, pad=(9, 5), dilation=(2, 1), weight_filler=Filler(value=1 / 9))
HALVE = Pooling(pool="AVE", kernel_size=2, stride=2)
DOUBLE = Deconvolution(num_output=1, kernel_size=4, stride=2, weight_filler=Filler("bilinear"))


def side_output(crop, *layers):
    b = td.Builder()
    top = image = b.input("image", (1, 1, 24, 24))
    for layer in layers:
        top = b.add(layer, top)
    b.add(crop, top, image, name="cropped")
    return b.build()


@pytest.mark.filterwarnings("error")
def test_a_ramp_comes_back_in_its_place():
    net = td.Net.parse(side_output(AutoCrop(), BLUR, ReLU(), HALVE, DOUBLE).to_prototxt())
    net.init(scope := td.Scope())
    ramp = (torch.arange(20.0)[:, None] + torch.arange(30.0) / 8)[None, None]
    assert_close(net.predict(scope, {"image": ramp})["cropped"][..., 5:-5, 5:-5], ramp[..., 5:-5, 5:-5])


@pytest.mark.filterwarnings("error")
def test_a_crop_like_heds_warns_unless_it_has_an_offset():
    with pytest.warns(UserWarning, match=r'"cropped".*by \(8, 5\) pixels.*AutoCrop'):
        side_output(Crop(), BLUR, HALVE, DOUBLE)
    side_output(Crop(offset=0), BLUR, HALVE, DOUBLE)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([DOUBLE], "differ in scale"),
        ([Convolution(num_output=1, kernel_size=2, pad=1)], "offset of 0.5"),
        ([Convolution(num_output=1, kernel_size=3)], "offset of -1"),
        ([Permute(order=(0, 1, 3, 2))], "cannot follow the pixels"),
    ],
)
def test_bottoms_that_cannot_be_lined_up_are_refused(layers, words):
    with pytest.raises(td.Error, match=f'"cropped".*{words}'):
        side_output(AutoCrop(), *layers)


def test_two_inputs_cannot_be_lined_up():
    b = td.Builder()
    with pytest.raises(td.Error, match="no common blob"):
        b.add(AutoCrop(), b.input("x", (1, 1, 4, 4)), b.input("y", (1, 1, 2, 2)))
        b.build()
