import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sources import batches, net_of, pictures, source, varint

import torchdag as td

IMAGES = pictures(4)
MEAN = np.random.default_rng(0).uniform(0, 255, (3, 6, 5)).astype(np.float32)
MEANS = {
    "none": ({}, np.zeros_like(MEAN)),
    "one": ({"mean_value": 7.1}, np.full_like(MEAN, 7.1)),
    "each": ({"mean_value": (1.5, 2, 3)}, np.ones_like(MEAN) * np.float32([[[1.5]], [[2]], [[3]]])),
    "file": ({"mean_file": "mean.binaryproto"}, MEAN),
}


def write_mean():
    shape = b"\x08\x01\x10\x03\x18\x06\x20\x05"
    Path("mean.binaryproto").write_bytes(shape + b"\x2a" + varint(MEAN.nbytes) + MEAN.tobytes())


def transformed(image, mean, size, row, column, mirrored):
    top = np.empty((3, *size), np.float32)
    for c, y, x in np.ndindex(top.shape):
        at = c, row + y, column + x
        top[c, y, size[1] - 1 - x if mirrored else x] = (np.float32(image[at]) - mean[at]) * np.float32(0.017)
    return top


@pytest.mark.parametrize("phase", ["train", "test"])
@pytest.mark.parametrize(("crop", "mirror"), [(0, False), (0, True), (3, False), (3, True), (5, True)])
@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.parametrize("kind", ["LMDB", "images"])
def test_each_image_gets_one_of_the_allowed_windows_and_all_are_used(kind, mean, crop, mirror, phase):
    write_mean()
    options, mean = MEANS[mean]
    layer = source(kind, IMAGES[:2], batch_size=80, crop_size=crop, mirror=mirror, scale=0.017, **options)
    size = (crop, crop) if crop else (6, 5)
    spare = 6 - size[0], 5 - size[1]
    corners = [range(each + 1) if phase == "train" else [each // 2] for each in spare]
    choices = list(itertools.product(*corners, {False, mirror}))
    allowed = [{transformed(image, mean, size, *each).tobytes(): each for each in choices} for image in IMAGES[:2]]
    data, labels = batches(net_of(layer, phase), 3)
    assert {allowed[label][top.tobytes()] for top, label in zip(data, labels, strict=True)} == set(choices)


def test_a_float64_scope_transforms_in_float64():
    net = net_of(source("LMDB", IMAGES, batch_size=4, scale=0.1, mean_value=0.3))
    assert_array_equal(batches(net, 1, td.Scope(dtype=torch.float64))[0], (IMAGES - 0.3) * 0.1)


def test_options_come_from_both_blocks_and_are_saved_where_caffe_reads_them():
    source("LMDB", IMAGES, batch_size=1)
    net = td.Net.parse("""layer { name: "source" type: "Data" top: "data" top: "label" transform_param { mean_value: 1 }
                                  data_param { source: "LMDB" backend: LMDB batch_size: 4 scale: 2 } }""")
    assert_array_equal(batches(net, 1)[0], (IMAGES - 1.0) * 2)
    assert "transform_param { scale: 2.0 mean_value: 1.0 }" in " ".join(net.to_prototxt().split())


def test_read_mean():
    write_mean()
    assert_array_equal(td.data.read_mean("mean.binaryproto"), MEAN, strict=True)
    for stored, wanted in [(MEAN[None].astype(">f8"), MEAN), (MEAN[0], MEAN[:1]), (MEAN[:, 0, 0], MEAN[:, :1, :1])]:
        np.save("mean.npy", stored)
        assert_array_equal(td.data.read_mean(Path("mean.npy")), wanted, strict=True)
    np.save("mean.npy", IMAGES)
    with pytest.raises(td.Error, match=r"mean.npy holds an array of shape \(4, 3, 6, 5\)"):
        td.data.read_mean("mean.npy")
    for content in (b"", b"<html>", Path("mean.npy").read_bytes()[:-1]):
        Path("mean.npy").write_bytes(content)
        with pytest.raises(td.Error, match="mean.npy is not a .npy file"):
            td.data.read_mean("mean.npy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop_size": 6}, "'00000000' of .*LMDB is 6 high and 5 wide, less than crop_size 6"),
        ({"mean_value": (1, 2)}, "3 channel.*2 mean_values"),
        ({"mean_file": "small.npy"}, r"\(3, 6, 5\), but the mean_file small.npy has \(3, 5, 5\)"),
        ({"mean_file": "absent.binaryproto"}, '"source".*absent.binaryproto: cannot be read'),
        ({"mean_file": "small.npy", "mean_value": 1}, "both a mean_file and a mean_value"),
        ({"force_color": True, "force_gray": True}, "both force_color and force_gray"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"mean_file": 3}, "mean_file must be a path"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    np.save("small.npy", MEAN[:, :5])
    with pytest.raises(td.Error, match=message):
        net_of(source("LMDB", IMAGES, **{"batch_size": 1, **options}))
