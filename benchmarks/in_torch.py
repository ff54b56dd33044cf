"""A torch model that trains with torch.optim around a recurrent cell: `as_module` of it, or torch's own loop."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch_twin import TorchTwin
from training import Iteration, new_scope, torch_step
from workloads import CELLS, FRAMES

import torchdag as td

SYMBOLS = 64


class Tagger(nn.Module):
    """An embedding, a recurrent core, a linear head and a loss."""

    def __init__(self, core: nn.Module, inputs: int, hidden: int, run: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        torch.manual_seed(0)  # the same embedding and head around every core
        self.embedding, self.head = nn.Embedding(SYMBOLS, inputs), nn.Linear(hidden, SYMBOLS)
        self.core, self.run = core, run

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        scores = self.head(self.run(self.core, self.embedding(batch["data"])))
        return {"loss": nn.functional.cross_entropy(scores.flatten(0, 1), batch["label"].flatten())}


def iterations(device: torch.device) -> dict[str, Iteration]:
    """Forward, backward and a momentum update, with lstm-small as the core. Gradients are compared first."""
    cell = CELLS["lstm-small"]()
    scope, states = new_scope(cell, device), td.cells.states(cell)
    (size, inputs), hidden = cell.shapes["x"], cell.shapes["h"][1]

    def eager_loop(step: nn.Module, x: Tensor) -> Tensor:
        carried, hs = dict.fromkeys(states, x.new_zeros(size, hidden)), []
        for frame in x.unbind():
            tops = step({"x": frame, **carried})
            carried = {state: tops[top] for state, top in states.items()}
            hs.append(tops["h"])
        return torch.stack(hs)

    cores = {
        "torchdag": (td.as_module(td.unroll(cell, states, ["h"]), scope), lambda core, x: core(x)),
        "eager": (TorchTwin(cell, scope), eager_loop),
        "nn.LSTM": (nn.LSTM(inputs, hidden), lambda core, x: core(x)[0]),
    }
    models = {name: Tagger(core, inputs, hidden, run).to(device) for name, (core, run) in cores.items()}
    batch = {name: torch.randint(SYMBOLS, (FRAMES, size), device=device) for name in ("data", "label")}
    compared = models["torchdag"], models["eager"]
    torch.testing.assert_close(*(torch.autograd.grad(it(batch)["loss"], [*it.parameters()]) for it in compared))
    return {name: torch_step(model, batch) for name, model in models.items()}
