"""What the emulator claims of CUDA. On a real GPU, these tests check the claims themselves."""

import pytest
import torch
from on_gpu import no_waiting

pytestmark = pytest.mark.gpu


@pytest.fixture
def x():
    return torch.arange(4.0, device="cuda")


@pytest.mark.parametrize(
    "make", [lambda: torch.nn.Conv1d(4, 4, 2, groups=4), lambda: torch.nn.LSTM(3, 2), lambda: torch.nn.GRU(3, 2)]
)
def test_autograd_agrees_with_the_cpu(make):
    module, inputs, gradients = make().double(), torch.randn(2, 4, 3, dtype=torch.float64), []
    for device in ("cpu", "cuda"):
        loss = module.to(device)(inputs.to(device))[0].square().sum()
        gradients.append(torch.autograd.grad(loss, [*module.parameters()]))
    assert all(gradient.is_cuda for gradient in gradients[1])
    torch.testing.assert_close(*gradients, check_device=False)


def test_devices_do_not_mix(x):
    assert (x * torch.tensor(2.0))[torch.tensor([3])].tolist() == [6]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    with pytest.raises(TypeError, match="cuda"):
        x.numpy()


def test_tensors_can_grow(x):
    assert torch.add(x, 1, out=x.new_empty(0)).tolist() == [1, 2, 3, 4]
    assert x.resize_(1000)[:4].tolist() == [0, 1, 2, 3] and x.untyped_storage().device == x.device
    assert x.new_empty(0).set_(x.untyped_storage(), 1, (2,), (2,)).tolist() == [1, 3]
    assert x.untyped_storage().resize_(16).nbytes() == 16


def test_the_device_has_random_numbers_of_its_own():
    torch.manual_seed(1)
    on_device, on_host = torch.rand(8, device="cuda"), torch.rand(8)
    torch.manual_seed(1)
    assert torch.equal(torch.rand(8), on_host) and torch.equal(torch.rand(8, device="cuda"), on_device)
    assert not torch.equal(on_device.cpu(), on_host)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[0].item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 1],
        lambda x: x.masked_select(x > 1),
        lambda x: x.unique(),
        lambda x: x.equal(x + 1),
        lambda x: x.view(2, 2).inverse(),
        lambda x: x.cpu(),
        lambda x: x[torch.tensor([0, 1])],
        lambda x: torch.tensor([1.0], device="cuda"),
        lambda x: torch.cuda.current_stream().synchronize(),
    ],
)
def test_waiting_is_noticed(x, call):
    with no_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        call(x)


def test_other_work_does_not_wait(x):
    with no_waiting():
        x[:1] = 3
        x[x > 2] = 0
        result = (x[x.long()] + torch.ones(4).to("cuda", non_blocking=True)).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert result.is_pinned() and result.tolist() == [1, 2, 3, 1]


def test_a_graph_freezes_addresses_and_numbers_and_runs_only_when_replayed(x):
    graph, step, on_host = torch.cuda.CUDAGraph(), torch.tensor(1.0), torch.zeros(4).pin_memory()
    alias = x.detach()
    users = torch._C._storage_Use_Count(x.untyped_storage()._cdata)
    with torch.cuda.graph(graph):
        alias.add_(step)
        picked = x[x.long() // torch.full_like(x, 2).long()]
        on_host.copy_(picked, non_blocking=True)
    assert x.tolist() == [0, 1, 2, 3] and torch._C._storage_Use_Count(x.untyped_storage()._cdata) == users
    step.fill_(100)
    alias.set_(torch.zeros_like(x))
    graph.replay()
    graph.replay()
    assert x.tolist() == [2, 3, 4, 5] and picked.tolist() == on_host.tolist() == [3, 3, 4, 4]


def test_a_graph_reuses_its_memory_and_keeps_it_while_it_lives(x):
    def reserved():
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    graph, size, before = torch.cuda.CUDAGraph(), 2**25, reserved()
    with torch.cuda.graph(graph):
        for _ in range(3):
            x.new_empty(size // 4)[:4].copy_(x)
    assert size <= reserved() - before < 2 * size
    del graph
    assert reserved() - before < size


def test_a_stream_that_waits_for_a_capture_joins_it(x):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            assert torch.cuda.is_current_stream_capturing()
            x.mul_(2)
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert x.tolist() == [0, 2, 4, 6]
