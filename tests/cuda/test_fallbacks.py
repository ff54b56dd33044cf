"""Where one of our CUDA kernels is missing or wrong, torch's take its place, and results stay the same."""

from functools import partial

import pytest
import torch
from nets import ready
from on_gpu import NETS, moved, no_waiting

import torchdag as td
from torchdag.kernels import extension, generated, nvrtc, twins

pytestmark = pytest.mark.gpu
close = partial(torch.testing.assert_close, check_device=False)


@pytest.fixture
def unloaded(monkeypatch):
    """Has the CUDA kernels loaded and checked again."""
    assert extension.has_kernels(torch.device("cuda"))
    monkeypatch.setattr(extension, "_loaded", {"cpu": True})
    monkeypatch.setattr(extension, "load_library", lambda recipe: None)
    yield
    torch.ops.torchdag.use_cuda_kernels(True)


def train(name, device, executor="simple"):
    make, draw = NETS[name]
    net = make(executor=executor)
    solver = td.Solver(net, ready(net, device), td.AdamW(0.01))
    losses = [solver.step(moved(draw(seed), device)) for seed in range(3)]
    last = moved(draw(3), device)
    with no_waiting():
        losses.append(solver.step(last))
    return losses, net.state_dict(solver.scope)


def plan_of_a_step():
    make, draw = NETS["text"]
    net = make()
    return td.explain(lambda: td.Solver(net, ready(net, "cuda"), td.SGD(0.1)).step(draw(0)))


@pytest.mark.filterwarnings("error:A plan runs without a CUDA graph")
def test_a_library_that_fails_its_check_is_taken_back_and_a_step_still_never_waits(unloaded, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="the kernel uniform gave other results"):
        patch.setattr(twins, "uniform", lambda key, stream, out: out.zero_())
        assert not extension.has_kernels(torch.device("cuda"))
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("torchdag::update", "CUDA")
    for name in "noisy", "text":
        close(train(name, "cuda", "cuda_graph"), train(name, "cpu"))
    assert "fused over" in plan_of_a_step()  # which needs no toolkit

    make, draw = NETS["residual"]
    solver = td.Solver(net := make(), ready(net, "cuda"), td.SGD(0.1))
    assert solver.step(draw(0) | {"label": torch.full((6,), 7)})["loss"].isnan()
    with pytest.raises(td.Error, match="index 7"):
        solver.step(draw(0))
    close(net.state_dict(solver.scope), net.state_dict(ready(net)))


def test_without_generated_kernels_nothing_is_taken_apart_for_fusion(unloaded, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="could not generate CUDA kernels"):
        patch.setattr(twins, "fused", lambda code, constants, inputs, outputs, sums: outputs[0].zero_())
        assert not extension.can_fuse(torch.device("cuda"))
    net, scope = td.from_torch(lambda x: torch.cat([x.sin(), x], 1), x := torch.ones(2, 3, device="cuda"))
    assert "= cat(" in td.explain(lambda: net.predict(scope, {"x": x}))
    assert "fused over" not in plan_of_a_step()
    close(train("text", "cuda"), train("text", "cpu"))


def test_a_kernel_that_does_not_compile_is_left_to_torch(monkeypatch):
    def fail(source, capability):
        raise RuntimeError("NVRTC_ERROR_COMPILATION")

    assert extension.can_fuse(torch.device("cuda"))
    generated._image.cache_clear()
    monkeypatch.setattr(nvrtc, "cubin", fail)
    with pytest.warns(RuntimeWarning, match="could not compile.*NVRTC_ERROR_COMPILATION"):
        assert "fused over" not in plan_of_a_step()
        close(train("text", "cuda"), train("text", "cpu"))


def test_the_environment_can_turn_our_cuda_kernels_off(unloaded, monkeypatch):
    monkeypatch.setenv("TORCHDAG_EXTENSION", "cpu")
    assert extension.load_extension("cuda") and not extension.has_kernels(torch.device("cuda"))
    assert "fused over" not in plan_of_a_step()
