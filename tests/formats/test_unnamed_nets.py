"""An unnamed net that is built again has other layer names, and still finds what it stored."""

import pytest
import torch
from torch import nn

import torchdag as td
from torchdag.layers import LSTM, EuclideanLoss, InnerProduct, Reduction, TanH

pytestmark = pytest.mark.filterwarnings("ignore:.*Caffe will skip")
X = torch.linspace(-1, 1, 12).reshape(4, 3)


def block(outputs=3):
    b = td.Builder()
    b.add(TanH(), b.add(InnerProduct(num_output=outputs), b.input("x", (4, 3))), top="y")
    return b.build()


def chain(*blocks, **options):
    b = td.Builder()
    top = b.input("x", (4, 3))
    for net in blocks:
        top = b.embed(net, {"x": top}, **options)["y"]
    b.add(InnerProduct(num_output=2), top, top="y")
    return b.build()


def applied():
    b = td.Builder()
    b.apply(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), b.input("x", (4, 3)), top="y")
    return b.build()


NETS = {
    "plain": block,
    "torch code": applied,
    "twins": lambda: chain(block(), block()),
    "twins in reverse": lambda: chain(*[block(), block()][::-1]),
    "shared": lambda: chain(*[block()] * 2, share=True),
    "prefixed": lambda: chain(block(), prefix="first/"),
    "unrolled": lambda: td.unroll(chain(block(), block())),
}


def trained(net):
    net.init(scope := td.Scope(), seed=5)
    return scope


def result(net, scope):
    return net.predict(scope, {"x": X.reshape(net.shapes["x"])})["y"]


@pytest.mark.parametrize("suffix", ["caffemodel", "h5", "safetensors", "pt"])
@pytest.mark.parametrize("kind", NETS)
def test_a_net_that_is_built_again_loads_its_file(kind, suffix, tmp_path):
    scope = trained(first := NETS[kind]())
    first.save_weights(scope, path := tmp_path / f"weights.{suffix}")
    for strict in True, False:
        again, fresh = NETS[kind](), td.Scope()
        assert again.load_weights(fresh, path, strict=strict) == []
        assert torch.equal(result(again, fresh), result(first, scope))


@pytest.mark.parametrize("kind", NETS)
def test_it_loads_its_state_dict_also_as_a_module(kind):
    scope = trained(first := NETS[kind]())
    again, fresh = NETS[kind](), td.Scope()
    again.load_state_dict(fresh, first.state_dict(scope))
    assert torch.equal(result(again, fresh), result(first, scope))

    again, fresh = NETS[kind](), td.Scope()
    state = nn.Sequential(td.as_module(first, scope)).state_dict()
    keys = list(state)
    nn.Sequential(td.as_module(again, fresh)).load_state_dict(state)
    assert torch.equal(result(again, fresh), result(first, scope))
    assert list(state) == keys


def test_nets_in_one_scope_still_have_their_own_parameters():
    nets, scope = [block(), block(), block(5)], td.Scope()
    for net in nets:
        net.init(scope)
    assert not torch.equal(result(nets[0], scope), result(nets[1], scope))
    nets[1].load_state_dict(scope, nets[0].state_dict(scope))
    assert torch.equal(result(nets[0], scope), result(nets[1], scope))


def test_a_part_finds_its_weights_by_name_or_else_by_size(tmp_path):
    parts = block(), block(), block(5)
    scope = trained(whole := chain(*parts))
    whole.save_weights(scope, path := tmp_path / "whole.caffemodel")
    for net, old in (parts[1], parts[1]), (block(5), parts[2]):
        net.load_weights(fresh := td.Scope(), path)
        assert torch.equal(result(net, fresh), result(old, scope))
    with pytest.raises(td.Error, match="not in the file"):
        block().load_weights(td.Scope(), path)


def test_a_new_head_on_the_same_trunk_starts_afresh_unless_all_must_load(tmp_path):
    trunk = block()
    scope = trained(first := chain(trunk))
    first.save_weights(scope, path := tmp_path / "first.caffemodel")
    again, fresh = chain(trunk), td.Scope()
    assert again.load_weights(fresh, path, strict=False) == [f"{again.name}/innerproduct1"]
    again.load_weights(fresh, path)
    assert torch.equal(result(again, fresh), result(first, scope))


@pytest.mark.parametrize("suffix", ["caffemodel", "h5", "safetensors", "pt"])
def test_twins_whose_order_is_in_doubt_are_refused(suffix, tmp_path):
    first = NETS["twins in reverse"]()
    first.save_weights(trained(first), path := tmp_path / f"weights.{suffix}")
    with pytest.raises(td.Error, match="does not fill 2 layer"):
        NETS["twins"]().load_weights(td.Scope(), path)


def test_a_name_that_ends_like_an_unnamed_nets_is_not_one():
    def named(name):
        b = td.Builder(name)
        b.add(InnerProduct(num_output=2), b.input("x", (4, 3)))
        return b.build()

    first = named("resnet18")
    with pytest.raises(td.Error, match="missing keys"):
        named("resnet50").load_state_dict(td.Scope(), first.state_dict(trained(first)))


@pytest.mark.parametrize("format", ["BINARYPROTO", "HDF5"])
def test_a_snapshot_resumes_with_its_place_in_the_data_and_its_states(format, tmp_path):
    def solver():
        b = td.Builder()
        rows, label = b.add(td.data.MemoryData(batch_size=2, channels=1, height=1, width=1), tops=["rows", "label"])
        h = b.add(LSTM(num_output=3), rows, b.add(Reduction(axis=2), rows))
        b.add(EuclideanLoss(), b.add(InnerProduct(num_output=1), h), label, name="loss")
        made = td.Solver(b.build(), td.Scope(), td.SGD(lr=0.1, momentum=0.9))
        td.data.set_arrays(made.net, made.scope, torch.ones(10, 1, 1, 1), torch.arange(10.0))
        return made

    first, again = solver(), solver()
    first.step()
    again.restore(first.snapshot(tmp_path / "run", format))
    assert [again.step()["loss"] for _ in range(2)] == [first.step()["loss"] for _ in range(2)]
