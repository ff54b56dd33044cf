"""Forward and backward over a range of layers, between blobs that keep their values as Caffe's do.

The engine gives each top a new value and forgets it with the next run. Here a blob follows the value that Caffe would
have left in its memory: the last one that forward wrote, and the diff of the first one that backward reached.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from torchdag.data import DummyData
from torchdag.errors import RunError
from torchdag.graph.backward import default_parameters, diff_flow, index_readers, passes_gradient
from torchdag.graph.build import Assembler
from torchdag.graph.cut import loss_weights, whole
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.graph.ranges import is_inserted
from torchdag.interop.array_blobs import ArrayBlob, Memory
from torchdag.interop.python_layer import Instance, Python
from torchdag.layers import Input
from torchdag.net import Net
from torchdag.runtime.ops import op as names
from torchdag.runtime.results import Run
from torchdag.runtime.runner import Runner
from torchdag.scope import Scope

UNNAMED = "(automatic)"  # Caffe's name for the top that it adds to a loss layer


class Passes:
    def __init__(self, net: Net, scope: Scope) -> None:
        self._scope, self._definition = scope, net._definition
        constants = _constants(net._graph)
        self._graph = graph = _as_in_caffe(net._graph, constants)
        self._runner = Runner(graph, net._definition)
        self.weights = loss_weights(graph)
        self.blobs: OrderedDict[str, ArrayBlob] = OrderedDict()
        self._blob_of: dict[str, ArrayBlob] = {}  # by value
        self._views: set[str] = set()  # the tops of Splits, whose data is their bottom's
        for node in graph.nodes:
            for top in node.tops:
                blob = self._blob_of[top] = self.blobs.setdefault(self.name(top), ArrayBlob())
                blob._diffs = Memory(fill=self.weights.get(top, 0.0))
                if is_inserted(net._graph, node) and self.name(node.bottoms[0]) == node.bottoms[0]:
                    blob._values = self._blob_of[node.bottoms[0]]._values
                    self._views.add(top)
                else:
                    blob._values = Memory(graph.shapes[top], fill=constants.get(top, 0.0))

    def name(self, value: str) -> str:
        return self._graph.blob_names.get(value, UNNAMED)

    def forward(self, first: int, last: int) -> float:
        """Returns the loss of these layers."""
        graph, scope = self._graph, self._scope
        nodes = [node for node in graph.nodes[first : last + 1] if not node.is_input]
        if not nodes:
            return 0.0
        is_whole = (first, last) == (0, len(graph.nodes) - 1)
        tops = [top for node in nodes for top in node.tops]
        entering = list(graph.required_inputs.values()) if is_whole else _entering(nodes)
        fed = {value: self._blob_of[value]._values for value in entering}
        written = {self._blob_of[top]._values: top for top in tops if top not in self._views}
        for memory in written.keys() - fed.values():
            memory.release()  # so that the new run can have the memory of the last
        feeds = {value: memory.tensor() for value, memory in fed.items()}
        if is_whole:
            self._runner.forward(scope, feeds, None, True)
        else:
            for memory in fed.values():
                memory.write_back()  # the backward of an earlier layer may read its top
            self._runner.forward_stretch(scope, feeds, (), True, (nodes[0].name, nodes[-1].name))
        run = self._runner.last_run(scope, "forward")
        if not is_whole:
            _reconnect(run)
        for memory, top in written.items():
            if top in run.values.plan.kept:
                memory.follow(partial(run.values.tensor, top))
        return sum(
            self.weights[top] * self._blob_of[top]._values.tensor().sum().item() for top in tops if top in self.weights
        )

    def backward(self, first: int, last: int) -> None:
        graph, scope = self._graph, self._scope
        if (run := scope._runs.get(self._runner.key)) is None:
            raise RunError("backward needs a forward of this net first.")
        assert isinstance(run, Run) and run.cut is not None
        in_range = [node for node in graph.nodes[first : last + 1] if not node.is_input]
        ran = {node.name for node in run.cut.nodes}
        nodes = [node for node in in_range if node.name in ran]
        seeds = self._seeds(in_range, ran)

        reached: dict[Memory, str] = {}
        for value in (value for node in reversed(nodes) for value in node.bottoms if value in self._wanted):
            reached[self._blob_of[value]._diffs] = value
        for memory in reached:
            memory.release()
        given: dict[str, Tensor] = {}
        if seeds or any(any(node.loss_weights) for node in nodes):
            # The engine keeps the diffs of blobs between layers. Others have to be asked for.
            inner = {top for node in nodes if node.bottoms for top in node.tops if self.name(top) == top}
            wrt = [value for value in reached.values() if value not in inner]
            wrt = [value for value in wrt if value not in self._labels or passes_gradient(nodes, value)]
            given = self._runner.backward(scope, seeds, wrt, (nodes[-1].name, nodes[0].name))
            diffs = run.diffs
        else:
            diffs = None
        for memory, value in reached.items():
            if value in given:
                memory.follow(partial(given.__getitem__, value))
            elif diffs is not None and names.diff(value) in diffs.plan.kept:
                memory.follow(partial(diffs.tensor, names.diff(value)))
            elif not memory.is_blank:
                memory.array().fill(0)

    def _seeds(self, nodes: Sequence[Node], ran: set[str]) -> dict[str, Tensor]:
        """What is in the diffs that none of these layers overwrites, beyond the loss weights that the engine adds."""
        read = {bottom for node in nodes for bottom in node.bottoms}
        seeds = {}
        for node in nodes:
            for top in (top for top in node.tops if top not in read and top in self._wanted):
                blob, weight = self._blob_of[top], self.weights.get(top, 0.0)
                if not blob._diffs.is_blank and not (memory := blob._shaped_diffs()).is_blank:
                    seeds[top] = memory.tensor() - weight if weight else memory.tensor()
                elif isinstance(node.layer, Python) and self._graph.force_backward and not weight:
                    seeds[top] = torch.zeros(blob.shape, device="cpu")  # its backward may make a gradient from nothing
                if node.name not in ran and (weight or seeds.pop(top, torch.zeros((), device="cpu")).any()):
                    raise RunError(
                        f'backward would start from the diff of "{self.name(top)}", but the last forward did not run '
                        f'its layer "{node.name}". Run forward that far, or give backward an earlier start.'
                    )
        return seeds

    @cached_property
    def _wanted(self) -> set[str]:
        """The values that get a diff: those above a parameter, and with force_backward all."""
        graph = self._graph
        sources = [top for node in graph.nodes if not node.bottoms and graph.force_backward for top in node.tops]
        return diff_flow(graph, whole(graph), (), sources, default_parameters(graph)).wanted

    @cached_property
    def _labels(self) -> set[str]:
        return set(index_readers(self._graph))

    def reshape(self, instances: Mapping[str, Instance]) -> None:
        assembler = Assembler(self._definition)
        for node in (node for node in self._graph.nodes if node.bottoms or node.name in instances):
            bottoms = [self._blob_of[bottom].shape for bottom in node.bottoms]
            instance = instances.get(node.name)
            tops = instance.reshape(bottoms) if instance else assembler.settle(node, bottoms)[1]
            for top, shape in zip(node.tops, tops, strict=True):
                self._blob_of[top].reshape(*shape)


def _constants(graph: Graph) -> dict[str, float]:
    """Caffe fills the constant tops of DummyData only once, so scripts use them as inputs."""
    constants = {}
    for node in graph.nodes:
        if isinstance(node.layer, DummyData):
            fillers = node.layer.fillers(len(node.tops))
            if all(filler.type == "constant" for filler in fillers):
                constants.update({top: filler.value for top, filler in zip(node.tops, fillers, strict=True)})
    return constants


def _as_in_caffe(graph: Graph, constants: Mapping[str, float]) -> Graph:
    """A Split whose tops have names is a layer like any other, at which a range may start or end."""
    splits = {top: top for node in graph.nodes if is_inserted(graph, node) for top in node.tops}
    return replace(
        graph,
        nodes=[replace(node, layer=Input()) if constants.keys() & node.tops else node for node in graph.nodes],
        blob_names={**graph.blob_names, **splits},
        inputs={**graph.inputs, **{graph.blob_names[top]: top for top in constants}},
    )


def _entering(nodes: Sequence[Node]) -> list[str]:
    written = {top for node in nodes for top in node.tops}
    return [value for node in nodes for value in node.bottoms if value not in written]


def _reconnect(run: Run) -> None:
    """To the engine, a fed value has no producer. In Caffe, its diff goes on to the layer that last wrote the blob."""
    assert run.cut is not None
    kept, fed = run.values.plan.kept, run.cut.fed
    produced = {
        top
        for node in run.cut.nodes
        for top, shape in zip(node.tops, kept[names.saved(node.name)].top_shapes, strict=True)
        if top in fed and kept[top].shape == shape
    }
    run.cut = replace(run.cut, fed=fed - produced)
