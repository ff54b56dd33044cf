"""A net's parameters in a scope: create them, find them, and hand them to plans."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchdag.blobs import ParamBlob, ParamBlock
from torchdag.dense import plain_tensors
from torchdag.errors import DefinitionError, RunError
from torchdag.graph.graph import Graph
from torchdag.graph.parameters import Parameter, Slot
from torchdag.runtime import refs
from torchdag.runtime.prepared import Prepared
from torchdag.runtime.random import whole_seed
from torchdag.runtime.refs import Ref
from torchdag.runtime.state import ScopeState, resolve_device


def find_param(parameter: Parameter, scope: ScopeState) -> ParamBlob | None:
    """The blob that the scope sees under the name of any layer that shares the parameter."""
    found = None
    for use in parameter.uses:
        if (blob := scope.find_param(use.slot)) is None:
            continue
        layer, index = use.slot
        if blob.shape != use.param.shape:
            raise RunError(
                f'Layer "{layer}" needs parameter {index} in the shape {use.param.shape}, but the scope has one of '
                f"shape {blob.shape} under that name, from another net. Rename the layer, or use another scope."
            )
        if found is not None and found.place != blob.place:
            raise RunError(
                f'Layer "{layer}" shares the param "{use.spec.name}", but the scope already has a separate parameter '
                "for it, from another net. Share it in both nets, or use another scope."
            )
        found = found or blob.shaped(parameter.shape)
    return found


def seen_params(scope: ScopeState) -> dict[Slot, ParamBlob]:
    """The scope's own parameters, and those of its ancestors that they do not hide."""
    return {slot: blob for owner in reversed(list(scope.lineage())) for slot, blob in owner.params.items()}


def draw(parameter: Parameter, seed: int) -> Tensor:
    """A parameter's first values. They depend on the seed and the layer's name, not on what other layers there are."""
    digest = hashlib.blake2b(repr((whole_seed(seed), parameter.slot)).encode(), digest_size=7).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest, "little"))
    try:
        return parameter.uses[0].param.filler.draw(parameter.shape, generator)
    except DefinitionError as error:
        raise DefinitionError(f'Layer "{parameter.slot[0]}": {error}') from None


def create_params(graph: Graph, scope: ScopeState, seed: int, unfilled: Collection[Parameter] = ()) -> None:
    """Create what the scope cannot see yet, in flat buffers, and fill all but the `unfilled`."""
    with scope.shared.lock, plain_tensors():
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
                    blob.data.copy_(draw(parameter, seed))
        scope.cursors_of(graph, own=True)
        for parameter, found in blobs.items():
            for use in parameter.uses:
                if found is not None and scope.find_param(use.slot) is None:
                    scope.params[use.slot] = found.shaped(use.param.shape)
                    scope.shared.version += 1


def copy_params(source: ScopeState, target: ScopeState) -> None:
    """Give a new root scope copies of the parameters that the source sees, their diffs, and what is frozen."""
    with source.shared.lock, plain_tensors():
        seen = seen_params(source)
        copies = {}  # by place, so that layers which share a parameter go on sharing it
        for block in dict.fromkeys(blob.block for blob in seen.values()):
            olds = {blob.offset: blob for blob in seen.values() if blob.block is block}.values()
            device = target.device if block.data.device == source.device else block.data.device
            fresh = ParamBlock([old.shape for old in olds], device, target.dtype, wide=block.wide)
            for old, new in zip(olds, fresh.blobs(), strict=True):
                copies[old.place] = new
                # A copy in another dtype has the values that users see, so that it computes with the same.
                is_alike = fresh.data.dtype == block.data.dtype
                new.load(old.exact_data() if is_alike else old.data, exact=is_alike and block.master is not None)
                if block.diff is not None:
                    new.load_diff(old.exact_diff() if is_alike else old.exact_diff().to(block.data.dtype))
        target.params = {slot: copies[blob.place].shaped(blob.shape) for slot, blob in seen.items()}
        target.frozen = {slot: True for slot in seen if source.is_frozen(slot)}


