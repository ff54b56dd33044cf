import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal, assert_equal
from sources import batches, net_of, pictures

import torchdag as td
from torchdag.data import DummyData, MemoryData, set_arrays
from torchdag.layers import Filler

IMAGES = pictures(5)
SHAPE = {"batch_size": 2, "channels": 3, "height": 6, "width": 5}


def test_memory_goes_round_copies_of_its_arrays(device):
    net, scope = net_of(MemoryData(**SHAPE)), td.Scope(device)
    with pytest.raises(td.Error, match='"source".*set_arrays'):
        net.forward(scope)
    data, labels = torch.tensor(IMAGES, device=device).float().requires_grad_(), np.arange(5.0).reshape(5, 1, 1, 1)
    set_arrays(net, scope, data, labels)
    data.data[:], labels[:] = 0, 0
    order = np.arange(8) % 5
    assert_equal(batches(net, 4, scope), [IMAGES[order], order])
    set_arrays(net, scope, IMAGES[::-1], [4, 3, 2, 1, 0])
    assert_equal(batches(net, 1, scope.child()), [IMAGES[[4, 3]], np.array([4, 3])])


def test_memory_transforms_only_when_asked(device):
    net = net_of(MemoryData(**SHAPE | {"height": 4, "width": 4}, crop_size=4, scale=0.5, mean_value=3), "test")
    set_arrays(net, scope := td.Scope(device), IMAGES[:, :, :4, :4], range(5))
    assert_array_equal(batches(net, 1, scope)[0], IMAGES[:2, :, :4, :4])
    set_arrays(net, scope, IMAGES, range(5), transform=True)
    assert_array_equal(batches(net, 1, scope)[0], (IMAGES[:2, :, 1:5, :4] - 3.0) / 2)


def test_arrays_go_to_the_named_layer_and_must_fit():
    b = td.Builder("two")
    for name in "ab":
        b.add(MemoryData(**SHAPE), tops=[name, f"{name} label"], name=name)
    net, scope = b.build(), td.Scope()
    set_arrays(net, scope, IMAGES, range(5), "b")
    for arguments, message in [
        ((IMAGES, range(5)), r"MemoryData layers \['a', 'b'\], not None"),
        ((IMAGES, range(5), "c"), "not 'c'"),
        ((IMAGES[:, :2], range(5), "b"), r"shape \(3, 6, 5\), but the data is \(5, 2, 6, 5\)"),
        ((IMAGES[:0], [], "b"), "one or more rows"),
        ((IMAGES, range(4), "b"), r"each of 5 rows, but the labels are \(4,\)"),
        ((IMAGES, list("abcde"), "b"), '"labels" must be a tensor or an array of numbers'),
    ]:
        with pytest.raises(td.Error, match=message):
            set_arrays(net, scope, *arguments)
    assert_array_equal(net.predict(scope, outputs=["b"])["b"], IMAGES[:2])


@pytest.mark.parametrize(
    ("options", "shapes", "values"),
    [
        ("shape { dim: 2 dim: 3 }", [(2, 3), (2, 3)], [0, 0]),
        ("shape { dim: 2 } shape {} data_filler { value: 7 }", [(2,), ()], [7, 7]),
        (
            "num: 2 channels: [3, 1] height: 4 width: [5, 1] data_filler { value: 1 } data_filler { value: 2 }",
            [(2, 3, 4, 5), (2, 1, 4, 1)],
            [1, 2],
        ),
    ],
)
def test_dummy_shapes_and_fillers(options, shapes, values, device):
    net = td.Net.parse(f'layer {{ type: "DummyData" top: "a" top: "b" dummy_data_param {{ {options} }} }}')
    outputs = td.Net.parse(net.to_prototxt()).forward(td.Scope(device))
    wanted = [torch.full(shape, float(value), device=device) for shape, value in zip(shapes, values, strict=True)]
    torch.testing.assert_close([outputs["a"], outputs["b"]], wanted)


def test_dummy_draws_anew_for_each_top_and_call():
    state = torch.get_rng_state()
    net = net_of(DummyData(shape=[(2000,)], data_filler=Filler("gaussian", mean=3, std=2)))
    draws = np.reshape(batches(net, 2), (4, 2000))
    assert abs(draws.mean(1) - 3).max() < 0.2
    assert abs(np.cov(draws) / 4 - np.eye(4)).max() < 0.15
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a shape, or num"),
        ({"shape": [(1,)], "num": 1}, "either a shape, or num"),
        ({"num": 1}, "0 values of channels for 2 top"),
        ({"shape": [(1,)] * 3}, "3 values of shape for 2 top"),
        ({"shape": [(1,)], "data_filler": [Filler()] * 3}, "3 values of data_filler"),
        ({"shape": [(1,)], "data_filler": "gaussian"}, "takes a Filler"),
    ],
)
def test_dummy_options_that_do_not_fit(options, message):
    with pytest.raises(td.Error, match=message):
        net_of(DummyData(**options))
