from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import pytest

import torchdag as td
from torchdag.formats.prototxt import format_net, parse_net
from torchdag.layers import Filler
from torchdag.layers.definition import LayerDef, NetDef


@dataclass(frozen=True)
class Transform:
    scale: float = 1.0
    mean_value: tuple[float, ...] = ()
    jitter: float = 0.0


@dataclass(frozen=True)
class Stage:
    size: int
    mode: Literal["FAST", "EXACT"] = "FAST"
    filler: Filler | None = None
    then: Stage | None = None


class Source(td.Layer):
    scale: float = 1.0
    transform_param: Transform = Transform()
    first: Stage | None = None
    stage: tuple[Stage, ...] = ()

    option_blocks = ("data_param",)


@pytest.fixture(autouse=True)
def registered(own_registry):
    td.register_layer(Source)


def read(options):
    return parse_net(f'layer {{ name: "it" type: "Source" {options} }}').layers[0].layer


def write(layer):
    return format_net(NetDef(layers=(LayerDef("it", layer),)))


def test_a_dataclass_named_after_a_block_is_that_whole_block():
    layer = read("data_param { scale: 2 } transform_param { scale: 3 mean_value: [1, 2] jitter: 0.5 }")
    assert layer == Source(scale=2, transform_param=Transform(3, (1, 2), 0.5))
    assert "\n  transform_param {" in write(layer)
    assert "transform_param" not in write(Source())


def test_any_other_dataclass_is_a_block_inside_the_layers_own():
    layer = read("data_param { first { size: 1 then { size: 2 mode: EXACT } } stage { size: 3 } stage { size: 4 } }")
    assert layer == Source(first=Stage(1, then=Stage(2, "EXACT")), stage=(Stage(3), Stage(4)))


@pytest.mark.parametrize(
    "layer",
    [
        Source(),
        Source(scale=2, transform_param=Transform(scale=0.5, jitter=1 / 3)),
        Source(first=Stage(1, filler=Filler("xavier"), then=Stage(2)), stage=(Stage(3, "EXACT"),)),
    ],
)
def test_nested_options_read_back_equal(layer):
    assert parse_net(write(layer)).layers[0].layer == layer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("transform_param { mirror: true }", '"mirror" in transform_param'),
        ("data_param { first { } }", '"size" is missing. Add first { size'),
        ("data_param { first { sizes: 1 } }", 'no field "sizes"'),
    ],
)
def test_a_mistake_in_a_nested_block_is_named(options, message):
    with pytest.raises(td.Error, match=f'(?=.*"it").*{message}'):
        read(options)


def test_a_nested_option_that_is_no_dataclass_is_not_saved():
    with pytest.raises(td.Error, match='"it".*first=3'):
        write(Source(first=3))
