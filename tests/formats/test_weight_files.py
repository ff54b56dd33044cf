"""Saving and loading a net's weights in each format."""

import os
import stat
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.torch
import torch

import torchdag as td
from torchdag.formats.stored import LayerWeights
from torchdag.formats.weights import read_weights, write_weights

FROM_CAFFE = Path(__file__).parent / "from_caffe"
SUFFIXES = [".caffemodel", ".h5", ".safetensors"]


@pytest.fixture(params=SUFFIXES)
def path(request, tmp_path):
    return tmp_path / f"my weights é{request.param}"


@pytest.fixture
def net():
    return td.Net.load(FROM_CAFFE / "net.prototxt", phase="train", stages=["on"])


def products(*names, outputs=2, param=""):
    """One InnerProduct for each name."""
    return td.Net.parse(
        'input: "x" input_shape { dim: 1 dim: 3 }'
        + "".join(
            f'layer {{ name: "{name}" type: "InnerProduct" bottom: "x" top: "y{index}" {param} '
            f'inner_product_param {{ num_output: {outputs} weight_filler {{ type: "gaussian" }} }} }}'
            for index, name in enumerate(names)
        )
    )


def blobs(net, scope):
    return {f"{name}/{i}": blob for name, group in net.params(scope).items() for i, blob in enumerate(group)}


def values(net, scope):
    return {key: blob.data.tolist() for key, blob in blobs(net, scope).items()}


def filled(net, seed=0, **options):
    scope, generator = td.Scope(**options), torch.Generator().manual_seed(seed)
    net.init(scope)
    for blob in blobs(net, scope).values():
        blob.data = torch.rand(blob.data.shape, generator=generator, dtype=torch.float64)
    return scope


def saved(net, path, seed=0):
    net.save_weights(scope := filled(net, seed), path)
    return values(net, scope)


def loaded(net, path, **options):
    net.load_weights(scope := td.Scope(**options), path)
    return values(net, scope)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_saved_weights_load_exactly_whatever_the_file_is_then_called(net, path, dtype, device):
    scope = filled(net, dtype=dtype, device=device)
    net.save_weights(scope, path)
    assert loaded(net, path.rename(path.with_name("renamed")), dtype=dtype, device=device) == values(net, scope)


@pytest.mark.parametrize(("name", "start"), [("w.hdf5", b"\x89HDF"), ("w.H5", b"\x89HDF"), ("w", b"\n\x05small")])
def test_the_suffix_picks_the_format(net, tmp_path, name, start):
    saved(net, tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_scalars_empty_blobs_and_empty_nets_survive(path):
    write_weights(path, "", [LayerWeights("a", "Scale", [torch.tensor(2.5).double(), torch.zeros(0, 3)])])
    stored = read_weights(path)["a"]
    assert (stored[0].shape, stored[0].dtype, stored[0].item(), stored[1].shape) == ((), torch.float64, 2.5, (0, 3))
    write_weights(path, "", [])
    assert read_weights(path) == {}


@pytest.mark.parametrize("name", ["net.caffemodel", "net.caffemodel.h5"])
def test_caffes_own_files_load(net, name):
    recorded = np.load(FROM_CAFFE / "net.npz")
    assert loaded(net, FROM_CAFFE / name) == {key: recorded[key].tolist() for key in recorded if "/" in key}


def test_hdf5_has_caffes_layout(net, tmp_path):
    net.load_weights(scope := td.Scope(), FROM_CAFFE / "net.caffemodel")
    net.save_weights(scope, tmp_path / "w.h5")
    with h5py.File(tmp_path / "w.h5") as ours, h5py.File(FROM_CAFFE / "net.caffemodel.h5") as caffes:
        assert list(ours) == ["data"]
        for key in blobs(net, scope):
            got, wanted = ours["data"][key], caffes["data"]["a/0" if key == "b/0" else key]
            assert (got.dtype, got[()].tolist()) == (wanted.dtype, wanted[()].tolist())


def test_safetensors_keeps_the_dtype(tmp_path):
    net = products("fc")
    net.save_weights(filled(net, dtype=torch.bfloat16), tmp_path / "w.safetensors")
    tensors = safetensors.torch.load_file(tmp_path / "w.safetensors")
    assert {key: tensor.dtype for key, tensor in tensors.items()} == {"fc/0": torch.bfloat16, "fc/1": torch.bfloat16}


@pytest.mark.filterwarnings("ignore:.*slash")
def test_any_layer_name_survives(path):
    net = products("fc", "fc/0", "fc/3x3/reduce", "/a//b/", "50% é", "0", "fc")
    assert saved(net, path) == loaded(net, path)


def test_hdf5_warns_of_layers_that_caffe_would_skip(tmp_path):
    with pytest.warns(UserWarning, match='Caffe will skip 1 layer.*"fc/a"') as caught:
        saved(products("fc", "fc/a"), tmp_path / "w.h5")
    assert caught[0].filename == __file__


def test_hdf5_from_other_writers_loads(tmp_path):
    weight, bias = np.arange(6).reshape(2, 3), np.array([0.5, 2])
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file["data/fc/0"], file["data/fc/1"] = weight.astype(">f4"), bias.astype("f2")
        file["data/fc/nested/0"], file["data/fc/nested/1"] = -weight.reshape(1, 1, 2, 3), -bias
        file["data/fc/note"] = "trained twice"
    wanted = {"fc/0": weight, "fc/1": bias, "fc/nested/0": -weight, "fc/nested/1": -bias}
    assert loaded(products("fc", "fc/nested"), tmp_path / "w.h5") == {key: it.tolist() for key, it in wanted.items()}


@pytest.mark.parametrize(
    ("datasets", "pattern"),
    [
        ({"iter": 1, "history/0": 0.0}, "solver state"),
        ({"data": [1.0], "label": [1.0]}, "without the group.*label"),
        ({"model_weights/dense": [1.0]}, "without the group.*model_weights"),
        ({"data/fc/0": "text"}, "/data/fc/0.*no numbers"),
        ({"data/fc/1": [1.0, 2.0]}, r'"fc": the file has the shapes \[\(2,\)\]'),
    ],
)
def test_an_hdf5_file_of_something_else_is_called_what_it_is(tmp_path, datasets, pattern):
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.update(datasets)
    with pytest.raises(td.Error, match=f"(?s)w.h5.*{pattern}"):
        loaded(products("fc"), tmp_path / "w.h5")


def test_a_torch_state_dict_is_not_taken_for_weights_that_lack_every_layer(tmp_path):
    safetensors.torch.save_file({"fc.weight": torch.ones(2, 3)}, tmp_path / "w.safetensors")
    with pytest.raises(td.Error, match='"fc.weight".*"conv1/0"'):
        products("fc").load_weights(td.Scope(), tmp_path / "w.safetensors", strict=False)


def test_a_cut_download_is_refused(net, path):
    saved(net, path)
    data = path.read_bytes()
    for end in (20, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:end])
        with pytest.raises(td.Error, match="my weights é.*cut short"):
            loaded(net, path)


