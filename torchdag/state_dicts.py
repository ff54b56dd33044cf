"""A net's parameters under the keys of a torch module's `state_dict`."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.blobs import ParamBlob
from torchdag.dense import dense, plain_tensors
from torchdag.errors import RunError
from torchdag.graph.cut import cut_graph
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.graph.parameters import Parameter, Slot
from torchdag.layers import BN, LSTM, RNN, BatchNorm, Bias, LayerNorm, Lstm, Scale, Shape
from torchdag.layers.base import Layer, is_built_in
from torchdag.layers.composite import Composite, Holding
from torchdag.runtime.params import Binding, create_params, find_param, seen_params
from torchdag.runtime.state import ScopeState
from torchdag.unnamed import renumbered

# Those of the module from `as_module`. No layer's key may be one of them.
_MODULE_ATTRIBUTES = {
    *torch.nn.Module.__annotations__,
    *("copy_to", "inputs", "outputs"),
    *("_data", "_feeds", "_keys", "_layout", "_leader", "_like", "_scope_for", "_scopes", "_tensors"),
}


class Entry(NamedTuple):
    """What one key stands for. Several keys may share a slot."""

    slot: Slot
    dtype: torch.dtype | None = None  # what the values are converted to on their way out
    is_idle: bool = False  # no output needs it, so a state dict lacks it, as a module's does; a file has it


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def entries_of(graph: Graph, other_phase: Graph | None = None) -> dict[str, Entry]:
    """The keys of a net. A module also holds what the net's outputs need in the other phase."""
    graphs = [graph] if other_phase is None else [graph, other_phase]
    graphs.sort(key=lambda it: not any(node.training for node in it.nodes))  # the first to have a parameter names it
    outputs = {it: [name for name in graph.outputs if name in it.shapes] for it in graphs}
    needed = [(it, parameter, False) for it in graphs for parameter in needed_parameters(it, outputs[it])]
    named: dict[Slot, tuple[str, bool]] = {}
    traced = [holding for it in graphs for holding in _holdings(it)]  # these keep their torch model's keys
    covered = {holding.slot for holding in traced}
    for owner, parameter, is_idle in (*needed, *((graph, parameter, True) for parameter in graph.parameters)):
        slots = [use.slot for use in parameter.uses]
        if covered.isdisjoint(slots):
            node, uses = owner.holders[parameter.slot[0]]
            named[parameter.slot] = param_name(node, parameter.slot, len(uses)), is_idle
        covered.update(slots)
    reserved = _MODULE_ATTRIBUTES.union(dir(torch.nn.Module))  # importing torch's compiler adds to those
    keys = layer_keys([layer for layer, _ in named], reserved)
    entries = {f"{keys[slot[0]]}.{name}": Entry(slot, None, is_idle) for slot, (name, is_idle) in named.items()}
    return entries | {key: Entry(holding.slot, holding.dtype) for holding in traced for key in holding.keys}


def _holdings(graph: Graph) -> list[Holding]:
    nodes = dict.fromkeys(node for node, _ in graph.holders.values())
    return [holding for node in nodes if isinstance(node.layer, Composite) for holding in node.layer.holdings()]


def read_state(
    graphs: Sequence[Graph], entries: Mapping[str, Entry], scope: ScopeState, *, idle: bool = False
) -> dict[str, Tensor]:
    """Copies of the parameters. `graphs` are the net's, and then that of its other phase if that differs."""
    with scope.shared.lock, plain_tensors():
        Binding(graphs[:1], scope)  # which raises if the net has not been given its parameters
        blobs = _with_other_phase(graphs, entries, scope)
        return {
            key: blobs[entry.slot].data.to(entry.dtype or blobs[entry.slot].data.dtype, copy=True)
            for key, entry in entries.items()
            if idle or not entry.is_idle
        }


