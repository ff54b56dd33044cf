import pytest
import torch
from nets import batch, ready, residual_net

import torchdag as td
from torchdag.layers import Accuracy, Eltwise, InnerProduct, ReLU, Slice, SoftmaxWithLoss


def test_a_built_net_saves_and_loads_as_the_same_net(tmp_path):
    net = residual_net()
    net.save(tmp_path / "net.prototxt")
    loaded = td.Net.load(tmp_path / "net.prototxt")
    assert (loaded.layers, loaded.shapes, loaded.phase) == (net.layers, net.shapes, "train")
    assert torch.equal(loaded.predict(ready(loaded), batch())["loss"], net.predict(ready(net), batch())["loss"])


def test_automatic_names_keep_two_nets_apart_in_one_scope():
    scope = td.Scope()
    for name, width in (("first", 2), ("second", 3)):
        b = td.Builder(name)
        top = b.add(InnerProduct(num_output=width), b.input("x", (1, 4)))
        assert (top.name, top.shape) == (f"{name}/innerproduct1", (1, width))
        b.build().init(scope)


def test_the_twin_in_another_phase_has_that_phases_layers():
    b = td.Builder.from_net(residual_net())
    b.add(Accuracy(), "head", "label", name="accuracy", include=td.Rule(phase="test"))
    net = b.build()
    assert net.outputs == ["loss"]
    assert net.with_state(phase="test").outputs == ["loss", "accuracy"]
    assert td.Net.parse(net.to_prototxt(), phase="test").outputs == ["loss", "accuracy"]


def test_a_trunk_keeps_its_weights_under_a_new_head(tmp_path):
    old = residual_net()
    old_scope = td.Scope()
    old.init(old_scope, seed=5)
    old.save_weights(old_scope, tmp_path / "old.caffemodel")
    b = td.Builder.from_net(old, upto="sum")
    assert b.build().inputs == ["x"]
    b.add(SoftmaxWithLoss(), b.add(InnerProduct(num_output=7), b["sum"], name="new"), b["label"], name="loss")
    net, scope = b.build(), td.Scope()
    assert net.load_weights(scope, tmp_path / "old.caffemodel", strict=False) == ["new"]
    assert torch.equal(net.predict(scope, batch(), ["sum"])["sum"], old.predict(old_scope, batch(), ["sum"])["sum"])
    solver = td.Solver(net, scope, td.SGD(lr=0.1))
    assert solver.step(batch())["loss"] > solver.step(batch())["loss"]


def test_several_tops_come_as_a_tuple():
    b = td.Builder()
    left, right = b.add(Slice(slice_point=1), b.input("x", (2, 4)), tops=["left", "right"])
    assert (left.shape, right.name) == ((2, 1), "right")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda b, x: b.add(Eltwise(), x, b.input("y", (3,))), r"eltwise1.*\(2, 4\).*\(3,\)"),
        (lambda b, x: b.add(Eltwise(), x), "1 bottom"),
        (lambda b, x: b.add(ReLU, x), r"such as ReLU\(\)"),
        (lambda b, x: b.add(ReLU(), torch.ones(2)), "not a Tensor"),
        (lambda b, x: b.add(ReLU(), "xx"), 'Did you mean "x"'),
        (lambda b, x: b.add(ReLU(), x, loss_weights=1), 'Did you mean "loss_weight"'),
        (lambda b, x: b.input("x", (1,)), "exists already"),
        (lambda b, x: (b.add(ReLU(), x, top="x"), b.add(ReLU(), x)), "rewritten"),
        (lambda b, x: b.build(phase="deploy"), "deploy"),
        (lambda b, x: b.build(disable=["everything"]), "no optimisation"),
        (lambda b, x: td.Builder.from_net(b.build(), upto="pool5"), "pool5"),
    ],
)
def test_a_mistake_is_named_at_once(mistake, words):
    b = td.Builder()
    with pytest.raises(td.Error, match=words):
        mistake(b, b.input("x", (2, 4)))


def test_unnamed_builders_do_not_share_names():
    builders = td.Builder(), td.Builder()
    assert len({b.add(ReLU(), b.input("x", 3)).name for b in builders}) == 2


def test_rules_take_what_build_takes():
    b = td.Builder()
    b.add(ReLU(), b.input("x", (2,)), name="y", include=td.Rule(phase="TEST", stages="deploy"))
    assert b.build(phase="test", stages="deploy").outputs == ["y"]
    with pytest.raises(td.Error, match="phase is 'testing'"):
        td.Rule(phase="testing")
    with pytest.raises(td.Error, match="needs a Rule"):
        b.add(ReLU(), "x", include="test")
