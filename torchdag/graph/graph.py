"""A definition after all the passes: what the runtime builds its programs from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torchdag.errors import DefinitionError, RunError, suggest
from torchdag.graph.filtering import filter_layers, name_uniquely
from torchdag.graph.node import Node
from torchdag.graph.parameters import Parameter, Slot, Use, collect_uses, share_parameters
from torchdag.graph.shapes import infer_shapes
from torchdag.graph.splits import insert_splits
from torchdag.graph.wiring import wire
from torchdag.layers import Shape
from torchdag.layers.definition import NetDef


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    nodes: Sequence[Node]
    blob_names: Mapping[str, str]  # value -> the name that the definition gives it; Split tops have none
    inputs: Mapping[str, str]  # blob name -> value
    outputs: tuple[str, ...]
    shapes: Mapping[str, Shape]  # by value, for the declared input shapes
    uses: Mapping[str, Sequence[Use]]  # by node name
    slots: Mapping[Slot, Parameter]
    force_backward: bool

    @cached_property
    def parameters(self) -> list[Parameter]:
        return list(dict.fromkeys(self.slots.values()))

    @cached_property
    def blobs(self) -> list[str]:
        """The values that a user can name: each blob's last one, and the tops of Splits."""
        unnamed_losses = {node.tops[0] for node in self.nodes if node.layer.is_loss} - self.blob_names.keys()
        return [
            value for value in self.shapes if self.blob_names.get(value, value) == value and value not in unnamed_losses
        ]

    def value(self, name: str, *, prefer_input: bool = False) -> str:
        """The value that a blob name stands for: its last writer's, or else the net input's."""
        if not isinstance(name, str):
            raise RunError(f"Blobs go by their names, such as a Builder top's `.name`, not by {name!r}.")
        if prefer_input and name in self.inputs:
            return self.inputs[name]
        if name not in self.shapes:
            hint = (
                suggest(name, self.blobs) or f" Its inputs are {list(self.inputs)}, its outputs {list(self.outputs)}."
            )
            raise RunError(f'The net has no blob "{name}".{hint}')
        return name


def build_graph(net: NetDef) -> Graph:
    try:
        layers = name_uniquely(filter_layers(net.layers, net.state))
        nodes, blob_names = wire(layers, net)
        outputs = _outputs(nodes, blob_names)
        nodes = insert_splits(nodes, blob_names)
        shapes, params = infer_shapes(nodes)
        uses = {node.name: collect_uses(node, params[node.name]) for node in nodes}
        slots = share_parameters(uses)
    except DefinitionError as error:
        raise DefinitionError(f"{net.source}: {error}" if net.source else str(error)) from None
    inputs = {blob_names[top]: top for node in nodes if node.is_input for top in node.tops}
    return Graph(net.name, nodes, blob_names, inputs, outputs, shapes, uses, slots, net.force_backward)


def _outputs(nodes: Sequence[Node], blob_names: Mapping[str, str]) -> tuple[str, ...]:
    """The blobs that no layer reads, and those with a loss weight."""
    read = {bottom for node in nodes for bottom in node.bottoms}
    return tuple(
        top
        for node in nodes
        for top, weight in zip(node.tops, node.loss_weights, strict=True)
        if blob_names.get(top) == top and (weight or top not in read)
    )
