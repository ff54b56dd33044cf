"""Move a net's parameters between a scope and a weights file."""

from __future__ import annotations

import os
import warnings

import numpy as np
import torch

from torchdag.errors import FileError
from torchdag.formats.weights import fits, read_weights, write_weights
from torchdag.graph.graph import Graph
from torchdag.graph.parameters import Parameter
from torchdag.layers import BatchNorm
from torchdag.runtime.params import Binding, create_params, draw
from torchdag.scope import Scope, plain_tensors


def load_weights(graph: Graph, scope: Scope, path: str | os.PathLike[str], strict: bool, seed: int) -> list[str]:
    stored = read_weights(path)
    arrays: dict[Parameter, np.ndarray] = {}
    problems = {}
    for layer, (_, uses) in graph.holders.items():
        wanted = [use.param.shape for use in uses]
        found = [array.shape for array in stored.get(layer, ())]
        if len(found) == len(wanted) and all(map(fits, found, wanted)):
            arrays.update(
                (graph.slots[use.slot], array) for use, array in zip(uses, stored.get(layer, ()), strict=True)
            )
        else:
            problems[layer] = f"the file has the shapes {found}, the net needs {wanted}" if found else ""
    # A layer that the file lacks is still filled when it shares all of its parameters with others.
    problems = {
        layer: problem or "not in the file"
        for layer, problem in problems.items()
        if problem or any(graph.slots[use.slot] not in arrays for use in graph.holders[layer][1])
    }
    if problems and strict:
        listing = "".join(f'\n  "{layer}": {problem}' for layer, problem in problems.items())
        raise FileError(
            f"{os.fspath(path)} does not fill {len(problems)} layer(s):{listing}\n"
            "To fine-tune, pass strict=False, which fills those layers as init would."
        )
    _warn_of_unscaled_statistics(graph, arrays)

    with scope._family.lock, plain_tensors():
        # All that can fail comes before the first change to the scope.
        values = {
            parameter: torch.from_numpy(np.require(arrays[parameter], requirements="W"))
            if parameter in arrays
            else draw(parameter, seed)
            for parameter in graph.parameters
        }
        create_params(graph, scope, seed, unfilled=values)
        for parameter, blob in Binding([graph], scope).blobs.items():
            blob.within(blob.block.data).copy_(values[parameter].reshape(parameter.shape))
    return list(problems)


def _warn_of_unscaled_statistics(graph: Graph, arrays: dict[Parameter, np.ndarray]) -> None:
    def is_unscaled(layer: str) -> bool:
        mean, variance, factor = (arrays.get(graph.slots[use.slot], np.zeros(1)) for use in graph.holders[layer][1][:3])
        return not factor.any() and bool(mean.any() or variance.any())

    if layers := [
        name for name, (node, _) in graph.holders.items() if isinstance(node.layer, BatchNorm) and is_unscaled(name)
    ]:
        warnings.warn(
            f"The BatchNorm layer(s) {layers} have statistics but a third blob of 0, as NVCaffe writes them. Like "
            "Caffe, they will use a mean and a variance of 0. To use the statistics, set that blob to 1.",
            stacklevel=4,
        )


def save_weights(graph: Graph, scope: Scope, path: str | os.PathLike[str]) -> None:
    dtype = torch.float64 if scope.dtype == torch.float64 else torch.float32
    with scope._family.lock, plain_tensors():
        blobs = Binding([graph], scope).blobs
        arrays = {parameter: blob.within(blob.block.data).to("cpu", dtype).numpy() for parameter, blob in blobs.items()}
        layers = [
            (layer, node.layer.type, [arrays[graph.slots[use.slot]].reshape(use.param.shape) for use in uses])
            for layer, (node, uses) in graph.holders.items()
        ]
        write_weights(path, graph.name, layers)