def write_state(
    graphs: Sequence[Graph], entries: Mapping[str, Entry], scope: ScopeState, state: Any, strict: bool
) -> IncompatibleKeys:
    if not isinstance(state, Mapping):
        raise RunError(
            f"A state dict maps keys to tensors, but this is a {type(state).__name__}. Give model.state_dict(), or "
            "read a file with net.load_weights(scope, path)."
        )
    shapes = shapes_of(graphs, entries)
    state = under_own_keys(state, shapes, strict)
    with plain_tensors():
        # Copies, since a module's tensors may be the very memory that is about to be overwritten.
        values = {key: dense(f'"{key}"', state[key]).clone() for key in entries if key in state}
    missing = [key for key, entry in entries.items() if key not in state and not entry.is_idle]
    unexpected = [key for key in state if key not in entries]
    problems = [
        f'"{key}" has the shape {tuple(value.shape)}, but the net needs {shapes[key]}'
        for key, value in values.items()
        if value.shape != shapes[key]
    ]
    hint = "To keep the net's own values for such keys, take them out and pass strict=False."
    if strict and (missing or unexpected):
        hint = hint if problems else "To load the keys that match, pass strict=False."
        kinds = {"missing": missing, "unexpected": unexpected}
        problems += [f"{kind} keys: {some_keys(keys)}" for kind, keys in kinds.items() if keys]
    if problems:
        raise RunError("\n  ".join(["The state dict does not fit the net:", *problems]) + f"\n{hint}")

    with scope.shared.lock, plain_tensors():
        given = {entries[key].slot for key in values}
        for graph in graphs[1:]:
            for parameter in graph.parameters:
                find_param(parameter, scope)  # a clash with another net must raise before the first change
        unfilled = {parameter for slot, parameter in graphs[0].slots.items() if slot in given}
        create_params(graphs[0], scope, 0, unfilled)
        blobs = _with_other_phase(graphs, entries, scope)
        for key, value in values.items():
            blobs[entries[key].slot].load(value)
        scope.shared.writes.note(blobs[entries[key].slot].data for key in values)
    return IncompatibleKeys(missing, unexpected)


def _with_other_phase(
    graphs: Sequence[Graph], entries: Mapping[str, Entry], scope: ScopeState
) -> dict[Slot, ParamBlob]:
    """The scope's parameters, after creating any that only the other phase has, as `as_module` does."""
    if any(scope.find_param(entry.slot) is None for entry in entries.values()):
        for graph in graphs:
            create_params(graph, scope, 0)
    return seen_params(scope)


def under_own_keys(state: Mapping[str, Any], shapes: Mapping[str, Shape], strict: bool) -> dict[str, Any]:
    """The state, with the keys that an unnamed net had when it was saved changed to those that it has now."""
    return renumbered(state, shapes, lambda value: tuple(getattr(value, "shape", ())), strict=strict)


def shapes_of(graphs: Sequence[Graph], entries: Mapping[str, Entry]) -> dict[str, Shape]:
    return {key: _shape(graphs, entry.slot) for key, entry in entries.items()}


def _shape(graphs: Sequence[Graph], slot: Slot) -> Shape:
    uses = next(graph.slots[slot].uses for graph in graphs if slot in graph.slots)
    return next(use.param.shape for use in uses if use.slot == slot)


def some_keys(keys: Sequence[Any], most: int = 10) -> str:
    return ", ".join(f'"{key}"' for key in keys[:most]) + (f" and {len(keys) - most} more" if len(keys) > most else "")


def needed_parameters(graph: Graph, outputs: Sequence[str]) -> list[Parameter]:
    nodes = cut_graph(graph, graph.inputs.values(), outputs).nodes
    return list(dict.fromkeys(graph.slots[use.slot] for node in nodes for use in graph.uses[node.name]))


def param_name(node: Node, slot: Slot, count: int) -> str:
    """What a torch module calls one of the `count` parameters that go by one layer's name."""
    if isinstance(node.layer, Composite):
        return next(holding.name for holding in node.layer.holdings() if holding.slot == slot)
    return _param_names(node.layer, count)[slot[1]]


def _param_names(layer: Layer, count: int) -> Sequence[str]:
    if isinstance(layer, BatchNorm):
        return "mean_sum", "variance_sum", "count", "weight", "bias"
    if isinstance(layer, BN):
        return "weight", "bias", "mean", "variance"
    if isinstance(layer, Lstm):
        return "weight_x", "weight_h", "bias"
    if isinstance(layer, LSTM | RNN):
        head = ("weight_output", "bias_output") if isinstance(layer, RNN) else ()
        return "weight_x", "bias", *["weight_static"] * (count - len(head) - 3), "weight_h", *head
    if isinstance(layer, Bias) or (isinstance(layer, Scale | LayerNorm) and layer.bias_term and count == 1):
        return ("bias",)
    if is_built_in(layer) and not layer.imports_code and count <= 2:
        return "weight", "bias"
    return [f"param{index}" for index in range(count)]


def layer_keys(layers: Sequence[str], reserved: Container[str]) -> dict[str, str]:
    """The name of each layer's submodule. torch allows no dot in it, nor an attribute's name."""
    keys = {layer: layer for layer in layers if "." not in layer and layer not in reserved}
    for layer in sorted(set(layers) - keys.keys()):
        key = layer.replace(".", "_")
        while key in reserved or key in keys.values():
            key += "_"
        keys[layer] = key
    return keys
