"""Hold a layer's written backward against float64 finite differences of its forward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag.builder import Builder
from torchdag.dense import plain_tensors
from torchdag.errors import Error
from torchdag.layers.base import Layer
from torchdag.net import graph_of
from torchdag.scope import Scope


class GradientError(Error):
    """A backward does not match its forward."""


def check_gradients(
    layer: Layer,
    *bottoms: Tensor | Sequence[int],
    phase: str = "train",
    tops: int | None = None,
    params: Sequence[Tensor] | None = None,
    step: float = 1e-6,
    tolerance: float = 1e-6,
    seed: int = 0,
) -> None:
    """Raise a `torchdag.Error` unless the diff of every bottom and parameter is right at every element.

    A bottom is a tensor, or a shape for normal random values. Parameters are random unless given, and `tops` is the
    least that the layer takes. Random draws repeat on each forward. At a kink, either slope or any between passes.
    """
    with plain_tensors():
        generator = torch.Generator().manual_seed(seed)

        def random(shape: Sequence[int]) -> Tensor:
            return torch.randn(tuple(shape), dtype=torch.float64, generator=generator, device="cpu")

        feeds = {
            f"bottom {index}": random(bottom) if isinstance(bottom, tuple | list) else _float64(bottom)
            for index, bottom in enumerate(bottoms)
        }
        builder, scope = Builder(), Scope(dtype=torch.float64)
        inputs = [builder.input(name, tensor.shape) for name, tensor in feeds.items()]
        count = layer.top_count[0] if tops is None else tops
        builder.add(layer, *inputs, name=layer.type, tops=count, loss_weight=[0.0] * count)
        net = builder.build(phase=phase)
        net.init(scope, seed)
        blobs = [blob for blobs in net.params(scope).values() for blob in blobs]
        learned = [use.param.learned for _, uses in graph_of(net).holders.values() for use in uses]
        node = next(node for node in graph_of(net).nodes if node.name == layer.type)
        for index, blob in enumerate(blobs):
            if params is not None or learned[index]:
                blob.data = random(blob.shape) if params is None else params[index]
        statistics = [(blob, blob.data.clone()) for blob, flag in zip(blobs, learned, strict=True) if not flag]
        # A dynamic layer's tops need not have their declared shapes.
        seeds = {name: random(top.shape) for name, top in net.forward(scope, feeds).items()}

        def objective() -> float:
            scope.seed(seed)
            for blob, start in statistics:
                blob.data = start
            return sum(float((top * seeds[name]).sum()) for name, top in net.forward(scope, feeds).items())

        objective()
        wrt = [name for index, name in enumerate(feeds) if node.differentiable(index)]
        # Twice, to see that parameter diffs add up and that backward leaves alone what forward saved.
        net.backward(scope, seeds, wrt)
        checks = [(name, feeds[name], diff) for name, diff in net.backward(scope, seeds, wrt).items()]
        checks += [
            (f"parameter {index}", blob.data, blob.diff / 2) for index, blob in enumerate(blobs) if learned[index]
        ]
        if not checks:
            raise GradientError(f"{layer.type} has no differentiable bottom and no learned parameter to check.")
        for name, values, diff in checks:
            _compare(f"{layer.type}: the diff of {name}", values, diff, objective, step, tolerance)


def _float64(values: Any) -> Tensor:
    return torch.as_tensor(values).to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format).detach()


def _compare(
    what: str, values: Tensor, diff: Tensor, objective: Callable[[], float], step: float, tolerance: float
) -> None:
    centre, flat = objective(), values.view(-1)
    for index, (start, claimed) in enumerate(zip(flat.tolist(), diff.flatten().tolist(), strict=True)):
        slopes = []
        for shift in (-step, step):
            flat[index] = start + shift
            slopes.append((objective() - centre) / shift)
        flat[index] = start
        # The two one-sided slopes enclose the true one. Written so that a NaN anywhere fails.
        estimate, spread = sum(slopes) / 2, abs(slopes[1] - slopes[0]) / 2
        if not abs(claimed - estimate) <= spread + tolerance * max(1.0, abs(estimate)) < float("inf"):
            place = tuple(int(item) for item in torch.unravel_index(torch.tensor(index), values.shape))
            hint = " Does backward add to ctx.param_diffs, rather than overwrite?" if "parameter" in what else ""
            raise GradientError(
                f"{what} at {place} is {claimed:.9g}, but finite differences give {estimate:.9g}.{hint}"
            )
