from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from sources import batches, net_of, write_hdf5

import torchdag as td
from torchdag.data import HDF5Data, HDF5Output
from torchdag.layers import EuclideanLoss, InnerProduct

ROWS = np.arange(12).reshape(6, 2)


@pytest.mark.parametrize("stored", ["f2", "f4", ">f8", "u1", "u8", ">i2", "?"])
def test_each_top_is_the_dataset_of_its_name(stored):
    datasets = {"b": ROWS.astype(stored), "group/a": ROWS.reshape(6, 1, 2, 1, 1) / 7, "c": ROWS[:, 0]}
    write_hdf5("a.h5", unused=[1], **datasets)
    Path("list").write_text("a.h5")
    net = net_of(HDF5Data(source="list", batch_size=6), tops=list(datasets))
    outputs = td.Net.parse(net.to_prototxt()).predict(td.Scope(dtype=torch.float64))
    for name, values in datasets.items():
        assert net.shapes[name] == values.shape
        assert_array_equal(outputs[name], values)


def test_a_list_as_people_save_it():
    for index, name in enumerate(["été 1.h5", "b.h5", "c.h5"]):
        write_hdf5(name, data=ROWS[2 * index :][:2], label=[index] * 2)
    Path("list").write_bytes("\ufeffété 1.h5 \r\n\r\nb.h5 c.h5\r\n".encode())
    assert_array_equal(batches(net_of(HDF5Data(source="list", batch_size=3)), 2)[0], ROWS)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"data": ROWS, "labels": ROWS}, r"has no dataset \"label\", only \['data', 'labels'\]"),
        ({"data": ROWS, "label": ROWS[:5]}, "the same number of rows"),
        (
            {"data": ROWS, "label": ROWS[:, :1]},
            r"shapes \[\(2,\), \(1,\)\], but in .*a.h5 they have \[\(2,\), \(2,\)\]",
        ),
        ({"data": ROWS, "label": 3}, '"label" is not an array of numbers'),
        ({"data": ROWS, "label": [b"cat"] * 6}, '"label" is not an array of numbers'),
        ({"data": ROWS, "label/inner": ROWS}, '"label" is not an array of numbers'),
        (None, "cannot be read"),
    ],
)
def test_a_file_that_does_not_fit_is_named(second, message):
    write_hdf5("a.h5", data=ROWS, label=ROWS)
    if second:
        write_hdf5("b.h5", **second)
    Path("list").write_text("a.h5\nb.h5\n")
    with pytest.raises(td.Error, match=f"b.h5.*{message}"):
        batches(net_of(HDF5Data(source="list", batch_size=1)), 1)


def test_other_mistakes():
    write_hdf5("a.h5", data=ROWS[:0], label=ROWS[:0])
    Path("list").write_text("a.h5")
    with pytest.raises(td.Error, match="list have no rows"):
        batches(net_of(HDF5Data(source="list", batch_size=1)), 1)
    with pytest.raises(td.Error, match="a.h5 is not UTF-8 text.*the path of an HDF5 file on each line"):
        net_of(HDF5Data(source="a.h5", batch_size=1))
    with pytest.raises(td.Error, match='does not support "scale" in transform_param'):
        td.Net.parse('layer { type: "HDF5Data" top: "x" transform_param { scale: 2 } }')


def writer(file_name="out.h5"):
    b = td.Builder("writer")
    b.add(HDF5Output(file_name=file_name), b.input("x", (2, 2)), b.input("y", (2,)), name="out")
    return b.build()


def written(path="out.h5"):
    with h5py.File(path) as file:
        return file["data"][()], file["label"][()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_output_adds_the_rows_of_each_forward(dtype, device):
    Path("out.h5").write_text("from an earlier run")
    net, scope, labels = writer(), td.Scope(device, dtype), 1001 + np.arange(6)
    for rows in (slice(0, 2), slice(2, 5), slice(5, 6)):
        net.forward(scope, {"x": ROWS[rows], "y": labels[rows]})
    stored = np.float64 if dtype == torch.float64 else np.float32
    assert_array_equal(written()[0], ROWS.reshape(6, 2, 1, 1).astype(stored), strict=True)
    assert_array_equal(written()[1], labels.reshape(6, 1, 1, 1))


def test_output_resumes_and_each_rank_has_a_file():
    def write(label, **cursor):
        vars(net.cursor(scope, "out")).update(cursor)
        net.predict(scope, {"x": ROWS[:2], "y": [label] * 2})

    net, scope = writer(), td.Scope()
    for label in range(3):
        write(label)
    scope = td.Scope()
    write(7, calls=1)
    write(8)
    write(9, calls=0, rank=1, ranks=2)
    assert written()[1].ravel().tolist() == [0, 0, 7, 7, 8, 8]
    assert written("out.1.h5")[1].ravel().tolist() == [9, 9]


def test_output_keeps_its_rows_when_a_forward_fails():
    net, scope = writer(), td.Scope()
    net.forward(scope, feeds := {"x": ROWS[:2], "y": [1, 2]})
    with pytest.raises(td.Error, match=r'"label" has rows of shape \(1, 1, 1\), not \(2, 1, 1\)'):
        net.forward(scope, {"x": ROWS[:2], "y": ROWS[:2]})
    with pytest.raises(td.Error, match="same number of rows"):
        net.forward(scope, {"x": ROWS, "y": [1]})
    with h5py.File("out.h5"), pytest.raises(td.Error, match="out.h5: rows cannot be added"):
        net.forward(scope, feeds)
    assert list(map(len, written())) == [2, 2]
    with pytest.raises(td.Error, match="out.h5: cannot be written"):
        writer("absent/out.h5").forward(td.Scope(), feeds)


def test_output_runs_beside_training():
    b = td.Builder("logged")
    guess, target = b.add(InnerProduct(num_output=2), b.input("x", (6, 2)), name="guess"), b.input("y", (6, 2))
    b.add(HDF5Output(file_name="out.h5"), guess, target)
    b.add(EuclideanLoss(), guess, target, name="loss")
    solver = td.Solver(b.build(), td.Scope(), td.SGD(lr=0.01))
    losses = [float(solver.step([ROWS, ROWS])["loss"]) for _ in range(3)]
    assert losses == pytest.approx(np.square(np.subtract(*written())).reshape(3, -1).sum(1) / 12, rel=1e-4)
    assert losses[2] < losses[0]
