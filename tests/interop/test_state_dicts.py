"""State dicts, and the .pt files that hold them."""

import argparse
import pickle
import zipfile

import pytest
import torch
from torch import nn

import torchdag as td
from torchdag import layers
from torchdag.layers import BatchNorm, InnerProduct


def awkward_net(phase="train"):
    """With names that torch forbids, a shared weight, a layer for each phase, and one that no output needs."""
    b, tied = td.Builder(), td.ParamSpec(name="tied")
    top = b.input("x", (4, 3))
    b.add(layers.Silence(), b.add(InnerProduct(num_output=2), top, name="idle"))
    for name in "a.b", "a_b", "train", "outputs":
        top = b.add(InnerProduct(num_output=3), top, name=name, params=tied if "a" in name else ())
    top = b.add(BatchNorm(), top, name="norm")
    for each in "test", "train":
        b.add(InnerProduct(num_output=2), top, name=f"{each} head", top="y", include=td.Rule(phase=each))
    return b.build(phase=phase)


def recurrent_net():
    cell, b = td.cells.layer_norm_lstm(3, 4, batch=2, name="cell"), td.Builder()
    h = b.embed(td.unroll(cell, td.cells.states(cell), ["h"]), {"x": b.input("x", (5, 2, 3))})["h"]
    b.add(layers.LSTM(num_output=2), h, b.input("cont", (5, 2)), name="lstm")
    return b.build()


def plain_net(bias_term=True):
    b = td.Builder()
    hidden = b.add(InnerProduct(num_output=5, bias_term=bias_term), b.input("x", (4, 3)), name="0")
    b.add(InnerProduct(num_output=2), b.add(layers.ReLU(), hidden), name="2", top="y")
    return b.build()


def filled(net, dtype=torch.float32):
    net.init(scope := td.Scope(dtype=dtype))
    for blobs in net.params(scope).values():
        for blob in blobs:
            blob.data = torch.rand(blob.shape)
    return scope


