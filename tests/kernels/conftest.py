import os
import shutil

import pytest
import torch

from torchdag.kernels import load_extension, twins


@pytest.fixture
def native(device):
    """The ops with their kernels loaded. A build that fails despite a compiler fails the test."""
    if os.environ.get("TORCHDAG_EXTENSION") == "0" or not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        pytest.skip("needs the extension")
    assert load_extension(device)
    assert torch._C._dispatch_has_kernel_for_dispatch_key("torchdag::split_backward", device.upper())
    return torch.ops.torchdag


@pytest.fixture(params=["native", "twin"])
def ops(request, device):
    return request.getfixturevalue("native") if request.param == "native" else twins


@pytest.fixture(params=[torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def randn(device):
    """Makes seeded random tensors that start `offset` elements into their memory."""
    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.float32, offset=0):
        memory = torch.randn(torch.Size(shape).numel() + offset, generator=generator, dtype=torch.float64)
        return memory.to(device, dtype)[offset:].view(shape)

    return make


@pytest.fixture
def capture(device):
    """Records a call as a CUDA graph and returns the function that replays it."""
    if device != "cuda":
        pytest.skip("only CUDA has graphs")

    def record(call):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        return graph.replay

    return record


@pytest.fixture
def threads():
    """Sets torch's number of threads until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
