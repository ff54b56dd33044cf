"""Valid files that look odd, files in memory, and what a message says of a path that cannot be read."""

import io
import os
import traceback
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from wire import field, shape

import torchdag as td
from torchdag import caffe

NET = """input: "x" input_shape { dim: 1 dim: 3 }
layer { name: "a" type: "InnerProduct" bottom: "x" top: "a" inner_product_param { num_output: 3 } }
layer { name: "b" type: "InnerProduct" bottom: "a" top: "b" inner_product_param { num_output: 3 } loss_weight: 1 }"""
WEIGHT, BIAS = np.arange(9.0).reshape(3, 3), np.array([0.5, -1, 2])
WANTED = [WEIGHT.tolist(), BIAS.tolist()] * 2


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(NET)
    return td.Net.parse(NET)


def values(net, scope):
    return [blob.data.tolist() for blobs in net.params(scope).values() for blob in blobs]


def loaded(net, source):
    net.load_weights(scope := td.Scope(), source)
    return values(net, scope)


def saved(net, name):
    net.init(scope := td.Scope())
    for weight, bias in net.params(scope).values():
        weight.data, bias.data = WEIGHT, BIAS
    net.save_weights(scope, name)
    return Path(name).read_bytes()


@pytest.mark.parametrize("start", [[103.939], [0, np.frombuffer(b"{{{B", "<f4")[0]]], ids=["text", "safetensors"])
def test_a_mean_that_looks_like_another_kind_of_file(net, start):
    mean = np.full((3, 40, 40), 103.939, "<f4")
    mean.flat[: len(start)] = start
    Path("mean").write_bytes(field(5, mean.tobytes()) + shape(1, 3, 40, 40))
    np.testing.assert_array_equal(td.data.read_mean("mean"), mean)


@pytest.mark.parametrize("link", ["hard", "soft", "external"])
@pytest.mark.parametrize("target", ["", "/0"], ids=["group", "dataset"])
def test_hdf5_weights_with_links(net, link, target):
    layer = {"data/a/0": WEIGHT, "data/a/1": BIAS}
    with h5py.File("w.h5", "w") as file, h5py.File("other.h5", "w") as other:
        file.update(layer | ({"data/b/1": BIAS} if target else {}))
        other.update({"kept/0": WEIGHT, "kept/1": BIAS})
        file["data/a/loop"] = h5py.SoftLink("/data")
        file[f"data/b{target}"] = {
            "hard": file[f"data/a{target}"],
            "soft": h5py.SoftLink(f"/data/a{target}"),
            "external": h5py.ExternalLink("other.h5", f"/kept{target}"),
        }[link]
    assert loaded(net, "w.h5") == loaded(net, Path("w.h5").read_bytes()) == WANTED
    if link == "external":
        os.remove("other.h5")
        with pytest.raises(td.Error, match=f'"/data/b{target}" is a link to nothing'):
            net.load_weights(td.Scope(), "w.h5", strict=False)


@pytest.mark.parametrize("size", [512, 8192])
def test_hdf5_weights_and_states_after_a_user_block(net, size):
    first, second = (td.Solver(net, td.Scope(), td.SGD(0.1)) for _ in range(2))
    net.load_weights(first.scope, saved(net, "w.h5"))
    first.iteration = 7
    state = first.snapshot("run", "HDF5")
    for name in (state, "w.h5"):
        with h5py.File(name) as plain, h5py.File("new", "w", userblock_size=size) as file:
            for key in plain:
                plain.copy(key, file)
        Path(name).write_bytes(b"MATLAB 7.3" + Path("new").read_bytes()[10:])
    second.restore(state)
    assert second.iteration == 7
    assert loaded(net, "w.h5") == loaded(net, Path("w.h5").read_bytes()) == values(net, second.scope) == WANTED


@pytest.mark.parametrize("name", ["w.caffemodel", "w.h5", "w.safetensors", "w.pt"])
def test_weights_from_memory(net, name):
    data = saved(net, name)
    after_a_header = io.BytesIO(b"head" + data)
    after_a_header.read(4)
    with open(name, "rb") as file:
        for source in (data, bytearray(data), memoryview(data), np.frombuffer(data, np.uint8), after_a_header, file):
            assert loaded(net, source) == WANTED
        assert not file.closed
    assert loaded(net, [name, io.BytesIO(data)]) == WANTED
    with pytest.raises(td.Error, match="^The file in memory.*cut short"):
        loaded(net, data[:-9])


def test_safetensors_in_memory_keep_the_order_of_unnamed_twins(net):
    def twins(*numbers):
        b = td.Builder("outer")
        x = b.input("x", (1, 1))
        for number in numbers:
            b.add(td.layers.InnerProduct(num_output=1), x, name=f"net{number}/innerproduct1")
        return b.build()

    first = twins(9, 10)  # which sort the other way as text
    first.init(scope := td.Scope())
    first.save_weights(scope, "w.safetensors")
    assert loaded(twins(11, 12), Path("w.safetensors").read_bytes()) == values(first, scope)


def test_a_solver_and_pycaffe_take_files_in_memory(net):
    data = saved(net, "w.caffemodel")
    Path("solver").write_text('net: "net.prototxt" base_lr: 1 lr_policy: "fixed"')
    solver = td.Solver.load("solver", weights=io.BytesIO(data))
    assert values(solver.net, solver.scope) == WANTED
    with pytest.raises(td.Error, match="empty"):
        td.Solver.load("solver", weights=b"")
    params = caffe.Net("net.prototxt", io.BytesIO(data), caffe.TEST).params
    assert [blob.data.tolist() for blobs in params.values() for blob in blobs] == WANTED
    Image.new("RGB", (1, 1), (255, 0, 0)).save(image := io.BytesIO(), "PNG")
    assert caffe.io.load_image(image.getvalue()).tolist() == [[[1, 0, 0]]]


def test_what_is_no_binary_file_is_called_so(net):
    with open("net.prototxt") as text:
        for source in (text, 3, torch.nn.ReLU()):
            with pytest.raises(td.Error, match=f'{type(source).__name__} cannot be read as a file.*"rb"'):
                loaded(net, source)


@pytest.mark.parametrize("content", [b"\1\2" * 50_000, "a b\n" * 50_000], ids=["bytes", "text"])
def test_no_message_holds_a_whole_buffer(net, content):
    solver = td.Solver(net, td.Scope(), td.SGD(0.1))
    for call in (
        td.Net.load,
        td.Solver.load,
        td.data.read_image,
        td.data.read_mean,
        solver.restore,
        caffe.io.load_image,
        lambda it: net.load_weights(td.Scope(), it),
        lambda it: caffe.Net(it, caffe.TEST),
        lambda it: caffe.Net("net.prototxt", it),
        lambda it: caffe.Net("net.prototxt", it, caffe.TEST),
    ):
        with pytest.raises(td.Error) as caught:
            call(content)
        assert len("".join(traceback.format_exception(caught.value))) < 10_000