def test_weights_given_as_the_net_suggest_a_swap(net, path):
    saved(net, path)
    with pytest.raises(td.Error, match="(?s)my weights é.*weights.*swapped"):
        td.Net.load(path)


def test_layers_that_the_file_does_not_fill_are_listed_or_fine_tuned(path):
    old = saved(products("kept", "left over"), path)
    net, scope, fresh = products("kept", "new", "newer"), td.Scope(), td.Scope()
    with pytest.raises(td.Error, match='(?s)2 layer.*"new".*"newer".*strict=False'):
        net.load_weights(scope, path)
    assert net.load_weights(scope, path, strict=False) == ["new", "newer"]
    net.init(fresh)
    assert values(net, scope) == values(net, fresh) | {key: old[key] for key in ("kept/0", "kept/1")}


def test_later_files_override_earlier_ones(path, tmp_path):
    first = saved(products("a", "b"), tmp_path / "first", seed=1)
    second = saved(products("b", "c"), path, seed=2)
    net = products("a", "b", "c")
    assert loaded(net, [tmp_path / "first", str(path)]) == first | second
    assert loaded(net, (path, tmp_path / "first")) == second | first
    with pytest.raises(td.Error, match='(?s)first and .*my weights.*1 layer.*"d": not in the files'):
        loaded(products("a", "c", "d"), [tmp_path / "first", path])


def test_a_later_file_overrides_a_shared_parameter_through_any_layer(tmp_path):
    saved(products("b"), tmp_path / "first", seed=1)
    second = saved(products("a"), tmp_path / "second", seed=2)
    net = products("a", "b", param='param { name: "w" }')
    assert loaded(net, [tmp_path / "first", tmp_path / "second"])["b/0"] == second["a/0"]


def test_the_last_file_that_has_a_layer_decides_whether_it_fits(tmp_path):
    net, right, wrong = products("fc"), tmp_path / "right", tmp_path / "wrong"
    wanted = saved(net, right)
    saved(products("fc", outputs=5), wrong)
    assert loaded(net, [wrong, right]) == wanted
    with pytest.raises(td.Error, match=r'"fc": .*wrong has the shapes \[\(5, 3\), \(5,\)\].*\[\(2, 3\), \(2,\)\]'):
        loaded(net, [right, wrong])
    assert net.load_weights(scope := td.Scope(), [right, wrong], strict=False) == ["fc"]
    net.init(fresh := td.Scope())
    assert values(net, scope) == values(net, fresh)


def test_a_failed_load_leaves_the_scope_as_it_was(path, tmp_path):
    net = products("a", "b")
    scope, empty = filled(net, seed=5), td.Scope()
    before = values(net, scope)
    saved(products("a"), path)
    for paths in (path, [path, tmp_path / "absent"], [], None):
        for target in (scope, empty):
            with pytest.raises(td.Error):
                net.load_weights(target, paths)
    assert values(net, scope) == before
    with pytest.raises(td.Error, match='no parameters.*"a", "b"'):
        net.params(empty)


def test_batch_norm_statistics_with_a_factor_of_zero_get_a_warning(net, path):
    scope = filled(net)
    net.params(scope)["bn"][2].data.zero_()
    net.save_weights(scope, path)
    with pytest.warns(UserWarning, match="'bn'.*third blob of 0"):
        loaded(net, path)


def test_loaded_weights_do_not_depend_on_their_file(net, path):
    wanted = saved(net, path)
    net.load_weights(scope := td.Scope(), path)
    path.write_bytes(b"")
    assert values(net, scope) == wanted


@pytest.mark.skipif(os.name != "posix", reason="needs file modes and limits")
def test_a_failed_save_leaves_the_old_file_and_a_good_one_its_mode(path):
    import resource

    net = products("fc", outputs=5000)
    scope = filled(net)
    path.write_bytes(b"old")
    path.chmod(0o640)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
    try:
        with pytest.raises(td.Error, match="my weights é.*cannot be written"):
            net.save_weights(scope, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (b"old", [path])
    net.save_weights(scope, path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("w.h5", "h5py", "data"), ("w.safetensors", "safetensors", "safetensors")]
)
def test_a_missing_package_is_named_with_its_extra(net, tmp_path, monkeypatch, name, module, extra):
    saved(net, tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    for call in (saved, loaded):
        with pytest.raises(td.Error, match=rf"{name}.*{module}.*torchdag\[{extra}\]"):
            call(net, tmp_path / name)
