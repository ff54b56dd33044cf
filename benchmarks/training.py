"""For each workload, one iteration in torchdag and in each variant of torch. Their gradients are compared first."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch_twin import TorchTwin
from workloads import FRAMES

import torchdag as td

Iteration = Callable[[], object]
RATE, MOMENTUM = 1e-3, 0.9
WARM_CALLS = 3  # by the last of these, a plan or a graph is replayed


def new_scope(net: td.Net, device: torch.device | str = "cpu") -> td.Scope:
    net.init(scope := td.Scope(device))
    return scope


def random_batch(net: td.Net, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    data, label = torch.randn(net.shapes["data"]), torch.randint(10, net.shapes["label"])
    return {"data": data.to(device), "label": label.to(device)}


def require_close(ours: Tensor, theirs: Tensor, tolerance: float) -> None:
    assert (ours - theirs).norm() <= tolerance * theirs.norm(), "the contestants disagree"


def executors(device: torch.device) -> dict[str, str]:
    """Our contestants' names, with the executor of each."""
    return {"torchdag": "simple"} | ({"cuda_graph": "cuda_graph"} if device.type == "cuda" else {})


def our_step(net: td.Net, batch: dict[str, Tensor], scope: td.Scope | None = None) -> Iteration:
    scope = new_scope(net, batch["data"].device) if scope is None else scope
    return partial(td.Solver(net, scope, td.SGD(lr=RATE, momentum=MOMENTUM)).step, batch)


def torch_step(model: nn.Module, batch: dict[str, Tensor], wrap: Callable = lambda loss: loss) -> Iteration:
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, fused=True)
    loss = wrap(lambda: model(batch)["loss"])
    return lambda: (optimizer.zero_grad(), loss().backward(), optimizer.step())


def _check_classifier(net: td.Net, scope: td.Scope, batch: dict[str, Tensor]) -> None:
    """Compares the gradients with torch's, and then how far a few steps of each executor move the parameters."""
    net.forward(own := scope.copy(), batch)
    net.backward(own)
    (model := TorchTwin(net, own))(batch)["loss"].backward()
    model.check_gradients()

    def weights(model: nn.Module) -> Tensor:
        return nn.utils.parameters_to_vector(model.parameters()).detach()

    start, step = weights(model), torch_step(model, batch)
    for _ in range(WARM_CALLS):
        step()
    for executor in executors(scope.device).values():
        step = our_step(net.with_state(executor=executor), batch, own := scope.copy())
        for _ in range(WARM_CALLS):
            step()
        require_close(weights(TorchTwin(net, own)) - start, weights(model) - start, 0.05)


def classifier_iterations(net: td.Net, device: torch.device, *, compiled: bool) -> dict[str, Iteration]:
    """Forward, backward and a momentum update."""
    scope, batch = new_scope(net, device), random_batch(net, device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 tips too many ReLUs the other way
        _check_classifier(net, scope, batch)

    def in_torch(wrap: Callable = lambda loss: loss) -> Iteration:
        return torch_step(TorchTwin(net, scope), batch, wrap)

    def channels_last() -> Iteration:
        layout = {"memory_format": torch.channels_last}
        return torch_step(TorchTwin(net, scope).to(**layout), batch | {"data": batch["data"].to(**layout)})

    peers = {"eager": in_torch}
    if batch["data"].dim() == 4:
        peers["channels_last"] = channels_last
    if compiled:
        peers["torch.compile"] = partial(in_torch, torch.compile)
    ours = {name: our_step(net.with_state(executor=it), batch, scope.copy()) for name, it in executors(device).items()}
    return ours | prepare_peers(peers, device)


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

    in_torch(model)
    nets = {it: net.with_state(executor=executor) for it, executor in executors(device).items()}
    ours: dict[str, Iteration] = {it: partial(through_time, nets[it], scope, x, h_diff) for it in nets}
    if name == "step-scopes":
        ours = {"torchdag": in_child_scopes}
    for call in ours.values():
        for _ in range(WARM_CALLS):
            call()
        model.check_gradients()

    def built_in(kind: type[nn.RNNBase]) -> Iteration:  # on CUDA, these are cuDNN's
        module = kind(x.shape[2], h_diff.shape[2], device=device)
        return lambda: (module.zero_grad(), module(x)[0].backward(h_diff))

    peers = {"eager": lambda: partial(in_torch, TorchTwin(cell, scope))}
    if kind := {"lstm": nn.LSTM, "gru": nn.GRU}.get(cell.name):
        peers["nn.LSTM, nn.GRU"] = partial(built_in, kind)
    if compiled:
        peers["torch.compile"] = lambda: partial(in_torch, torch.compile(TorchTwin(cell, scope)))
    return ours | prepare_peers(peers, device)


class PeerFailed(UserWarning):
    """A variant of torch did not run, so it is not timed."""


def prepare_peers(makers: dict[str, Callable[[], Iteration]], device: torch.device) -> dict[str, Iteration]:
    """Each peer that runs, and on CUDA the same again as one graph.

    A graph gets a model of its own, since autograd ties a parameter to the stream that it was first used on.
    """
    if device.type == "cuda":
        makers = makers | {f"graphed {name}": partial(_graphed, make) for name, make in makers.items()}
    calls = {}
    for name, make in makers.items():
        try:
            (call := make())()
        except Exception as error:
            warnings.warn(f"{name} failed: {error!r}", PeerFailed, stacklevel=2)
        else:
            calls[name] = call
    return calls


def _graphed(make: Callable[[], Iteration]) -> Iteration:
    iteration, graph, stream = make(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_CALLS):  # cuDNN's search, compiling and the optimizer's first step cannot be captured
            iteration()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        iteration()
    return lambda: (graph.replay(), iteration)  # which holds the graph's tensors
