"""pycaffe's Net: a torchdag Net with a scope of its own, behind numpy blobs."""

from __future__ import annotations

import io
import os
import reprlib
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from torchdag.caffe.blobs import BlobList
from torchdag.caffe.consent import require_consent
from torchdag.caffe.lacking import refuse
from torchdag.caffe.layer import TEST, TRAIN, Layer
from torchdag.caffe.mode import new_scope
from torchdag.caffe.runner import BlobRunner
from torchdag.data import set_arrays
from torchdag.errors import DefinitionError, RunError, suggest
from torchdag.formats.binary_nets import suspecting_a_swap
from torchdag.formats.files import FilePath, Readable, as_source
from torchdag.formats.prototxt import read_net
from torchdag.layers.definition import State
from torchdag.net import Net as EngineNet
from torchdag.runtime.feeds import name_list

Arrays = dict[str, np.ndarray]


class Net:
    """`Net(network_file, phase, level=0, stages=None, weights=None)`, or `Net(network_file, weights, phase)`."""

    def __init__(self, network_file: FilePath, *arguments: Any, allow_python: bool = False, **options: Any) -> None:
        given = _named(arguments, options)
        with suspecting_a_swap(network_file):
            definition = read_net(network_file, allow_python=True)  # only building the net imports anything
        stages = (*definition.state.stages, *(name_list(given.get("stages")) or ()))
        state = State("train" if given["phase"] == TRAIN else "test", given.get("level", 0), stages)
        definition = require_consent(replace(definition, state=state), allow_python)
        self._open(BlobRunner(EngineNet(definition), new_scope()))
        if given.get("weights") is not None:
            self.copy_from(given["weights"])

    def _open(self, runner: BlobRunner) -> None:
        self._runner, graph = runner, runner.params.engine.graph
        self.blobs, self.params = runner.blobs, OrderedDict(runner.params.by_layer)
        # These three and the methods `_forward` and `_backward` are pycaffe's, and scripts use them.
        self._blob_names, self._blobs = list(self.blobs), list(self.blobs.values())
        self._layer_names = [node.name for node in graph.nodes]
        self.layers = [self._layer(node.name, node.layer.type) for node in graph.nodes]
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.top_names = OrderedDict((node.name, [*map(runner.name, node.tops)]) for node in graph.nodes)
        self.bottom_names = OrderedDict((node.name, [*map(runner.name, node.bottoms)]) for node in graph.nodes)
        self.blob_loss_weights = OrderedDict.fromkeys(self.blobs, 0.0)
        self.blob_loss_weights.update({runner.name(top): weight for top, weight in runner.weights.items()})
        self.inputs, self.outputs = list(graph.required_inputs), list(runner.outputs)

    def _layer(self, name: str, kind: str) -> Any:
        if name in self._runner.instances:
            return self._runner.instances[name].layer
        layer = Layer()
        layer.type, layer.blobs = kind, self.params.get(name, BlobList())
        return layer

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            refuse("Net", name, dir(self))

    def forward(
        self, /, blobs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **inputs: Any
    ) -> Arrays:
        """Returns the data of the outputs, or of the tops of `end`, and of `blobs`. Later calls overwrite it."""
        span = self._span(start, end)
        wanted = self._returned(self.outputs if end is None else self.top_names[end], end, blobs)
        self._fill("data", inputs, self.inputs, "input")
        self._forward(*span)
        return {name: self.blobs[name].data for name in wanted}

    def backward(
        self, /, diffs: Iterable[str] | None = None, start: str | None = None, end: str | None = None, **outputs: Any
    ) -> Arrays:
        """From `start` down to `end`. Returns the diffs of the inputs, or of the bottoms of `end`, and of `diffs`."""
        first, last = self._span(end, start)
        wanted = self._returned(self.inputs if end is None else self.bottom_names[end], end, diffs)
        self._fill("diff", outputs, self.outputs, "output")
        self._backward(last, first)
        return {name: self.blobs[name].diff for name in wanted}

    def _forward(self, start: int, end: int) -> float:
        return self._runner.forward(start, end)

    def _backward(self, start: int, end: int) -> None:
        self._runner.backward(end, start)

    def _span(self, lower: str | None, upper: str | None) -> tuple[int, int]:
        names = self._layer_names
        for name in (lower, upper):
            if name is not None and name not in names:
                raise RunError(f'The net has no layer "{name}".{suggest(name, names)} start and end name layers.')
        first, last = 0 if lower is None else names.index(lower), names.index(names[-1] if upper is None else upper)
        if first > last:
            raise RunError(f'Layer "{lower}" comes after "{upper}". Swap start and end.')
        return first, last

    def _returned(self, usual: Sequence[str], end: str | None, more: Iterable[str] | None) -> list[str]:
        # Caffe 1.0 returns the blob that is named like the layer, and later versions return its tops or bottoms.
        names = [*usual, *([end] if end is not None and end in self.blobs else []), *(name_list(more) or ())]
        for name in names:
            if name not in self.blobs:
                raise RunError(f'The net has no blob "{name}".{suggest(name, self.blobs)}')
        return names

    def _fill(self, part: str, arrays: Mapping[str, Any], allowed: Sequence[str], role: str) -> None:
        for name, values in arrays.items():
            _require_among(name, allowed, role)
            target, shape = getattr(self.blobs[name], part), np.shape(values)
            try:
                if target.ndim and shape[:1] != target.shape[:1]:
                    raise ValueError("the batch sizes differ")
                target[...] = values
            except ValueError as error:
                remedy = f' For another shape, call net.blobs["{name}"].reshape first.' if role == "input" else ""
                raise RunError(f'"{name}" has the shape {target.shape}, but got {shape}: {error}.{remedy}') from None

    def forward_all(self, /, blobs: Iterable[str] | None = None, **inputs: Any) -> Arrays:
        """Forward over any number of rows, in batches of the inputs' size."""
        batches = self._batches(inputs, self.inputs, "input")
        return _joined([_rows(self.forward(blobs, **batch), *sizes) for batch, *sizes in batches])

    def forward_backward_all(
        self, /, blobs: Iterable[str] | None = None, diffs: Iterable[str] | None = None, **arrays: Any
    ) -> tuple[Arrays, Arrays]:
        """The same with a backward after each forward. `arrays` has the inputs' data and the outputs' diffs."""
        values, gradients = [], []
        for batch, size, count in self._batches(arrays, self.inputs + self.outputs, "input or output"):
            inputs = {name: batch.pop(name) for name in self.inputs if name in batch}
            values.append(_rows(self.forward(blobs, **inputs), size, count))
            gradients.append(_rows(self.backward(diffs, **batch), size, count))
        return _joined(values), _joined(gradients)

    def _batches(
        self, arrays: Mapping[str, Any], allowed: Sequence[str], role: str
    ) -> Iterator[tuple[dict[str, Any], int, int]]:
        """The batches, each with its size and how many of its rows are not padding."""
        for name in arrays:
            _require_among(name, allowed, role)
        lengths = {name: len(values) for name, values in arrays.items()}
        if len(set(lengths.values())) != 1 or not (total := max(lengths.values())):
            raise RunError(f"Give each {role} the same number of rows, at least one, and not {lengths}.")
        size = self.blobs[next(name for name in allowed if name in arrays)].num
        for start in range(0, total, size):
            count = min(size, total - start)
            parts = {name: np.asarray(values[start : start + size]) for name, values in arrays.items()}
            padded = {
                name: np.pad(part, [(0, size - count)] + [(0, 0)] * (part.ndim - 1)) for name, part in parts.items()
            }
            yield padded, size, count

    def reshape(self) -> None:
        """Give all blobs the shapes that follow from the inputs', as forward does anyway."""
        self._runner.reshape()

    def set_input_arrays(self, data: Any, labels: Any) -> None:
        """For the MemoryData layer, which sees later changes to the arrays."""
        set_arrays(self._runner.net, self._runner.scope, data, labels, copy=False)

    def clear_param_diffs(self) -> None:
        self._runner.zero_param_diffs()

    def copy_from(self, path: Readable) -> None:
        """The layers that the file lacks keep their parameters, with a warning."""
        if absent := self._runner.params.load(source := as_source(path)):
            warnings.warn(f"{source} has no weights for the layers {absent}, which stay as they are.", stacklevel=2)

    load_hdf5 = copy_from

    def save(self, path: FilePath) -> None:
        self._runner.params.save(path, hdf5=False)

    def save_hdf5(self, path: FilePath) -> None:
        self._runner.params.save(path, hdf5=True)

    def share_with(self, other: Net) -> None:
        """Use the other net's parameters, and not copies of them, for the layers of the same names."""
        if not isinstance(other, Net):
            raise RunError(f"share_with takes a Net, such as solver.net, not a {type(other).__name__}.")
        self._runner.params.share(other._runner.params)


