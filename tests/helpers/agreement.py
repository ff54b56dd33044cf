"""Hold `td.scan` and `td.from_torch` to torch's autograd."""

import copy
from functools import partial

import torch
from torch.utils._pytree import tree_leaves
from torch_cells import loop

import torchdag as td

close = partial(torch.testing.assert_close, rtol=1e-7, atol=1e-8, check_dtype=False)


def gradients(results, sources):
    """Of a fixed random mix of the results."""
    draws, sources = torch.Generator().manual_seed(1), [source for source in sources if source.requires_grad]
    total = sum((result * torch.randn(result.shape, generator=draws)).sum() for result in tree_leaves(results))
    return torch.autograd.grad(total, sources, allow_unused=True, materialize_grads=True)


def assert_same(got, wanted, sources):
    close(got, wanted)
    close(gradients(got, sources), gradients(wanted, sources))


def assert_scan_agrees(cell, xs, state, sources, **options):
    assert_same(td.scan(cell, xs, state, **options), loop(cell, xs, state, **options), sources)


def named(results):
    if isinstance(results, dict):
        return {name: it for name, it in results.items() if torch.is_tensor(it)}
    return {"output": results} if torch.is_tensor(results) else {f"output{i}": it for i, it in enumerate(results)}


def assert_trains_alike(model, batches):
    """A step of descent on each batch of arguments, and then the test phase. The first batch is the example."""
    twin = copy.deepcopy(model)
    first = batches[0]
    net, scope = td.from_torch(model, **first) if isinstance(first, dict) else td.from_torch(model, *first)
    solver, optimizer = td.Solver(net, scope, td.SGD(lr=0.01)), torch.optim.SGD(twin.parameters(), 0.01)

    def feeds(batch):
        return batch if isinstance(batch, dict) else dict(zip(net.inputs, batch, strict=True))

    def in_torch(batch):
        return named(twin(**batch) if isinstance(batch, dict) else twin(*batch))

    for batch in batches:
        got, wanted = net.forward(scope, feeds(batch)), in_torch(batch)
        close(got, wanted)
        seeds = {} if "loss" in wanted else {name: torch.randn_like(value) for name, value in got.items()}
        net.backward(scope, seeds)
        solver.update()
        optimizer.zero_grad()
        (sum((wanted[name] * seed).sum() for name, seed in seeds.items()) if seeds else wanted["loss"]).backward()
        optimizer.step()
        close(net.state_dict(scope), dict(twin.state_dict()))
    model.load_state_dict(net.state_dict(scope))
    twin.eval()
    close(net.with_state(phase="test").predict(scope, feeds(batches[-1])), in_torch(batches[-1]))
