"""The step of a looping layer: a graph over one frame, and how the layer's bottoms and tops attach to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torchdag import limits
from torchdag.errors import suggest
from torchdag.graph.backward import index_readers, passes_gradient
from torchdag.graph.filtering import filter_layers, name_uniquely
from torchdag.graph.graph import Graph
from torchdag.graph.masking import Wiring, apply_mask, apply_reset
from torchdag.graph.node import Inlet, Node, Outlet, Step
from torchdag.graph.parameters import Use, collect_uses
from torchdag.graph.shapes import frame_count, outlet_shape
from torchdag.graph.wiring import wire
from torchdag.layers import InitialState, Input, Shape, Unroll
from torchdag.layers.base import require
from torchdag.layers.definition import State
from torchdag.layers.looping import Looping

Assemble = Callable[[Sequence[Node], Mapping[str, str]], Graph]


def build_step(
    node: Node, layer: Looping, bottoms: Sequence[Shape], state: State, assemble: Assemble
) -> tuple[Step, list[Shape], list[Use]]:
    """The step, the shapes of the layer's tops, and its parameters."""
    loop = layer.loop(bottoms, len(node.tops))
    count = frame_count(bottoms[: len(loop.input)])
    frames = [*(shape[1:] for shape in bottoms[: len(loop.input)]), *bottoms[len(loop.input) :]]
    frames += layer.remembered(bottoms)
    wiring = _wire(node, layer, loop, state)

    def graph_of(wiring: Wiring) -> Graph:
        inputs = Node("inputs()", Input(shape=tuple(frames)), (), tuple(wiring.inputs), (0.0,) * len(frames), ())
        return assemble([inputs, *wiring.nodes], wiring.blob_names)

    graph = graph_of(wiring)
    for earlier, later in wiring.states.items():
        before, after = graph.shapes[earlier], graph.shapes[later]
        require(before == after, f'the state "{earlier}" has the shape {before}, but "{later}" has {after}.')
    masking = None
    reset, mask = (name and wiring.inputs[loop.input.index(name)] for name in (loop.reset, loop.mask))
    if mask:
        masking = apply_mask(wiring, mask, reset, len(loop.input), graph)
        frames += [frames[wiring.inputs.index(value)] for value, _ in masking.stand_ins.values()]
    elif reset:
        apply_reset(wiring, reset)
    if mask or reset:
        graph = graph_of(wiring)

    outlets = _outlets(loop, wiring, graph)[: len(node.tops)]
    inlets = _inlets(loop, wiring, graph)[: len(bottoms)]
    step = Step(graph, inlets, outlets, wiring.states, loop.reverse, loop.recompute, masking)
    tops = [outlet_shape(outlet, graph.shapes[outlet.value], count) for outlet in outlets]
    for shape in tops:
        limits.check_shape(shape, "a top")
    uses = [use for uses in graph.uses.values() for use in uses]
    if not layer.owns_params:
        require(not node.param_specs, "its parameters are those of its step's layers; give the param specs there.")
        return step, tops, uses
    uses = collect_uses(node, [use.param for use in uses])
    owned = iter(uses)
    graph = replace(graph, uses={name: [next(owned) for _ in inner] for name, inner in graph.uses.items()})
    return replace(step, graph=graph), tops, uses


def _wire(node: Node, layer: Looping, loop: Unroll, state: State) -> Wiring:
    """The step's nodes without its Input layers, and without loss weights, which belong to the layer's tops."""
    definition = replace(loop.step, state=replace(state, phase="train" if node.training else "test"))
    nodes, blob_names = wire(name_uniquely(filter_layers(definition.layers, definition.state)), definition)
    fed = [inner for inner in nodes if isinstance(inner.layer, Input | InitialState)]
    inputs = {blob_names[top]: top for inner in fed for top in inner.tops}
    values = {top for inner in nodes for top in inner.tops}
    names = [*loop.input, *loop.static, *loop.state_input]
    for name in names:
        if name in inputs:
            continue
        require(name in (loop.reset, loop.mask), f'the step has no input "{name}".{suggest(name, inputs)}')
        require(name not in values, f'"{name}" is a reset or a mask, so it cannot be a blob that the step computes.')
    declared = [blob_names[top] for inner in fed if inner.is_input for top in inner.tops]
    for name in declared:
        require(name in names, f'the step\'s input "{name}" is not among its input, static and state_input options.')
    results = [*loop.output, *loop.summed]
    for name in (*results, *loop.state_output):
        require(name in values, f'the step has no blob "{name}".{suggest(name, values)}')
    losses = {top for inner in nodes for top, weight in zip(inner.tops, inner.loss_weights, strict=True) if weight}
    for name in losses:
        require(name in results, f'the step\'s loss "{name}" would be lost; list it as an output or as summed.')

    given = [inputs.get(name, name) for name in names]
    nodes = [
        replace(
            inner,
            name=f"{node.name}/{inner.name}" if layer.owns_params else inner.name,
            loss_weights=(0.0,) * len(inner.tops),
            device=inner.device or node.device,
            chains=inner.chains + node.chains,
        )
        for inner in nodes
        if not (inner in fed and inner.tops[0] in given)
    ]
    states = {inputs[earlier]: later for earlier, later in zip(loop.state_input, loop.state_output, strict=True)}
    return Wiring(nodes, blob_names, given, states, results, [name in losses for name in results])


def _inlets(loop: Unroll, wiring: Wiring, graph: Graph) -> tuple[Inlet, ...]:
    labels, ends = index_readers(graph), {*wiring.results, *wiring.states.values()}
    blank = [Inlet("sequence", "")] * len(loop.input) + [Inlet("static", "")] * len(loop.static)
    inlets = [
        inlet._replace(value=value, is_index=value in labels, differentiable=passes_gradient(graph.nodes, value, ends))
        for inlet, value in zip(blank, wiring.inputs, strict=False)
    ]
    return (*inlets, *(Inlet("state", value) for value in wiring.states))


def _outlets(loop: Unroll, wiring: Wiring, graph: Graph) -> tuple[Outlet, ...]:
    writers = {top: (node, index) for node in graph.nodes for index, top in enumerate(node.tops)}

    def sources(value: str) -> frozenset[str]:
        found, pending = set(), [value]
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                node, index = writers[value]
                pending += [wiring.states[value]] if value in wiring.states else node.sources(index)
        if found.isdisjoint(wiring.inputs[: len(loop.input)]):
            found.add(wiring.inputs[0])  # some sequence has to tell the number of frames
        return frozenset(found.intersection(wiring.inputs))

    count = len(loop.output)
    results = [
        Outlet("stacked" if index < count else "summed", value, is_loss, sources(value))
        for index, (value, is_loss) in enumerate(zip(wiring.results, wiring.is_loss, strict=True))
    ]
    return (
        *results[:count],
        *(Outlet("final", value, False, sources(value)) for value in wiring.states),
        *results[count:],
    )
