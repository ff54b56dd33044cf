"""Fields of NVCaffe and Intel Caffe: those that only say how to compute are dropped, and the others refused."""

import pytest

import torchdag as td

NET = """{net} input: "x" input_shape {{ dim: [1, 2, 3, 3] }}
layer {{ type: "Convolution" bottom: "x" top: "y" {layer} convolution_param {{ num_output: 1 kernel_size: 1 {conv} }} }}
layer {{ type: "Concat" bottom: "y" top: "z" concat_param {{ {concat} }} }}"""


def parsed(net="", layer="", conv="", concat=""):
    return td.Net.parse(NET.format(net=net, layer=layer, conv=conv, concat=concat)).to_prototxt()


def test_engines_and_precisions_change_nothing():
    assert parsed() == parsed(
        net='engine: "MKLDNN" default_forward_type: FLOAT16 global_grad_scale: 1000',
        layer='engine: "MKL2017" forward_math: FLOAT quantization_param { bw_params: 8 scale_in: 2.5 }',
        conv='engine: MKLDNN conv_algorithm: "winograd" cudnn_convolution_algo_seeker: GET',
        concat="engine: MKL2017",
    )


@pytest.mark.parametrize("field", [{"conv": "relu: true"}, {"concat": "per_fla_fuse: true"}])
def test_a_field_that_fuses_another_layer_in_is_refused(field):
    with pytest.raises(td.Error, match=r"relu|per_fla_fuse"):
        parsed(**field)
