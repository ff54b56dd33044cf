"""Forward and backward over a range of layers, between blobs that keep their values as Caffe's do.

The engine gives each top a new value and forgets it with the next run. Here a blob follows the value that Caffe would
have left in its memory: the last one that forward wrote, and the diff of the first one that backward reached.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from torchdag.caffe.blobs import ArrayBlob, Memory
from torchdag.caffe.param_blobs import ParamBlobs, in_step
from torchdag.caffe.python_layer import Python
from torchdag.data import DummyData
from torchdag.errors import RunError
from torchdag.graph.backward import default_parameters, diff_flow, index_readers, passes_gradient
from torchdag.graph.build import Assembler
from torchdag.graph.cut import loss_weights, whole
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.graph.ranges import find_range, is_inserted
from torchdag.layers import Input
from torchdag.net import Net, engine_of
from torchdag.runtime import refs
from torchdag.runtime.engine import Engine
from torchdag.runtime.requests.backward import Backward
from torchdag.runtime.requests.forward import Forward, forward_range
from torchdag.scope import Scope, state_of

UNNAMED = "(automatic)"  # Caffe's name for the top that it adds to a loss layer


class BlobRunner:
    """The inside of a pycaffe Net. Layers go by their positions, and a range includes both of its ends."""

    def __init__(self, net: Net, scope: Scope) -> None:
        self.net, self.scope, self._state = net, scope, state_of(scope)
        net.init(scope, self._state.shared.random.seed)
        plain = engine_of(net).graph
        self.instances = {
            node.name: node.layer.instance(net.cursor(scope, node.name), scope.dtype)
            for node in plain.nodes
            if isinstance(node.layer, Python)
        }
        self.params = ParamBlobs(net, scope, self.instances)
        constants = _constants(plain)
        self._graph = graph = _as_in_caffe(plain, constants)
        self._engine = Engine(graph, engine_of(net).definition)
        self.weights = loss_weights(graph)
        self.blobs: OrderedDict[str, ArrayBlob] = OrderedDict()
        self._blob_of: dict[str, ArrayBlob] = {}  # by value
        self._views: set[str] = set()  # the tops of Splits, whose data is their bottom's
        for node in graph.nodes:
            for top in node.tops:
                blob = self._blob_of[top] = self.blobs.setdefault(self.name(top), ArrayBlob())
                blob.diffs = Memory(fill=self.weights.get(top, 0.0))
                if is_inserted(plain, node) and self.name(node.bottoms[0]) == node.bottoms[0]:
                    blob.values = self._blob_of[node.bottoms[0]].values
                    self._views.add(top)
                else:
                    blob.values = Memory(graph.shapes[top], fill=constants.get(top, 0.0))
        unread = set(graph.shapes).difference(*(node.bottoms for node in graph.nodes))
        self.outputs = sorted({*map(self.name, unread)} - {UNNAMED})

    def name(self, value: str) -> str:
        return self._graph.blob_names.get(value, UNNAMED)

    def zero_param_diffs(self) -> None:
        with in_step(self.params.copies):
            self.net.zero_diffs(self.scope)

    def forward(self, first: int = 0, last: int = sys.maxsize) -> float:
        """Run the layers, and return their loss."""
        graph, scope = self._graph, self._state
        nodes = [node for node in graph.nodes[first : last + 1] if not node.is_input]
        if not nodes:
            return 0.0
        is_whole = first == 0 and last >= len(graph.nodes) - 1
        tops = [top for node in nodes for top in node.tops]
        entering = list(graph.required_inputs.values()) if is_whole else _entering(nodes)
        fed = {value: self._blob_of[value].values for value in entering}
        written = {self._blob_of[top].values: top for top in tops if top not in self._views}
        for memory in written.keys() - fed.values():
            memory.release()  # so that the new run can have the memory of the last
        feeds = {value: memory.tensor() for value, memory in fed.items()}
        with in_step(self.params.read_by_engine), scope.claim():
            if is_whole:
                self._engine.run(Forward(None, keep=True), scope, feeds)
            else:
                for memory in fed.values():
                    memory.write_back()  # the backward of an earlier layer may read its top
                layers = find_range(graph, nodes[0].name, nodes[-1].name)
                forward_range(self._engine, scope, layers, feeds, (), keep=True, reconnect=True)
        values = self._engine.last_run(scope, "forward").values
        for memory, top in written.items():
            if values.has(refs.blob(top)):
                memory.follow(partial(values.value, refs.blob(top)))
        return sum(
            self.weights[top] * self._blob_of[top].values.tensor().sum().item() for top in tops if top in self.weights
        )

    def backward(self, first: int = 0, last: int = sys.maxsize) -> None:
        graph, scope = self._graph, self._state
        if (run := scope.runs.get(self._engine.key)) is None or (cut := run.values.kept.cut) is None:
            raise RunError("backward needs a forward of this net first.")
        in_range = [node for node in graph.nodes[first : last + 1] if not node.is_input]
        ran = {node.name for node in cut.nodes}
        nodes = [node for node in in_range if node.name in ran]
        seeds = self._seeds(in_range, ran)

        reached: dict[Memory, str] = {}
        for node in reversed(nodes):
            reached.update((self._blob_of[value].diffs, value) for value in node.bottoms if value in self._wanted)
        for memory in reached:
            memory.release()
        given, diffs = dict[str, Tensor](), None
        if seeds or any(any(node.loss_weights) for node in nodes):
            # The engine keeps the diffs of blobs between layers. Others have to be asked for.
            inner = {top for node in nodes if node.bottoms for top in node.tops if self.name(top) == top}
            wrt = [value for value in reached.values() if value not in inner]
            wrt = [value for value in wrt if value not in self._labels or passes_gradient(nodes, value)]
            request = Backward(tuple(wrt), nodes[-1].name, nodes[0].name)
            with in_step(self.params.read_by_engine), scope.claim():
                given, diffs = self._engine.run(request, scope, seeds, earlier=run.values)
        for memory, value in reached.items():
            if value in given:
                memory.follow(partial(given.__getitem__, value))
            elif diffs is not None and diffs.has(refs.diff(value)):
                memory.follow(partial(diffs.value, refs.diff(value)))
            elif not memory.is_blank:
                memory.array().fill(0)

    def _seeds(self, nodes: Sequence[Node], ran: set[str]) -> dict[str, Tensor]:
        """What is in the diffs that none of these layers overwrites, beyond the loss weights that the engine adds."""
        read = {bottom for node in nodes for bottom in node.bottoms}
        seeds = {}
        for node in nodes:
            for top in node.tops:
                if top in read or top not in self._wanted:
                    continue
                blob, weight = self._blob_of[top], self.weights.get(top, 0.0)
                if not blob.diffs.is_blank and not (memory := blob.shaped_diffs()).is_blank:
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

    def reshape(self) -> None:
        assembler = Assembler(self._engine.definition)
        for node in self._graph.nodes:
            bottoms, instance = [self._blob_of[bottom].shape for bottom in node.bottoms], self.instances.get(node.name)
            if not bottoms and instance is None:
                continue
            tops = instance.reshape(bottoms) if instance else assembler.settle(node, bottoms)[1]
            for top, shape in zip(node.tops, tops, strict=True):
                self._blob_of[top].reshape(*shape)


def _constants(graph: Graph) -> dict[str, float]:
    """The constant tops of DummyData. Caffe fills them only once, so scripts use them as inputs."""
    constants = {}
    for node in graph.nodes:
        if isinstance(node.layer, DummyData):
            fillers = node.layer.fillers(len(node.tops))
            if all(filler.type == "constant" for filler in fillers):
                constants.update({top: filler.value for top, filler in zip(node.tops, fillers, strict=True)})
    return constants


def _as_in_caffe(graph: Graph, constants: Mapping[str, float]) -> Graph:
    """The graph with the constants as inputs, and with Splits as layers like any other, where a range may start."""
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
