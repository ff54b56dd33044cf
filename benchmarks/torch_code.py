"""Plain torch code through `scan` and `from_torch`, against that same code in eager torch."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from training import WARM_CALLS, Iteration, prepare_peers, require_close

import torchdag as td

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))  # the cells and models that the tests check
from torch_cells import CELLS, loop
from torch_models import MODELS


def scan(
    name: str,
    device: torch.device | str = "cpu",
    *,
    compiled: bool = False,
    batch: int = 16,
    width: int = 64,
    frames: int = 64,
) -> dict[str, Iteration]:
    """Forward and backward under autograd, where the loop is the only line that differs."""
    cell, device = CELLS[name](width).to(device), torch.device(device)
    xs, state = cell.frames(frames, batch).to(device), tuple(it.to(device) for it in cell.start(batch))

    def step(run: Callable[..., tuple[Tensor, object]], cell: nn.Module) -> tuple[Tensor, ...]:
        return torch.autograd.grad(run(cell, xs, state)[0].square().sum(), list(cell.parameters()))

    ours = {"torchdag": partial(step, td.scan, cell)}
    if device.type == "cuda":
        ours["cuda_graph"] = partial(step, partial(td.scan, executor="cuda_graph"), cell)
    wanted = step(loop, cell)
    for call in ours.values():
        for _ in range(WARM_CALLS):
            for pair in zip(call(), wanted, strict=True):
                require_close(*pair, 0.05)  # rounding may add or drop a spike

    peers = {"eager": lambda: partial(step, loop, copy.deepcopy(cell))}
    if compiled:
        peers["torch.compile"] = lambda: partial(step, loop, torch.compile(copy.deepcopy(cell)))
    return ours | prepare_peers(peers, device)


def train(name: str, batch: int) -> dict[str, Iteration]:
    """A whole step of AdamW, which torch has fused."""
    model = MODELS[name]()
    inputs = model.inputs(batch)
    solver = td.Solver(*td.from_torch(model, *inputs), td.AdamW(lr=1e-4))

    def trainer(model: nn.Module) -> Callable[[], Tensor]:
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

        def step() -> Tensor:
            optimizer.zero_grad()
            loss = model(*inputs)["loss"]
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    calls = {"torchdag": lambda: solver.step(inputs)["loss"], "eager": trainer(copy.deepcopy(model))}
    if inputs[0].dim() == 4:
        calls["channels_last"] = trainer(copy.deepcopy(model).to(memory_format=torch.channels_last))
    for _ in range(3):
        require_close(calls["torchdag"](), calls["eager"](), 0.01)
    return calls
