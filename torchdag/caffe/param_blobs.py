"""A net's parameters as numpy blobs: the engine's own memory on the CPU, and otherwise copies that are kept in step."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from torchdag import weights
from torchdag.blobs import ParamBlob
from torchdag.caffe.blobs import ArrayBlob, BlobList, Memory, Source
from torchdag.caffe.python_layer import Instance
from torchdag.errors import RunError
from torchdag.formats.files import FilePath, FileSource
from torchdag.net import Net, engine_of
from torchdag.scope import Scope, state_of

# Nets that share a parameter must share its copy too.
_copies: WeakValueDictionary[Any, Memory] = WeakValueDictionary()


class _Direct(Memory):
    def array(self) -> np.ndarray:
        return self.tensor().numpy()


class ParamBlobs:
    def __init__(self, net: Net, scope: Scope, instances: Mapping[str, Instance]) -> None:
        self.engine, self.scope, self._instances = engine_of(net), state_of(scope), instances
        self.is_trained = False  # whether a solver holds on to them
        self.by_layer: dict[str, BlobList] = {}
        for name, blobs in self.in_scope().items():
            if name in instances:
                self.by_layer[name], instances[name].mirrors_params = instances[name].layer.blobs, True
            else:
                self.by_layer[name] = BlobList()
                self.by_layer[name].extend(ArrayBlob(blob.shape) for blob in blobs)
        self._link()

    def in_scope(self) -> dict[str, list[ParamBlob]]:
        return self.engine.bind(self.scope).by_layer(self.engine.graph)

    def _link(self) -> None:
        self.copies: list[Memory] = []
        self.read_by_engine: list[Memory] = []  # in forward and backward, where a Python layer works on its copies
        for name, params in self.in_scope().items():
            for blob, param in zip(self.by_layer[name], params, strict=True):
                copies = _attach(blob, param, in_python=name in self._instances)
                self.copies += copies
                if name not in self._instances:
                    self.read_by_engine += copies

    def load(self, path: FileSource) -> list[str]:
        """Read a weights file, and return the layers that it lacks."""
        with in_step(self.copies):
            return weights.overlay_weights(self.engine.graph, self.scope, path)

    def save(self, path: FilePath, *, hdf5: bool) -> None:
        with in_step(self.copies):
            weights.save_weights(self.engine.graph, self.scope, path, hdf5=hdf5)

    def share(self, other: ParamBlobs) -> None:
        """Take the other's parameters for the layers of the same names."""
        graph, scope, theirs = self.engine.graph, self.scope, other.in_scope()
        slots = {}
        for name, own in self.in_scope().items():
            shapes = [[blob.shape for blob in blobs] for blobs in (own, theirs.get(name, own))]
            if shapes[0] != shapes[1]:
                raise RunError(
                    f'Layer "{name}" has parameters of the shapes {shapes[0]}, but {shapes[1]} in the other net. '
                    "Rename the layer to keep them apart."
                )
            for index, blob in enumerate(theirs.get(name, [])):
                if own[index].block is not blob.block:
                    for use in graph.slots[name, index].uses:
                        slots[use.slot] = blob.shaped(use.param.shape)
        if slots and self.is_trained:
            raise RunError("A solver's net must keep its own parameters. Call other.share_with(solver.net) instead.")
        if scope.device != other.scope.device:
            raise RunError(f"The nets are on {scope.device} and {other.scope.device}. Make both in the same mode.")
        with in_step(self.copies), scope.shared.lock:
            scope.params.update(slots)
            scope.shared.version += 1
        self._link()


def _attach(blob: ArrayBlob, param: ParamBlob, *, in_python: bool) -> list[Memory]:
    """Make the blob stand for the parameter. Returns the memories that are copies."""
    is_direct = _is_on_host(param) and not in_python

    def memory(own: Memory, part: str, source: Source) -> Memory:
        key = param.place, param.shape, part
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

    blob.values = memory(blob.values, "data", lambda: param.data)
    blob.diffs = memory(blob.diffs, "diff", lambda: param.diff)
    return [] if is_direct else [blob.values, blob.diffs]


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
