"""Models that are on the GPU when they are traced, against autograd on the CPU."""

import copy
from functools import partial

import pytest
import torch
from agreement import named
from torch import nn
from torch_models import MODELS

import torchdag as td

pytestmark = pytest.mark.gpu
close = partial(torch.testing.assert_close, check_device=False, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("name", MODELS)
def test_models(name, recwarn):
    model = MODELS[name]()
    batches = [model.inputs(3) for _ in range(3)]
    with torch.device("cuda"):  # for the tensors that some of them make
        net, scope = td.from_torch(copy.deepcopy(model).cuda(), *batches[0])  # examples may lie anywhere
        net = net.with_state(executor="cuda_graph")
    solver, optimizer = td.Solver(net, scope, td.SGD(lr=0.01)), torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches:
        wanted = named(model(*batch))
        with torch.device("cuda"):
            close(net.forward(scope, dict(zip(net.inputs, batch, strict=True))), wanted)
            net.backward(scope, {key: torch.ones_like(value) for key, value in wanted.items() if key != "loss"})
            solver.update()
        optimizer.zero_grad()
        sum(value.sum() for value in wanted.values()).backward()
        optimizer.step()
    close(net.state_dict(scope), dict(model.state_dict()))
    obstacles = [str(it.message) for it in recwarn if "without a CUDA graph" in str(it.message)]
    assert bool(obstacles) == (name == "reader"), obstacles  # CTC reads its lengths


def test_apply_takes_a_module_or_a_tensor_on_the_gpu():
    linear, gain, x = nn.Linear(3, 2).cuda(), torch.rand(2, device="cuda"), torch.randn(4, 3, device="cuda")
    b = td.Builder()
    top = b.apply(lambda h: h * gain, b.apply(linear, b.input("x", (4, 3))))
    net, scope = b.build(), td.Scope("cuda", torch.float64)
    net.init(scope)
    close(net.predict(scope, {"x": x})[top.name], linear(x) * gain)
