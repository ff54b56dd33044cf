"""unroll: make a net over sequences from a net over one frame."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torchdag.errors import DefinitionError, Error, suggest
from torchdag.graph.cut import cut_graph
from torchdag.graph.graph import Graph
from torchdag.layers import InitialState, Input, Silence, Split, Unroll
from torchdag.layers.definition import LayerDef, NetDef, Rule
from torchdag.net import Net, engine_of, graph_of
from torchdag.runtime.feeds import name_list


def unroll(
    step_net: Net,
    states: Mapping[str, str] | None = None,
    outputs: Iterable[str] | None = None,
    static: Iterable[str] = (),
    reset: str | None = None,
    mask: str | None = None,
    reverse: bool = False,
    *,
    recompute: bool = False,
) -> Net:
    """A net that runs `step_net` once for each frame, with the same parameters under the same layer names.

    `states` maps inputs of the step to the blobs that they take in the next frame. `static` inputs are the same in all
    frames, and the other inputs become sequences (T, ...). `outputs` are stacked over T; the step's losses are summed.
    A state is zeros at first unless it is fed, and its last value is the blob `<state>_final`.

    `reset` and `mask` name inputs of shape (T, batch). Where `reset` is not 0, the states are zeroed before the frame.
    Where `mask` is 0, the states hold and nothing is added to the loss. With `recompute`, backward runs the frames
    forward again, so that training memory grows with the square root of T.
    """
    if not isinstance(step_net, Net) or not isinstance(states, Mapping | None):
        raise DefinitionError('unroll takes a Net, and states as a mapping such as {"h_prev": "h"}.')
    for name, blob in (("reset", reset), ("mask", mask)):
        if not isinstance(blob, str | None):
            raise DefinitionError(
                f'{name} is the name of an input of shape (T, batch), such as "{name}", not {blob!r}.'
            )
    for name, flag in (("reverse", reverse), ("recompute", recompute)):
        if not isinstance(flag, bool):
            raise DefinitionError(f"{name} is True or False, not {flag!r}.")
    options = {"static": name_list(static), "reset": reset, "mask": mask, "reverse": reverse, "recompute": recompute}
    layers_of = partial(_layers, states=dict(states or {}), outputs=name_list(outputs), options=options)
    layers = layers_of(step_net)
    other = "test" if step_net.phase == "train" else "train"
    try:
        others = layers_of(step_net.with_state(phase=other))
    except Error:
        others = layers  # the error comes when that phase is asked for
    if others != layers:  # as when only training has labels and a loss
        layers = [
            replace(layer, include=(Rule(phase=phase),))  # type: ignore[arg-type]
            for phase, group in ((step_net.phase, layers), (other, others))
            for layer in group
        ]
    return Net(replace(engine_of(step_net).definition, layers=tuple(layers), source=""))


def _layers(
    net: Net, states: dict[str, str], outputs: tuple[str, ...] | None, options: dict[str, Any]
) -> list[LayerDef]:
    graph, name, static = graph_of(net), net.name or "loop", options["static"] or ()
    blobs = set(graph.blob_names.values())  # the tops of inserted Splits do not exist in the loop
    for kind, given, known in (("input", (*states, *static), graph.inputs), ("blob", states.values(), blobs)):
        if unknown := [blob for blob in given if blob not in known]:
            hint = suggest(unknown[0], known) or f" Its inputs are {net.inputs}, its outputs {net.outputs}."
            raise DefinitionError(f'The step net has no {kind} "{unknown[0]}".{hint}')
    finals = [f"{state}_final" for state in states.values()]
    if taken := [final for final in finals if finals.count(final) > 1 or final in graph.inputs]:
        raise DefinitionError(f'The name "{taken[0]}" is needed for the last value of one state, but is taken.')

    shapes = {blob: graph.shapes[value] for blob, value in graph.inputs.items()}
    sequences = {blob: (1, *shapes[blob]) for blob in graph.required_inputs if blob not in (*states, *static)}
    batch = next((shape[:1] for shape in (*map(shapes.get, states), *shapes.values()) if shape), ())
    sequences |= {flags: (1, *batch) for flags in (options["reset"], options["mask"]) if flags and flags not in shapes}
    inputs = sequences | {blob: shapes[blob] for blob in static}

    losses = _losses(graph)
    if outputs is None:
        outputs = tuple(blob for blob in graph.outputs if blob not in losses) or tuple(states.values())
    stacked = [blob for blob in dict.fromkeys(outputs) if blob not in finals]
    summed = [value for value in losses if value not in stacked]
    loop = Unroll(
        step=NetDef(net.name, engine_of(net).definition.layers),
        input=tuple(sequences),
        state_input=tuple(states),
        state_output=tuple(states.values()),
        output=tuple(stacked),
        summed=tuple(summed),
        **options,
    )
    tops = (*stacked, *finals, *(value.lstrip("@") for value in summed))
    weights = tuple(losses.get(value, 0.0) for value in (*stacked, *[""] * len(finals), *summed))
    silenced = tuple(final for final in finals if final not in outputs)
    return [
        LayerDef(f"{name}/inputs", Input(shape=tuple(inputs.values())), (), tuple(inputs)),
        *(_initial_state(f"{name}/{state}", state, states[state], graph, sequences) for state in states),
        LayerDef(f"{name}/unroll", loop, (*inputs, *states), tops, weights if losses else ()),
        *([LayerDef(f"{name}/finals", Silence(), silenced)] if silenced else []),
    ]


def _losses(graph: Graph) -> dict[str, float]:
    """The loss weights by value. A weight that has moved to a Split is that of its bottom."""
    return {
        top if top in graph.blob_names or node.layer.is_loss else node.bottoms[0]: weight
        for node in graph.nodes
        for top, weight in zip(node.tops, node.loss_weights, strict=True)
        if weight
    }


def _initial_state(name: str, state: str, source: str, graph: Graph, sequences: Mapping[str, Any]) -> LayerDef:
    """A first state whose batch follows a sequence's: if possible one that it needs, as labels may be left out."""
    shape = graph.shapes[graph.inputs[state]]
    nodes = cut_graph(graph, graph.inputs.values(), [source]).nodes
    read = {bottom for node in nodes for bottom in node.bottoms}
    # What an inner loop takes as a sequence has its own frames before the batch.
    inner = {
        bottom
        for node in graph.nodes
        if node.step is not None
        for bottom, inlet in zip(node.bottoms, node.step.inlets, strict=True)
        if inlet.kind == "sequence"
    }
    inner.update(node.bottoms[0] for node in graph.nodes if isinstance(node.layer, Split) and inner & set(node.tops))
    axes = {blob: 2 if graph.inputs.get(blob) in inner else 1 for blob in sequences}
    alike = [blob for blob, axis in axes.items() if shape and sequences[blob][axis : axis + 1] == shape[:1]]
    alike.sort(key=lambda blob: graph.inputs.get(blob) not in read)
    return LayerDef(
        name, InitialState(shape=shape, batch_axis=axes[alike[0]] if alike else 1), tuple(alike[:1]), (state,)
    )
