"""The cuda_graph executor against the simple one. On the CPU, a stand-in for CUDA's graphs freezes the addresses."""

import pytest
import torch
from nets import batch, ready, residual_net
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchdag as td
from torchdag.layers import BatchNorm, Convolution, Dropout, EuclideanLoss, Pooling
from torchdag.runtime.replay import cuda_graph as graphs


class FrozenCalls(TorchDispatchMode):
    """Like a capture, it leaves what the calls write into unchanged, and later repeats them on the same memory."""

    device_type = "cpu"

    def __init__(self, device=None):
        super().__init__()
        self.calls, self.before = [], {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags
        if op.overloadpacket in (torch.ops.aten.set_, torch.ops.aten.empty, torch.ops.aten.empty_strided):
            return op(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            self.before.setdefault(tensor.untyped_storage(), tensor.untyped_storage().clone())
        self.calls.append((op, args, kwargs or {}, op(*args, **(kwargs or {}))))
        return self.calls[-1][-1]

    def capture(self, launch):
        with FrozenCalls() as graph:
            launch()
        for storage, content in graph.before.items():
            storage.copy_(content)
        return graph.replay

    def replay(self):
        for op, args, kwargs, results in self.calls:
            for old, new in zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True):
                if old is not None:
                    old.copy_(new)


@pytest.fixture(autouse=True)
def captures(device, monkeypatch):
    """Lists the graphs that are captured."""
    kind, made = graphs.CudaGraphs if device == "cuda" else FrozenCalls, []
    capture = kind.capture
    monkeypatch.setattr(kind, "capture", lambda self, launch: made.append(launch) or capture(self, launch))
    monkeypatch.setattr(graphs, "CudaGraphs", kind)
    return made


def noisy_net(**options):
    b = td.Builder("noisy")
    top = b.add(BatchNorm(), b.add(Convolution(num_output=3, kernel_size=3), b.input("x", (4, 2, 6, 6))))
    top = b.add(Dropout(), b.add(Pooling(kernel_size=2, stride=2), top))
    b.add(EuclideanLoss(), top, b.input("target", (4, 3, 2, 2)), name="loss")
    return b.build(**options)


def noisy_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"x": torch.randn(4, 2, 6, 6, generator=generator), "target": torch.rand(4, 3, 2, 2, generator=generator)}


@pytest.mark.parametrize(("make", "draw"), [(residual_net, batch), (noisy_net, noisy_batch)])
def test_training_follows_new_batches_rates_and_draws(make, draw, device, captures):
    def train(executor):
        net, losses = make(executor=executor), []
        solver = td.Solver(net, ready(net, device), td.SGD(lr=0.1, momentum=0.9))
        for seed in range(6):
            solver.lr *= 0.7
            losses.append(solver.step(draw(seed=seed))["loss"])
        return losses, [blob.data for blobs in net.params(solver.scope).values() for blob in blobs]

    torch.testing.assert_close(train("cuda_graph"), train("simple"))
    assert 1 <= len(captures) <= 3


def test_children_keep_their_own_values_of_a_loop(device, captures):
    cell, sequences = td.cells.gru(3, 4, batch=2), torch.randn(4, 5, 2, 3)

    def run(executor):
        net = td.unroll(cell, td.cells.states(cell), ["h"]).with_state(executor=executor)
        root = ready(net, device)
        children = [root.child() for _ in sequences]
        tops = [net.forward(child, {"x": x})["h"] for child, x in zip(children, sequences, strict=True)]
        diffs = [net.backward(child, {"h": top}, wrt=["x"]) for child, top in zip(children, tops, strict=True)]
        return tops, diffs, [child["h"].data for child in children], net.params(root)["gru/h"][0].diff

    torch.testing.assert_close(run("cuda_graph"), run("simple"))
    assert len(captures) == 2


def test_a_bad_label_is_reported_and_spoils_no_later_run(device):
    net, plain, good = residual_net(executor="cuda_graph"), residual_net(), batch()
    scope = ready(net, device)
    for _ in range(3):
        torch.testing.assert_close(net.predict(scope, good), plain.predict(scope, good))
        with pytest.raises(td.Error, match=r'"loss".*index 7'):
            net.predict(scope, good | {"label": torch.full((6,), 7)})


def test_a_child_with_its_own_parameters_gets_its_own_results(device):
    net, plain, root = residual_net(executor="cuda_graph"), residual_net(), td.Scope(device)
    for seed in range(2):
        net.init(child := root.child(), seed=seed)
        for _ in range(3):
            torch.testing.assert_close(net.predict(child, batch()), plain.predict(child, batch()))