def assert_same(found, wanted):
    torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(3, 5), nn.ReLU(), nn.Linear(5, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("net", [awkward_net(), awkward_net("test"), recurrent_net()], ids=["train", "test", "loops"])
def test_a_state_dict_is_the_modules(net, dtype):
    state = net.state_dict(scope := filled(net, dtype))
    module = td.as_module(net, scope)
    assert_same(state, module.state_dict())
    module.load_state_dict({key: value + 1 for key, value in state.items()})
    fresh = td.Scope(dtype=dtype)
    assert net.load_state_dict(fresh, module.state_dict()) == ([], [])
    assert_same(net.state_dict(fresh), {key: value + 1 for key, value in state.items()})


def test_layers_named_like_a_modules_attributes_get_its_keys():
    b = td.Builder()
    top = b.input("x", (1, 1))
    for name in [name for name in dir(td.as_module(plain_net(), td.Scope())) if not name.isdigit()]:
        top = b.add(layers.Bias(), top, name=name)
    module = td.as_module(net := b.build(), scope := td.Scope())
    assert list(net.state_dict(scope)) == list(module.state_dict())


def test_a_torch_models_state_gives_its_results(model):
    net, x = plain_net(), torch.randn(4, 3)
    net.load_state_dict(scope := td.Scope(), model.state_dict(keep_vars=True))
    torch.testing.assert_close(net.predict(scope, {"x": x})["y"], model(x))


def test_values_may_come_from_the_memory_that_they_replace():
    net = awkward_net()
    live = td.as_module(net, scope := filled(net)).state_dict()
    swapped = live | {"a_b.bias": live["train_.bias"], "train_.bias": live["a_b.bias"]}
    wanted = {key: value.clone() for key, value in swapped.items()}
    net.load_state_dict(scope, swapped)
    assert_same(net.state_dict(scope), wanted)


def test_what_does_not_fit_is_named_and_nothing_changes(model):
    net, state = plain_net(), model.state_dict() | {"0.weight": torch.ones(3, 5), "extra": torch.ones(1)}
    del state["2.bias"]
    before = net.state_dict(scope := filled(net))
    message = r'(?s)"0.weight" has the shape \(3, 5\).*\(5, 3\).*missing keys: "2.bias".*unexpected keys: "extra"'
    for target in scope, (empty := td.Scope()):
        with pytest.raises(td.Error, match=message):
            net.load_state_dict(target, state)
    for bad, message in (state, "has the shape"), ({"2.bias": "text"}, "must be a tensor"), (model, "is a Sequential"):
        with pytest.raises(td.Error, match=message):
            net.load_state_dict(scope, bad, strict=False)
    assert_same(net.state_dict(scope), before)
    with pytest.raises(td.Error, match="no parameters"):
        net.state_dict(empty)

    del state["0.weight"]
    assert net.load_state_dict(scope, state, strict=False) == (["0.weight", "2.bias"], ["extra"])
    assert_same(net.state_dict(scope), before | {key: state[key] for key in ("0.bias", "2.weight")})


@pytest.mark.parametrize("name", ["weights.pt", "weights.PTH"])
@pytest.mark.parametrize("net", [awkward_net(), recurrent_net()], ids=["awkward", "loops"])
def test_a_file_holds_every_parameter(tmp_path, net, name):
    net.save_weights(scope := filled(net, torch.bfloat16), path := tmp_path / name)
    net.load_weights(fresh := td.Scope(dtype=torch.bfloat16), path)
    found, wanted = ({key: [it.data for it in blobs] for key, blobs in net.params(it).items()} for it in (fresh, scope))
    assert_same(found, wanted)


def test_torch_reads_our_file(tmp_path, model):
    net = plain_net()
    net.save_weights(scope := filled(net), tmp_path / "weights.pt")
    model.load_state_dict(torch.load(tmp_path / "weights.pt", weights_only=True))
    assert_same(model.state_dict(), net.state_dict(scope))


def test_a_caffemodel_that_an_older_release_named_pt_still_loads(tmp_path):
    net = plain_net()
    net.save_weights(scope := filled(net), tmp_path / "old.caffemodel")
    net.load_weights(fresh := td.Scope(), (tmp_path / "old.caffemodel").rename(tmp_path / "old.pt"))
    assert_same(net.state_dict(fresh), net.state_dict(scope))


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


WRAPPINGS = {
    "bare": lambda state: state,
    "state_dict": lambda state: {"state_dict": state, "epoch": 3, "loss": torch.tensor(0.1)},
    "with an optimizer": lambda state: {"model": state, "optimizer": {"state": {0: {"step": torch.ones(())}}}},
    "deep": lambda state: {"nets": {"policy": state, "other": {"fc.weight": torch.ones(1)}}},
    "beside numbers": lambda state: {**state, "epoch": 3},
    "parallel": lambda state: {"model": prefixed("module.", state)},
    "compiled": lambda state: prefixed("_orig_mod.module.", state),
    "parameters": lambda state: {key: nn.Parameter(value.double()) for key, value in state.items()},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_checkpoints_as_people_save_them(tmp_path, model, wrapping, zipped):
    path, net = tmp_path / "checkpoint.pth.tar", plain_net()
    torch.save(WRAPPINGS[wrapping](model.state_dict()), path, _use_new_zipfile_serialization=zipped)
    net.load_weights(scope := td.Scope(), path)
    assert_same(net.state_dict(scope), model.state_dict())


def zipped_up(model, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights.caffemodel", b"")


def cut_short(model, path):
    torch.save(model.state_dict(), path)
    path.write_bytes(path.read_bytes()[:-200])


def saving(make):
    return lambda model, path: torch.save(make(model.state_dict()), path)


MISTAKES = {
    "pickled torch.nn.modules.*whole model": torch.save,
    "pickled argparse.Namespace": saving(lambda state: {"model": state, "args": argparse.Namespace()}),
    r"several state dicts.*\['model'\].*\['ema'\]": saving(lambda state: {"model": state, "ema": dict(state)}),
    'keys such as "net.0.weight", and none of the net.s keys': saving(lambda state: prefixed("net.", state)),
    "holds a list": saving(lambda state: list(state.values())),
    "no tensors": saving(lambda state: {"epoch": 1}),
    "must hold real numbers": saving(lambda state: state | {"0.bias": torch.ones(5, device="meta")}),
    r'"0": the file has the shapes \[\(5, 3\), \(4,\)\]': saving(lambda state: state | {"0.bias": torch.ones(4)}),
    "TorchScript": lambda model, path: torch.jit.script(model).save(path),
    "zip archive": zipped_up,
    "cut short": cut_short,
    "pickle that torch.save did not write": lambda model, path: path.write_bytes(pickle.dumps({"a": 1}, protocol=2)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("message", MISTAKES)
def test_a_file_that_cannot_be_used_says_why(tmp_path, model, message):
    MISTAKES[message](model, tmp_path / "model.pt")
    with pytest.raises(td.Error, match=message):
        plain_net().load_weights(td.Scope(), tmp_path / "model.pt")


def test_a_bias_that_the_layer_lacks_is_not_dropped(tmp_path, model):
    torch.save(model.state_dict(), path := tmp_path / "model.pt")
    net = plain_net(bias_term=False)
    with pytest.raises(td.Error, match=r'no place for "0\.bias"'):
        net.load_weights(td.Scope(), path)
    assert net.load_weights(td.Scope(), path, strict=False) == ["0"]
