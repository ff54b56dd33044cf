"""A net's parameters in a scope: create them, find them, and hand them to plans."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from torchdag.errors import DefinitionError, RunError
from torchdag.graph.graph import Graph
from torchdag.graph.parameters import Parameter
from torchdag.runtime.ops import op as names
from torchdag.scope import ParamBlob, ParamBlock, Scope, plain_tensors, resolve_device, whole_seed


def find_param(parameter: Parameter, scope: Scope) -> ParamBlob | None:
    """The blob that the scope sees under the name of any layer that shares the parameter."""
    found = None
    for use in parameter.uses:
        if (blob := scope._find_param(use.slot)) is None:
            continue
        layer, index = use.slot
        if blob.shape != use.param.shape:
            raise RunError(
                f'Layer "{layer}" needs parameter {index} in the shape {use.param.shape}, but the scope has one of '
                f"shape {blob.shape} under that name, from another net. Rename the layer, or use another scope."
            )
        if found is not None and (found.block, found.offset) != (blob.block, blob.offset):
            raise RunError(
                f'Layer "{layer}" shares the param "{use.spec.name}", but the scope already has a separate parameter '
                "for it, from another net. Share it in both nets, or use another scope."
            )
        found = found or ParamBlob(blob.block, blob.offset, parameter.shape)
    return found


def draw(parameter: Parameter, seed: int) -> Tensor:
    """First values. They depend on the seed and the layer's name, not on what other layers there are."""
    digest = hashlib.blake2b(repr((whole_seed(seed), parameter.slot)).encode(), digest_size=7).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest, "little"))
    try:
        return parameter.uses[0].param.filler.draw(parameter.shape, generator)
    except DefinitionError as error:
        raise DefinitionError(f'Layer "{parameter.slot[0]}": {error}') from None


def create_params(graph: Graph, scope: Scope, seed: int, unfilled: Collection[Parameter] = ()) -> None:
    """Create what the scope cannot see yet, in flat buffers, and fill all but the `unfilled`."""
    with scope._family.lock, plain_tensors():
        blobs = {parameter: find_param(parameter, scope) for parameter in graph.parameters}
        whole_seed(seed)
        missing = [parameter for parameter, blob in blobs.items() if blob is None]
        groups = defaultdict(list)
        for parameter in missing:
            groups[resolve_device(parameter.uses[0].device or scope.device), parameter.learned].append(parameter)
        for (device, learned), group in groups.items():
            block = ParamBlock([parameter.shape for parameter in group], device, scope.dtype, wide=not learned)
            for parameter, blob in zip(group, block.blobs(), strict=True):
                blobs[parameter] = blob
                if parameter not in unfilled:
                    blob.within(block.data).copy_(draw(parameter, seed))
        for node in (node for node in graph.nodes if node.layer.dynamic):
            scope._cursor(node.cursor_key, own=True)
        for parameter, found in blobs.items():
            for use in parameter.uses:
                if found is not None and scope._find_param(use.slot) is None:
                    scope._params[use.slot] = ParamBlob(found.block, found.offset, use.param.shape)
                    scope._family.version += 1


class Binding(dict[str, Tensor]):
    """The tensors of a net's parameters and of their diffs, by the names that ops use. Diffs are made on demand."""

    def __init__(self, graphs: Iterable[Graph], scope: Scope) -> None:
        self.version = scope._family.version
        self.blobs: dict[Parameter, ParamBlob] = {}
        self._diffs: dict[str, ParamBlob] = {}
        missing: dict[str, None] = {}
        for parameter in (parameter for graph in graphs for parameter in graph.parameters):
            if (blob := find_param(parameter, scope)) is None:
                missing[parameter.slot[0]] = None
                continue
            name = names.param(parameter.slot)
            self.blobs[parameter] = self._diffs[names.diff(name)] = blob
            self[name] = blob.within(blob.block.data)
        if missing:
            layers = ", ".join(f'"{layer}"' for layer in list(missing)[:5]) + (", ..." if len(missing) > 5 else "")
            raise RunError(
                f"The scope has no parameters for the layer(s) {layers}. "
                "Call net.init(scope) or net.load_weights(scope, path) first."
            )
        self._spans = _spans(self.blobs.values())
        self.frozen = frozenset(
            names.param(parameter.slot)
            for parameter in self.blobs
            if any(scope._is_frozen(use.slot) for use in parameter.uses)
        )

    def unfrozen(self, parameters: Iterable[Parameter]) -> list[Parameter]:
        return [parameter for parameter in parameters if names.param(parameter.slot) not in self.frozen]

    def __missing__(self, name: str) -> Tensor:
        blob = self._diffs[name]
        self[name] = tensor = blob.within(blob.block.make_diff())
        return tensor

    def zero_diffs(self) -> None:
        for block, start, end in self._spans:
            if block.diff is not None:
                block.diff[start:end].zero_()


def _spans(blobs: Iterable[ParamBlob]) -> list[Any]:
    """The stretches of flat buffers that the blobs fill."""
    spans: list[Any] = []
    for blob in blobs:
        end = blob.offset + math.prod(blob.shape)
        if spans and spans[-1][0] is blob.block and blob.offset == blob.block.aligned(spans[-1][2]):
            spans[-1][2] = end
        else:
            spans.append([blob.block, blob.offset, end])
    return spans
