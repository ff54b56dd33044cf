"""A definition with its layers wired and its shapes inferred: what the runtime builds its ops from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from torchdag.errors import RunError, suggest
from torchdag.graph.node import Node
from torchdag.graph.parameters import Parameter, Slot, Use
from torchdag.layers import Shape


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
    assumed_inputs: tuple[str, ...] = ()  # those that were declared without a real shape; see open_inputs.py

    @cached_property
    def parameters(self) -> list[Parameter]:
        return list(dict.fromkeys(self.slots.values()))

    @cached_property
    def holders(self) -> dict[str, tuple[Node, Sequence[Use]]]:
        """The layers that parameters go by the names of, those inside loops too."""
        holders: dict[str, tuple[Node, Sequence[Use]]] = {}
        for node in self.nodes:
            uses = self.uses[node.name]
            if node.step is not None and not getattr(node.layer, "owns_params", False):
                holders.update(node.step.graph.holders)
            elif node.inside is not None:  # its parameters go by the names of a torch model's modules
                for name in dict.fromkeys(use.slot[0] for use in uses):
                    holders[name] = node, [use for use in uses if use.slot[0] == name]
            elif uses:
                holders[node.name] = node, uses
        return holders

    @cached_property
    def dynamic_nodes(self) -> list[Node]:
        """The layers that run in Python between plans, each with a cursor in the scope."""
        return [node for node in self.nodes if node.layer.dynamic]

    @cached_property
    def required_inputs(self) -> dict[str, str]:
        """The inputs that are not zeros when they are left out."""
        required = {top for node in self.nodes if node.is_input for top in node.tops}
        return {name: value for name, value in self.inputs.items() if value in required}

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
            if any(node.inside is not None and name in node.inside.graph.shapes for node in self.nodes):
                raise RunError(f'"{name}" lies inside torch code. To make it a blob, have that code return it.')
            hint = (
                suggest(name, self.blobs) or f" Its inputs are {list(self.inputs)}, its outputs {list(self.outputs)}."
            )
            raise RunError(f'The net has no blob "{name}".{hint}')
        return name