class Stored:
    """The tensors that outlast runs, by reference. Plans remember what they got, so each must stay where it is."""

    frozen: frozenset[Ref] = frozenset()  # what ops must leave as it is
    placement: tuple[tuple[torch.device, torch.dtype], ...] = ()  # of the tensors, which plans depend on
    half_spans: Sequence[tuple[ParamBlock, slice]] = ()  # where users see the diffs rounded

    def __getitem__(self, ref: Ref) -> Tensor:
        raise NotImplementedError

    def for_plan(self, ref: Ref) -> Tensor:
        """The tensor as a plan keeps it. If the plan may write to a parameter, `touch` must follow each run."""
        return self[ref]

    def touch(self) -> None:
        """The parameters may have changed."""

    def prepared(self) -> Prepared | None:
        """Where to keep what is computed from the parameters. None while they change often, or could unnoticed."""
        return None

    def for_user(self, ref: Ref) -> Tensor:
        """The tensor as a user's code gets it, which for a diff is in its parameter's dtype."""
        return self[ref]

    @contextmanager
    def using_diffs(self) -> Iterator[None]:
        """Keeps the rounded diffs in step with a run that uses the float32 ones. The root's lock must be held."""
        for block, span in self.half_spans:
            block.take_written_diffs(span)
        try:
            yield
        finally:
            for block, span in self.half_spans:
                block.show_diffs(span)

    def unfrozen(self, parameters: Iterable[Parameter]) -> set[Parameter]:
        return {parameter for parameter in parameters if refs.param(parameter.slot) not in self.frozen}


class Binding(Stored):
    """The parameters of nets as a scope sees them, and their diffs, which are made on demand."""

    def __init__(self, graphs: Iterable[Graph], scope: ScopeState) -> None:
        self.version = scope.shared.version
        found = {parameter: find_param(parameter, scope) for graph in graphs for parameter in graph.parameters}
        self.blobs = {parameter: blob for parameter, blob in found.items() if blob is not None}
        if missing := list(dict.fromkeys(parameter.slot[0] for parameter in found if parameter not in self.blobs)):
            layers = ", ".join(f'"{layer}"' for layer in missing[:5]) + (", ..." if len(missing) > 5 else "")
            raise RunError(
                f"The scope has no parameters for the layer(s) {layers}. "
                "Call net.init(scope) or net.load_weights(scope, path) first."
            )
        self._by_slot = {parameter.slot: blob for parameter, blob in self.blobs.items()}
        self._tensors: dict[Ref, Tensor] = {}
        self.placement = tuple((blob.block.data.device, blob.block.data.dtype) for blob in self.blobs.values())
        self._spans = _spans(self.blobs.values())
        self._blocks = list(dict.fromkeys(block for block, _, _ in self._spans))
        self._prepared: Prepared | None = None
        self._is_on_cpu = all(block.data.is_cpu for block in self._blocks)
        self.half_spans = [(block, slice(start, end)) for block, start, end in self._spans if block.is_half]
        self.frozen = frozenset(
            refs.param(parameter.slot)
            for parameter in found
            if any(scope.is_frozen(use.slot) for use in parameter.uses)
        )

    def __getitem__(self, ref: Ref) -> Tensor:
        blob = self._by_slot[ref.subject]
        if ref.kind == "param":
            return blob.data
        if ref not in self._tensors:
            flat = blob.block.make_master() if ref.kind == "master" else blob.block.make_diff()
            self._tensors[ref] = blob.within(flat)
        return self._tensors[ref]

    def for_plan(self, ref: Ref) -> Tensor:
        blob = self._by_slot[ref.subject]
        return blob.block.view_for_plans(blob) if ref.kind == "param" else self[ref]

    def touch(self) -> None:
        for block in self._blocks:
            block.touch()

    def prepared(self) -> Prepared | None:
        prepared = self._prepared
        if prepared is None or not prepared.is_current:
            if not self._is_on_cpu or self._is_held():
                return None
            prepared = Prepared(prepared)
            for block in self._blocks:
                block.watch(prepared)
            if self._is_held():  # another thread was just in time
                return None
            self._prepared = prepared
        prepared.calls += 1
        return prepared if prepared.calls > prepared.wait else None

    def _is_held(self) -> bool:
        return any(block.is_held() for block in self._blocks)

    def for_user(self, ref: Ref) -> Tensor:
        return self._by_slot[ref.subject].diff if ref.kind == "param_diff" else self[ref]

    def by_layer(self, graph: Graph) -> dict[str, list[ParamBlob]]:
        """Each layer's parameters, in Caffe's order and in that layer's shapes."""
        return {
            name: [self.blobs[graph.slots[use.slot]].shaped(use.param.shape) for use in uses]
            for name, (_, uses) in graph.holders.items()
        }

    def zero_diffs(self) -> None:
        for block, start, end in self._spans:
            if block.diff is not None:
                block.diff[start:end].zero_()
            if block.rounded_diff is not None:
                block.rounded_diff[start:end].zero_()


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
