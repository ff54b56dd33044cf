"""For each workload, one iteration in torchdag and in each variant of torch. Their gradients are compared first."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch_twin import TorchTwin
from workloads import FRAMES

import torchdag as td

Iteration = Callable[[], object]
RATE, MOMENTUM = 1e-3, 0.9


def new_scope(net: td.Net, device: torch.device | str = "cpu") -> td.Scope:
    net.init(scope := td.Scope(device))
    return scope


def random_batch(net: td.Net, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    data, label = torch.randn(net.shapes["data"]), torch.randint(10, net.shapes["label"])
    return {"data": data.to(device), "label": label.to(device)}


def our_step(net: td.Net, batch: dict[str, Tensor]) -> Iteration:
    return partial(td.Solver(net, new_scope(net, batch["data"].device), td.SGD(lr=RATE, momentum=MOMENTUM)).step, batch)


def torch_step(model: nn.Module, batch: dict[str, Tensor], wrap: Callable = lambda loss: loss) -> Iteration:
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, fused=True)
    loss = wrap(lambda: model(batch)["loss"])
    return lambda: (optimizer.zero_grad(), loss().backward(), optimizer.step())


def classifier_iterations(net: td.Net, device: torch.device, *, compiled: bool) -> dict[str, Iteration]:
    """Forward, backward and a momentum update."""
    scope, batch = new_scope(net, device), random_batch(net, device)
    twin = partial(TorchTwin, net, scope)
    net.forward(scope, batch)
    net.backward(scope)
    (model := twin())(batch)["loss"].backward()
    model.check_gradients()

    calls = {"torchdag": our_step(net, batch), "eager": torch_step(twin(), batch)}
    if batch["data"].dim() == 4:
        layout = {"memory_format": torch.channels_last}
        calls["channels_last"] = torch_step(twin().to(**layout), batch | {"data": batch["data"].to(**layout)})
    if compiled:
        calls["torch.compile"] = torch_step(twin(), batch, torch.compile)
    if device.type == "cuda":
        calls["cuda_graph"] = our_step(net.with_state(executor="cuda_graph"), batch)
        calls["graphed torch"] = _graphed(torch_step(twin(), batch))
    return calls


def through_time(net: td.Net, scope: td.Scope, x: Tensor, h_diff: Tensor) -> None:
    net.zero_diffs(scope)
    net.forward(scope, {"x": x})
    net.backward(scope, {"h": h_diff})


def cell_iterations(name: str, cell: td.Net, device: torch.device, *, compiled: bool) -> dict[str, Iteration]:
    """Forward and backward through time, down to the parameters' gradients."""
    scope, states = new_scope(cell, device), td.cells.states(cell)
    net, model = td.unroll(cell, states, ["h"]), TorchTwin(cell, scope)
    x, h_diff = (torch.randn(FRAMES, *cell.shapes[blob], device=device) for blob in ("x", "h"))
    zeros = dict.fromkeys(states, torch.zeros_like(h_diff[0]))

    def in_child_scopes() -> None:
        cell.zero_diffs(scope)
        steps, carried = [scope.child() for _ in x], zeros
        for step, frame in zip(steps, x.unbind(), strict=True):
            tops = cell.forward(step, {"x": frame, **carried}, outputs=[*states.values()])
            carried = {state: tops[top] for state, top in states.items()}
        carried = zeros
        for step, diff in zip(reversed(steps), reversed(h_diff.unbind()), strict=True):
            diffs = {top: carried[state] for state, top in states.items()}
            carried = cell.backward(step, diffs | {"h": diffs["h"] + diff}, wrt=[*states])

    def in_torch(step: nn.Module) -> None:
        step.zero_grad()
        carried, hs = zeros, []
        for frame in x.unbind():
            tops = step({"x": frame, **carried})
            carried = {state: tops[top] for state, top in states.items()}
            hs.append(tops["h"])
        torch.stack(hs).backward(h_diff)

    ours = in_child_scopes if name == "step-scopes" else partial(through_time, net, scope, x, h_diff)
    calls = {"torchdag": ours, "eager": partial(in_torch, model)}
    for call in calls.values():
        call()
    model.check_gradients()

    if kind := {"lstm": nn.LSTM, "gru": nn.GRU}.get(cell.name):  # on CUDA, these are cuDNN's
        built_in = kind(x.shape[2], h_diff.shape[2], device=device)
        calls["nn.LSTM, nn.GRU"] = lambda: (built_in.zero_grad(), built_in(x)[0].backward(h_diff))
    if compiled:
        calls["torch.compile"] = partial(in_torch, torch.compile(model))
    if device.type == "cuda":
        calls["cuda_graph"] = partial(through_time, net.with_state(executor="cuda_graph"), scope, x, h_diff)
        calls["graphed torch"] = _graphed(partial(in_torch, TorchTwin(cell, scope)))
    return calls


def _graphed(iteration: Iteration) -> Iteration:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        iteration()
    with torch.cuda.graph(graph, stream=stream):
        iteration()
    return lambda: (graph.replay(), iteration)  # which holds the graph's tensors
