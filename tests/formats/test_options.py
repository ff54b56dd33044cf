from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import pytest

import torchdag as td
from torchdag.formats.prototxt import format_net, parse_net
from torchdag.layers import Convolution, InnerProduct, Input, ReLU, Reshape, Scale
from torchdag.layers.base import Shape
from torchdag.layers.definition import LayerDef, NetDef
from torchdag.layers.fillers import Filler

if TYPE_CHECKING:
    from torch import Tensor

XAVIER = Filler(type="xavier")


class MyLayer(td.Layer):
    beta: float = 1.0
    count: int = 1
    flag: bool = True
    label: str = "a"
    mode: Literal["fast", "exact"] = "fast"
    fallback: Literal["exact", "none"] | None = None
    norm: Literal["l-1", "l-2"] = "l-1"
    sizes: tuple[int, ...] = (1, 2)
    kernel: int | tuple[int, ...] = 1
    shapes: tuple[Shape, ...] = ()
    limit: float | None = 6.0
    filler: Filler = XAVIER
    extra_filler: Filler | None = None
    function: Callable[[float], float] = abs
    table: Tensor | None = None

    def forward(self, ctx, x):
        return x * self.beta


def read(kind, options=""):
    return parse_net(f'layer {{ name: "it" type: "{kind}" {options} }}').layers[0].layer


def write(layer):
    return format_net(NetDef(layers=(LayerDef("it", layer),)))


@pytest.mark.parametrize(
    "layer",
    [
        Input(shape=((2, 3), (), (4,))),
        Reshape(shape=(0, -1)),
        Reshape(shape=(5,)),
        ReLU(negative_slope=0.1),
        Scale(),
        Scale(filler=Filler()),
        InnerProduct(num_output=3),
        InnerProduct(num_output=3, weight_filler=Filler(type="msra", variance_norm="AVERAGE")),
        Convolution(num_output=2, kernel_size=3, weight_filler=Filler()),
        Convolution(num_output=2, kernel_size=(3, 1), pad=(1, 0), bias_term=False),
        MyLayer(),
        MyLayer(beta=1 / 3, count=-(2**40), flag=False, label="", mode="exact", fallback="exact", norm="l-2"),
        MyLayer(sizes=(3,), kernel=(3, 5), shapes=((1, 2), (3,)), limit=0.0, filler=Filler(), extra_filler=Filler()),
    ],
    ids=lambda layer: layer.type,
)
def test_a_layer_reads_back_equal(layer):
    td.register_layer(MyLayer)
    assert parse_net(write(layer)).layers[0].layer == layer


def test_an_absent_filler_means_what_it_does_in_caffe():
    assert read("InnerProduct", "inner_product_param { num_output: 3 }").weight_filler == Filler()
    assert "weight_filler" in write(InnerProduct(num_output=3))


def test_float32_options_read_as_their_shortest_decimal():
    assert read("ReLU", "relu_param { negative_slope: 0.10000000149 }") == ReLU(negative_slope=0.1)


def test_choices_of_kernel_are_dropped():
    plain = "convolution_param { num_output: 2 kernel_size: 3 }"
    assert read("Convolution", plain.replace("}", "engine: CUDNN force_nd_im2col: true }")) == read(
        "Convolution", plain
    )


def test_a_users_block_works_once_its_layer_is_registered():
    text = """
        input: "x" input_shape { dim: 1 }
        layer { name: "mine" type: "MyLayer" bottom: "x" top: "y" my_layer_param { beta: 1.5 mode: exact } }
    """
    with pytest.raises(td.Error, match="(?s)MyLayer.*my_layer_param.*register_layer"):
        td.Net.parse(text)
    td.register_layer(MyLayer)
    net = td.Net.parse(td.Net.parse(text).to_prototxt())
    assert "beta: 1.5" in net.to_prototxt()
    assert "mode: exact" in net.to_prototxt()


def test_a_subclass_keeps_its_bases_block():
    @td.register_layer
    class Capped(ReLU):
        cap: float = 6.0

    @td.register_layer
    class Louder(MyLayer):
        gain: int = 1

    assert read("Capped", "relu_param { negative_slope: 2 } capped_param { cap: 3 }") == Capped(negative_slope=2, cap=3)
    louder = read("Louder", "my_layer_param { beta: 2 } louder_param { gain: 3 }")
    assert (louder.beta, louder.gain) == (2, 3)


def test_a_replacement_decides_which_of_caffes_options_it_has():
    @td.register_layer
    class Pooling(td.Layer):
        pool: Literal["MAX"] = "MAX"
        wrap: bool = False

    assert read("Pooling", "pooling_param { pool: MAX wrap: true }") == Pooling(wrap=True)
    with pytest.raises(td.Error, match='"it".*AVE.*MAX'):
        read("Pooling", "pooling_param { pool: AVE }")
    with pytest.raises(td.Error, match='"it".*"stride" in pooling_param'):
        read("Pooling", "pooling_param { stride: 2 }")


def test_fields_that_caffe_requires_are_always_written():
    @td.register_layer
    class Clip(td.Layer):
        min: float = 0.0
        max: float = 1.0

    assert "min: 0" in write(Clip())


def test_an_oddly_named_layer_spoils_no_other():
    @td.register_layer
    class Odd(td.Layer):
        type = "odd-one"
        size: int = 1

    assert read("odd-one") == Odd()
    assert read("ReLU") == ReLU()


@pytest.mark.parametrize(
    "options",
    [
        {"function": round},
        {"table": 3},
        {"limit": None},
        {"sizes": ()},
        {"count": 2**70},
        {"count": 1.5},
        {"mode": "slow"},
        {"norm": "l-3"},
        {"filler": "xavier"},
        {"filler": Filler(value=1e300)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_a_prototxt_cannot_hold_is_refused(options):
    td.register_layer(MyLayer)
    with pytest.raises(td.Error, match=f'"it".*({next(iter(options))}|value)'):
        write(MyLayer(**options))


def test_an_unregistered_layer_is_not_saved():
    with pytest.raises(td.Error, match='"it".*MyLayer is not registered.*register_layer'):
        write(MyLayer())
