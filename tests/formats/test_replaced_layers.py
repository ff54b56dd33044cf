"""A user's class takes the name of a built-in layer, and has the options of another fork."""

from dataclasses import dataclass
from typing import Literal

import pytest
import torch

import torchdag as td
from torchdag import layers
from torchdag.formats.prototxt import format_net, parse_net


def read(kind, options=""):
    """The layer, which must also survive being saved."""
    net = parse_net(f'layer {{ name: "it" type: "{kind}" {options} }}')
    assert parse_net(format_net(net)) == net
    return net.layers[0].layer


def test_a_replacement_runs_with_options_from_the_block_that_files_use():
    @td.register_layer
    class Normalize(td.Layer):
        power: float = 2.0
        eps: float = 0.0

        def forward(self, ctx, bottom):
            return bottom / (bottom.abs().pow(self.power).sum() + self.eps)

    net = td.Net.parse("""
        input: "x" input_shape { dim: 2 }
        layer { name: "it" type: "Normalize" bottom: "x" top: "y" norm_param { power: 1 eps: 4 } }
    """)
    scope = td.Scope()
    net.init(scope)
    assert net.predict(scope, {"x": torch.tensor([1.0, -3.0])})["y"].tolist() == [0.125, -0.375]
    assert "norm_param" in net.to_prototxt()
    assert read("Normalize", "normalize_param { power: 3 eps: 1 }") == Normalize(power=3, eps=1)
    with pytest.raises(td.Error, match='"it".*"across_spatial" in norm_param'):
        read("Normalize", "norm_param { across_spatial: false }")


def test_a_replacement_may_give_an_option_another_type():
    @td.register_layer
    class Interp(td.Layer):
        zoom_factor: float = 1.0
        height: tuple[int, ...] = ()
        width: str = ""
        pad_beg: bool = False
        pad_end: Literal["SAME", "VALID"] = "SAME"

    text = 'interp_param { zoom_factor: 1.5 height: [2, 3] width: "auto" pad_beg: true pad_end: VALID }'
    assert read("Interp", text) == Interp(zoom_factor=1.5, height=(2, 3), width="auto", pad_beg=True, pad_end="VALID")


def test_a_replacement_may_add_choices_and_nested_options():
    @dataclass(frozen=True)
    class SoftSuppression:
        nms_threshold: float = 0.3
        sigma: float = 0.5

    @td.register_layer
    class DetectionOutput(layers.DetectionOutput):
        code_type: Literal["CORNER", "ROTATED"] = "CORNER"
        nms_param: SoftSuppression | None = None
        save_file: str = ""

        def __post_init__(self):
            pass

    text = 'detection_output_param { num_classes: 2 code_type: ROTATED nms_param { sigma: 2 } save_file: "a" }'
    assert read("DetectionOutput", text) == DetectionOutput(
        num_classes=2, code_type="ROTATED", nms_param=SoftSuppression(sigma=2), save_file="a"
    )
    with pytest.raises(td.Error, match="CENTER_SIZE is not supported"):
        read("DetectionOutput", text.replace("ROTATED", "CENTER_SIZE"))


def test_a_layer_that_shares_the_block_keeps_its_own_types():
    @td.register_layer
    class Convolution(td.Layer):
        num_output: float = 1.0
        group: tuple[int, ...] = ()
        pad: int = 0

    text = "convolution_param { num_output: 4 group: 4 kernel_size: 3 }"
    assert read("Convolution", "convolution_param { num_output: 0.5 group: [1, 2] pad: -1 }") == Convolution(
        num_output=0.5, group=(1, 2), pad=-1
    )
    assert (read("ConvolutionDepthwise", text).num_output, read("ConvolutionDepthwise", text).group) == (4, 4)
    with pytest.raises(td.Error, match='"it".*group takes one value, but has 2'):
        read("ConvolutionDepthwise", text.replace("group: 4", "group: [2, 2]"))
    with pytest.raises(td.Error, match='"it".*num_output must be a whole number'):
        read("ConvolutionDepthwise", text.replace("num_output: 4", "num_output: 4.5"))


def test_a_replacement_reads_a_shape_as_caffe_writes_it():
    @td.register_layer
    class Reshape(td.Layer):
        shape: tuple[int, ...] = ()

    assert read("Reshape", "reshape_param { shape { dim: 2 dim: -1 } }") == Reshape(shape=(2, -1))
