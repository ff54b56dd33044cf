"""torchdag uses no autograd, and changes nothing in the process that hosts it."""

import gc
import os
import subprocess
import sys
import weakref
from contextlib import nullcontext

import pytest
import torch
from nets import batch, ready, residual_net

import torchdag as td
from torchdag.layers import BatchNorm, Convolution, Dropout, Eltwise, Pooling, ReLU, Scale, SoftmaxWithLoss


def test_training_needs_no_autograd(monkeypatch):
    def forbidden(*args, **kwargs):
        raise AssertionError("autograd was used")

    for owner, name in [
        (torch.autograd, "backward"),
        (torch.autograd, "grad"),
        (torch.autograd.Function, "apply"),
        (torch.autograd.graph, "_engine_run_backward"),
        (torch.Tensor, "backward"),
        (torch.Tensor, "requires_grad_"),
        (torch.nn.Module, "__init__"),
        (torch.optim.Optimizer, "__init__"),
    ]:
        monkeypatch.setattr(owner, name, forbidden)

    def tracked():
        return [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor) and item.requires_grad]

    earlier = tracked()
    b = td.Builder()
    x, label = b.input("x", (8, 1, 4, 4)), b.input("label", (8,))
    h = b.add(ReLU(), b.add(Scale(), b.add(BatchNorm(), b.add(Convolution(num_output=2, kernel_size=3), x))))
    h = b.add(Eltwise(), h, b.add(Dropout(dropout_ratio=0.1), b.add(Convolution(num_output=2, kernel_size=1), h)))
    b.add(SoftmaxWithLoss(), b.add(Pooling(global_pooling=True), h), label, name="loss")
    net, scope = b.build(), td.Scope()
    solver = td.Solver(net, scope, td.Adam(lr=0.05))
    labels = torch.arange(8) % 2
    feeds = {"x": torch.randn(8, 1, 4, 4) * 0.1 + labels.view(8, 1, 1, 1), "label": labels}
    with torch.autograd.graph.saved_tensors_hooks(forbidden, forbidden):
        losses = [solver.step(feeds)["loss"] for _ in range(60)]
        results = [net.forward(scope, feeds)["loss"], net.backward(scope, wrt=["x"])["x"]]
    blobs = [scope[name] for name in net.shapes] + [blob for group in net.params(scope).values() for blob in group]
    results += [tensor for blob in blobs for tensor in (blob.data, blob.diff)]
    assert losses[-1] < losses[0] / 4
    assert not any(tensor.requires_grad for tensor in results)
    assert {id(item) for item in tracked()} <= {id(item) for item in earlier}


@pytest.mark.parametrize("disable", [(), ["native_replay"]])
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_modes_change_nothing(mode, disable):
    def train(first_mode):
        net = residual_net(disable=disable)
        with first_mode():
            solver = td.Solver(net, td.Scope(), td.SGD(lr=0.1, momentum=0.9))
            solver.step(batch())
            early = net.forward(solver.scope, batch())["loss"]
            weights = net.params(solver.scope)["fc1"][0].data
        net.backward(solver.scope)
        solver.update()
        return early.mul_(1), weights.mul_(1), solver.step(batch())["loss"]

    assert all(map(torch.equal, train(mode), train(nullcontext)))


def test_no_torch_setting_or_seed_changes():
    def settings():
        return torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()

    before = settings()
    td.Solver(residual_net(), td.Scope(), td.Adam()).step(batch())
    assert settings() == before


def test_dropping_a_root_scope_frees_its_memory_without_the_collector():
    net = residual_net()
    gc.disable()
    try:
        scope = ready(net)
        child = scope.child()
        net.forward(child, batch())
        net.backward(child)
        td.Solver(net, scope, td.SGD(lr=0.1)).step(batch())
        weight = net.params(scope)["fc1"][0]
        memory = [weakref.ref(tensor.untyped_storage()) for tensor in (weight.data, weight.diff, child["h"].data)]
        del scope, child, weight
        assert [reference() for reference in memory] == [None] * 3
    finally:
        gc.enable()


def test_without_a_compiler_it_trains_after_one_warning(tmp_path):
    script = """
import sys, warnings
from nets import batch, residual_net
import torchdag as td
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    solver = td.Solver(residual_net(), td.Scope(), td.SGD(lr=0.3, momentum=0.9))
    losses = [solver.step(batch())["loss"] for _ in range(50)]
assert losses[-1] < losses[0] / 10
assert len(caught) == 1 and "compiler" in str(caught[0].message), caught
assert "torch._dynamo" not in sys.modules
"""
    environment = {**os.environ, "CXX": "no-such-compiler", "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    environment.pop("TORCHDAG_EXTENSION", None)
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
