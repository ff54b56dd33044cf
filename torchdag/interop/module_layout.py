"""What a module holds of a net: its two phases, and the parameters that its outputs need, under torch's names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchdag.errors import Error, RunError
from torchdag.graph.graph import Graph
from torchdag.graph.parameters import Parameter, Slot
from torchdag.layers import Shape
from torchdag.net import Net, engine_of, graph_of
from torchdag.runtime import refs
from torchdag.scope import Scope, state_of
from torchdag.state_dicts import needed_parameters, param_name


class Entry(NamedTuple):
    """One of a module's parameters or buffers."""

    slot: Slot
    name: str  # within its layer
    shape: Shape
    learned: bool
    trains: bool  # at first
    follows_scope: bool  # its layer names no device


class Phase(NamedTuple):
    """A module's net in one phase. Pickled modules hold this class and its neighbours, under these names."""

    net: Net
    outputs: tuple[str, ...]  # those of the module's that it has
    positions: Mapping[Slot, int]  # of its parameters, among the entries
    statistics: tuple[Slot, ...]
    frozen: frozenset[Slot]


class Layout(NamedTuple):
    phases: dict[str, Phase]
    refusals: dict[str, str]  # why a phase cannot run
    entries: list[Entry]
    inputs: tuple[str, ...]
    blobs: frozenset[str]  # of both phases


def lay_out(net: Net, scope: Scope, outputs: Sequence[str]) -> Layout:
    """Find what a module for these outputs holds. This creates the parameters that the scope cannot see yet."""
    # A CUDA graph has fixed addresses, and each backward has new gradients.
    if engine_of(net).definition.executor == "cuda_graph":
        net = net.with_state(executor="simple")
    net.init(scope)
    nets, refusals = {net.phase: net}, {}
    other = "test" if net.phase == "train" else "train"
    try:
        twin = net.with_state(phase=other)
        twin.init(scope)
        nets[other] = twin
    except Error as error:  # the test data may be missing, say, which need not stop training
        refusals[other] = f"The net cannot run in the {other} phase, which train() or eval() has chosen: {error}"
    blobs = frozenset(name for it in nets.values() for name in graph_of(it).shapes)
    for name in outputs:
        if not isinstance(name, str) or name not in blobs:
            graph_of(net).value(name)  # which raises
    if not outputs:
        raise RunError(f"A module needs an output. Name some of the blobs {graph_of(net).blobs} in outputs=[...].")

    phases, entries, places = {}, list[Entry](), dict[object, int]()
    for phase in sorted(nets, reverse=True):  # training first, so that keys do not depend on the phase that was given
        graph, binding = graph_of(nets[phase]), engine_of(nets[phase]).bind(state_of(scope))
        if not (present := tuple(dict.fromkeys(name for name in outputs if name in graph.shapes))):
            refusals[phase] = (
                f"In the {phase} phase the net has none of the module's outputs, {list(outputs)}. "
                f"Give as_module outputs=[...] with some of {list(graph.outputs)}."
            )
            continue
        positions, frozen = {}, frozenset(ref.subject for ref in binding.frozen)
        for parameter in needed_parameters(graph, present):
            positions[parameter.slot] = places.setdefault(binding.blobs[parameter].place, len(entries))
            if positions[parameter.slot] == len(entries):
                entries.append(_entry(graph, parameter, frozen=parameter.slot in frozen))
        statistics = tuple(slot for slot, position in positions.items() if not entries[position].learned)
        phases[phase] = Phase(nets[phase], present, positions, statistics, frozen)
    inputs = tuple(dict.fromkeys(name for it in nets.values() for name in it.inputs))
    return Layout(phases, refusals, entries, inputs, blobs)


def upgraded(layout: Layout) -> Layout:
    """A pickled layout in today's form. Release 0.1 named each parameter by the text of its reference."""
    phases = {}
    for name, phase in layout.phases.items():
        slots: dict[object, Slot] = {
            key: slot for slot in graph_of(phase.net).slots for key in (slot, str(refs.param(slot)))
        }
        phases[name] = phase._replace(
            positions={slots[key]: position for key, position in phase.positions.items()},
            statistics=tuple(slots[key] for key in phase.statistics),
            frozen=frozenset(slots[key] for key in phase.frozen),
        )
    return layout._replace(phases=phases)


def _entry(graph: Graph, parameter: Parameter, *, frozen: bool) -> Entry:
    node, uses = graph.holders[parameter.slot[0]]
    name, trains = param_name(node, parameter.slot, len(uses)), bool(parameter.lr_mult) and not frozen
    return Entry(parameter.slot, name, parameter.shape, parameter.learned, trains, parameter.uses[0].device is None)
