"""Plans for a device that is not the CPU leave the host out. The meta device shows that with no GPU and no compiler."""

import contextlib

import pytest
import torch
from on_gpu import NETS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchdag as td
from torchdag.kernels import twins
from torchdag.solvers.update import SolverState

HAVE_CUDA_KERNELS = {"split_backward", "update", "flag_indices", "uniform", "fused"}
OPTIMIZERS = [td.SGD(0.1), td.Nesterov(0.1), td.AdaGrad(0.1), td.RMSProp(0.1), td.AdaDelta(), td.Adam(), td.AdamW()]


class HostWatch(TorchDispatchMode):
    """Lists each call that needs the host. It sees a plan's calls if that is replayed from Python."""

    def __init__(self, feeds):
        super().__init__()
        self.feeds = {tensor.untyped_storage() for tensor in feeds.values()}
        self.faults, self.calls = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        named = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        named.pop("notice", None)  # the kernel writes there only when a check fails
        tensors = [it for it in tree_leaves(named) if torch.is_tensor(it)]
        on_host = [it for it in tensors if it.is_cpu and it.untyped_storage() not in self.feeds]
        self.calls.append(name)
        if op.namespace == "torchdag" and name not in HAVE_CUDA_KERNELS:
            self.faults.append(f"{name} calls Python")
        elif any(it.is_meta for it in tensors):
            if torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags:
                self.faults.append(f"{name} reads a value")
            elif on_host or named.get("device") == torch.device("cpu"):
                self.faults.append(f"{name} joins the host's memory to the device's")
            elif op.namespace == "torchdag":
                with self:  # what runs in its place where there is no nvcc
                    return getattr(twins, name)(*args, **kwargs)
        return op(*args, **kwargs)


def watch_step(name, optimizer, dtype=torch.float32, **options):
    make, draw = NETS[name]
    solver = td.Solver(make(disable=["native_replay"]), td.Scope("meta", dtype), optimizer, **options)
    batches = [draw(0)] * options.get("iter_size", 1)
    solver.step(*batches)
    with HostWatch(batches[0]) as watch:
        solver.step(*batches)
    assert "update" in watch.calls
    return watch


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda it: type(it).__name__)
def test_no_update_needs_the_host(optimizer):
    assert watch_step("residual", optimizer).faults == []


@pytest.mark.parametrize("name", NETS)
def test_no_step_needs_the_host(name):
    assert watch_step(name, td.AdamW(), iter_size=2, clip_gradients=1.0).faults == []


def test_no_step_in_a_half_type_needs_the_host():
    assert watch_step("residual", td.Adam(), torch.bfloat16).faults == []


@pytest.mark.parametrize("name", ["residual", "noisy"])
def test_a_step_writes_each_diff_without_zeroing_it_first(name):
    calls = watch_step(name, td.SGD(0.1)).calls
    assert "zero_" not in calls[: calls.index("update")]


def test_the_watch_sees_a_rate_on_the_host(monkeypatch):
    """That is where release 0.1 kept it."""
    original = SolverState.__init__

    def keep_rate_on_host(state, *arguments):
        original(state, *arguments)
        state._own[td.runtime.refs.RATE] = torch.zeros(1, dtype=torch.float64)

    monkeypatch.setattr(SolverState, "__init__", keep_rate_on_host)
    assert watch_step("residual", td.SGD(0.1)).faults == ["copy_ joins the host's memory to the device's"]


@pytest.mark.parametrize(
    ("action", "fault"),
    [
        (lambda x: td.kernels.indices(x, 3), "indices calls Python"),
        (lambda x: x.cpu(), "_to_copy joins the host's memory to the device's"),
        (lambda x: x.item(), "_local_scalar_dense reads a value"),
    ],
)
def test_the_watch_sees_each_kind_of_fault(action, fault):
    with HostWatch({}) as watch, contextlib.suppress(RuntimeError):  # meta tensors have no values to give
        action(torch.zeros(1, device="meta"))
    assert watch.faults == [fault]