def net_around(runner: BlobRunner) -> Net:
    """The face of a solver's net, which has no file of its own."""
    net = Net.__new__(Net)
    net._open(runner)  # noqa: SLF001  # a second constructor, which pycaffe's interface has no room for
    return net


def _named(arguments: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    names = ["phase", "level", "stages", "weights"]
    is_older = bool(arguments) and isinstance(arguments[0], str | os.PathLike | bytes | io.IOBase)
    given = dict(zip(["weights", "phase"] if is_older else names, arguments, strict=False))
    is_whole = len(given) == len(arguments) and options.keys() <= {*names} - {*given}
    if not is_whole or (given := given | dict(options)).get("phase") not in (TRAIN, TEST):
        raise DefinitionError(
            "Call Net(prototxt, phase, level=0, stages=None, weights=None) or Net(prototxt, weights, phase), where the "
            f"phase is caffe.TRAIN or caffe.TEST. After the prototxt, it got {reprlib.repr([*arguments])} and "
            f"{reprlib.repr(dict(options))}."
        )
    return given


def _require_among(name: str, allowed: Sequence[str], role: str) -> None:
    if name not in allowed:
        raise RunError(f'"{name}" is no {role} of the net; those are {allowed}. Reach other blobs through net.blobs.')


def _rows(arrays: Arrays, size: int, count: int) -> Arrays:
    """Copies, without the rows of padding. A scalar, such as a loss, is one row for the batch."""
    return {
        name: np.array(array[:count] if array.shape[:1] == (size,) else array, ndmin=1)
        for name, array in arrays.items()
    }


def _joined(batches: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
