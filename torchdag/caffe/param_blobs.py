"""A net's parameters as numpy blobs: the engine's own memory on the CPU, and otherwise copies that are kept in step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np

from torchdag.errors import RunError
from torchdag.interop.array_blobs import ArrayBlob, BlobList, Memory, Source
from torchdag.interop.python_layer import Instance
from torchdag.net import Net
from torchdag.scope import ParamBlob, Scope

# Nets that share a parameter must share its copy too.
_copies: WeakValueDictionary[Any, Memory] = WeakValueDictionary()


class _Direct(Memory):
    def array(self) -> np.ndarray:
        return self.tensor().numpy()


class ParamBlobs:
    def __init__(self, net: Net, scope: Scope, instances: Mapping[str, Instance]) -> None:
        self._net, self._scope, self._instances = net, scope, instances
        self.by_layer: dict[str, BlobList] = {}
        for name, blobs in net.params(scope).items():
            if name in instances:
                self.by_layer[name], instances[name].mirrors_params = instances[name].layer.blobs, True
            else:
                self.by_layer[name] = BlobList()
                self.by_layer[name].extend(ArrayBlob(blob.shape) for blob in blobs)
        self._link()

    def _link(self) -> None:
        self.copies: list[Memory] = []
        self.read_by_engine: list[Memory] = []  # in forward and backward, where a Python layer works on its copies
        for name, params in self._net.params(self._scope).items():
            for blob, param in zip(self.by_layer[name], params, strict=True):
                copies = _attach(blob, cast(ParamBlob, param), in_python=name in self._instances)
                self.copies += copies
                self.read_by_engine += [] if name in self._instances else copies

    def share(self, other: ParamBlobs, is_trained: bool) -> None:
        """Take the other's parameters for the layers of the same names."""
        graph, scope, theirs = self._net._graph, self._scope, other._net.params(other._scope)
        slots = {}
        for name, own in self._net.params(scope).items():
            shapes = [[blob.shape for blob in blobs] for blobs in (own, theirs.get(name, own))]
            if shapes[0] != shapes[1]:
                raise RunError(
                    f'Layer "{name}" has parameters of the shapes {shapes[0]}, but {shapes[1]} in the other net. '
                    "Rename the layer to keep them apart."
                )
            for index, blob in enumerate(cast(list[ParamBlob], theirs.get(name, []))):
                if cast(ParamBlob, own[index]).block is not blob.block:
                    for use in graph.slots[name, index].uses:
                        slots[use.slot] = ParamBlob(blob.block, blob.offset, use.param.shape)
        if slots and is_trained:
            raise RunError("A solver's net must keep its own parameters. Call other.share_with(solver.net) instead.")
        if scope.device != other._scope.device:
            raise RunError(f"The nets are on {scope.device} and {other._scope.device}. Make both in the same mode.")
        with in_step(self.copies), scope._family.lock:
            scope._params.update(slots)
            scope._family.version += 1
        self._link()


def _attach(blob: ArrayBlob, param: ParamBlob, *, in_python: bool) -> list[Memory]:
    """Make the blob stand for the parameter. Returns the memories that are copies."""
    is_direct = _is_on_host(param) and not in_python

    def memory(own: Memory, part: str, source: Source) -> Memory:
        key = param.block, param.offset, param.shape, part
        if not is_direct and (shared := _copies.get(key)) is not None:
            return shared
        # A Python layer may have kept views of the memory that its setup made.
        made = _Direct(param.shape) if is_direct else Memory(param.shape) if own.is_parameter else own
        made.reshape(param.shape)
        made.is_parameter = True
        made.follow(source)
        if not is_direct:
            _copies[key] = made
        return made

    blob._values = memory(blob._values, "data", lambda: param.data)
    blob._diffs = memory(blob._diffs, "diff", lambda: param.diff)
    return [] if is_direct else [blob._values, blob._diffs]


def _is_on_host(param: ParamBlob) -> bool:
    return param.block.data.is_cpu


@contextmanager
def in_step(copies: Sequence[Memory]) -> Iterator[None]:
    """Around a call in which the engine reads or changes the parameters."""
    for memory in copies:
        memory.write_back()
    try:
        yield
    finally:
        for memory in copies:
            memory.refresh()
