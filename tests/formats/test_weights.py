"""Files are built from the wire format by hand, so that they do not depend on the schema under test."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from wire import field, layer, shape, varint

import torchdag as td
from torchdag.formats.stored import LayerWeights
from torchdag.formats.weights import fits, read_weights, write_weights
from torchdag.limits import Limit

NET = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 3 } } }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 2 bias_term: false } }
"""
VALUES = np.array([[1, -2, 3], [0.5, 5, 6]], "<f4")


def raw(code, dtype):
    return field(10, code) + field(12, VALUES.astype(dtype).tobytes())


DATA = field(5, VALUES.tobytes())
BLOB = shape(2, 3) + DATA
UNPACKED = [varint(5 << 3 | 5) + value.tobytes() for value in VALUES.flat]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.caffemodel"


def load(path, data):
    path.write_bytes(data)
    net, scope = td.Net.parse(NET), td.Scope()
    net.load_weights(scope, path)
    return net.params(scope)["fc"][0].data


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(layer(BLOB), id="float"),
        pytest.param(layer(shape(2, 3) + field(8, VALUES.astype("<f8").tobytes())), id="double"),
        pytest.param(layer(shape(2, 3) + raw(0, "<f8")), id="raw float64"),
        pytest.param(layer(shape(2, 3) + raw(1, "<f4")), id="raw float32"),
        pytest.param(layer(shape(2, 3) + raw(2, "<f2")), id="raw float16"),
        pytest.param(layer(shape(2, 3) + b"".join(field(5, row.tobytes()) for row in VALUES)), id="two runs"),
        pytest.param(layer(shape(2, 3) + b"".join(UNPACKED)), id="unpacked"),
        pytest.param(layer(shape(2, 3) + b"".join(UNPACKED[:3]) + field(5, VALUES[1].tobytes())), id="half packed"),
        pytest.param(layer(field(1, 1) + field(2, 1) + field(3, 2) + field(4, 3) + DATA), id="legacy shape"),
        pytest.param(layer(shape(2, 3, 1, 1) + DATA), id="trailing ones"),
        pytest.param(field(2, field(4, b"fc") + field(5, 14) + field(6, BLOB)), id="V1"),
        pytest.param(field(2, field(1, field(1, b"fc") + field(50, BLOB))), id="V0"),
        pytest.param(layer(BLOB, extra=field(145, 1) + field(143, b"\xff\xff")), id="fork"),
        pytest.param(layer(BLOB, name=b"left \xff over") + layer(BLOB), id="leftover layer"),
    ],
)
def test_every_way_to_store_a_blob_reads_alike(path, data):
    assert load(path, data).tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        (b"", "0 bytes"),
        (b"\n\n<!DOCTYPE html>\n<html></html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (b"\x89HDF\r\n\x1a\n\x00", "HDF5"),
        (field(1, b"only a name"), '(?s:.*)"fc": not in the file'),
        (b"PK\x03\x04\x00", "zip"),
        (NET.encode(), "prototxt.*swapped"),
        (layer(BLOB)[:-5], "cut short"),
        (field(1, 4) + field(2, b"net_iter_4.caffemodel") + field(3, BLOB), "solver state"),
        (layer(shape(2, 4) + DATA), r'blob 0 of layer "fc" holds 6 values.*\(2, 4\) needs 8'),
        (layer(shape(-2, -3) + DATA), '"fc".*damaged'),
        (layer(shape(2, 3) + field(5, bytes(23))), '"fc" is damaged'),
        (layer(shape(2, 3) + raw(3, "<i4")), '"fc".*not floats'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_called_what_it_is(path, data, pattern):
    with pytest.raises(td.Error, match=f"weights.caffemodel.*{pattern}"):
        load(path, data)


def test_a_cut_file_is_refused_and_a_changed_one_raises_nothing_else(path):
    data = field(1, b"net") + layer(BLOB)
    for index in range(len(data)):
        with pytest.raises(td.Error):
            load(path, data[:index])
        for byte in (b"\x00", b"\x7f", b"\xff"):
            path.write_bytes(data[:index] + byte + data[index + 1 :])
            with suppress(td.Error):
                read_weights(path)


def test_repeated_names_count_layers_without_blobs(path):
    path.write_bytes(layer(BLOB) + layer() + layer(BLOB) + layer(name=b"relu"))
    assert list(read_weights(path)) == ["fc", "fc#3"]


def test_missing_and_repeated_names_match_the_nets(path):
    names = ["", "", "fc", "fc", "fc#2"]
    options = "inner_product_param { num_output: 1 bias_term: false }"
    net = td.Net.parse(
        'input: "x" input_shape { dim: 1 dim: 1 }'
        + "".join(
            f'layer {{ name: "{name}" type: "InnerProduct" bottom: "x" top: "y{index}" {options} }}'
            for index, name in enumerate(names)
        )
    )
    write_weights(
        path, "", [LayerWeights(name, "InnerProduct", [torch.full((1, 1), index)]) for index, name in enumerate(names)]
    )
    scope = td.Scope()
    net.load_weights(scope, path)
    assert [blobs[0].data.item() for blobs in net.params(scope).values()] == [0, 1, 2, 3, 4]


def test_the_bytes_written_are_caffes(path):
    write_weights(path, "net", [LayerWeights("fc", "InnerProduct", [torch.tensor(VALUES.T.copy()).T])])
    assert path.read_bytes() == field(1, b"net") + layer(DATA + shape(2, 3), extra=field(2, b"InnerProduct"))


def test_more_than_2_gb_is_refused_before_anything_is_overwritten(path, monkeypatch):
    path.write_bytes(b"old")
    with pytest.raises(td.Error, match="2 GB.*safetensors"):
        write_weights(path, "net", [LayerWeights("fc", "InnerProduct", [torch.zeros(1).expand(2**29)])])
    # The numbers alone fit, but not with the names and shapes around them.
    monkeypatch.setattr("torchdag.limits.FILE", Limit(VALUES.nbytes, "bytes"))
    with pytest.raises(td.Error, match="2 GB"):
        write_weights(path, "net", [LayerWeights("fc", "InnerProduct", [torch.tensor(VALUES)])])
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("stored", "wanted", "expected"),
    [
        ((1, 1, 500, 800), (500, 800), True),
        ((1, 64, 1, 1), (64,), True),
        ((64,), (1, 64, 1, 1), True),
        ((1, 1, 1, 800), (1, 800), True),
        ((1, 1, 1, 1), (), True),
        ((20, 1, 5, 5), (20, 1, 5, 5), True),
        ((20, 1, 5, 5), (20, 5, 5), False),
        ((1, 1, 3, 1), (1, 1, 1, 3), False),
        ((1, 1, 800, 500), (500, 800), False),
        ((400000,), (500, 800), False),
    ],
)
def test_fits(stored, wanted, expected):
    assert fits(stored, wanted) is expected
