"""export_onnx: from a net and a scope to a file."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from torchdag.dense import plain_tensors
from torchdag.errors import DefinitionError, RunError, suggest
from torchdag.formats.files import FilePath, replacing
from torchdag.graph.cut import cut_graph
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.graph.parameters import Parameter
from torchdag.graph.sizes import Axis, Dim, Sizes, Varying, find_sizes, step_nodes
from torchdag.interop.onnx.model import Array, Body, Op, Port, model_proto
from torchdag.interop.onnx.writer import NeedsFixed, Writer
from torchdag.layers import DetectionOutput, InitialState, Proposal, Shape, Yolov3DetectionOutput
from torchdag.layers.options import as_tuple, whole_number
from torchdag.net import Net, engine_of, graph_of
from torchdag.optional import need
from torchdag.runtime.feeds import name_list
from torchdag.scope import Scope, state_of

# The layers that list what they find, and the axis of their tops whose size the data decide.
_ROW_AXES: dict[type, int] = {DetectionOutput: 2, Proposal: 0, Yolov3DetectionOutput: 2}


def export_onnx(
    net: Net,
    scope: Scope,
    path: FilePath,
    outputs: Iterable[str] | None = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Write a float32 ONNX model that computes what `predict` does, for any batch size and any number of frames.

    `outputs` names the blobs to compute instead of the net's outputs. `shapes` replaces the shapes that inputs declare.
    Layers that ONNX cannot express are refused, all in one error, and then nothing is written.
    """
    if not isinstance(net, Net):
        raise RunError(f"export_onnx takes a Net, a Scope and a path, but the first is a {type(net).__name__}.")
    onnx = need("onnx", "onnx", "Exporting to ONNX")
    part = _part(graph_of(net), outputs, {} if shapes is None else shapes)
    with state_of(scope).shared.lock, plain_tensors():
        params = {
            parameter: blob.data.to("cpu", torch.float32).numpy()
            for parameter, blob in engine_of(net).bind(state_of(scope)).blobs.items()
        }
        _write(part, params, Sizes())  # refuses layers, before any is asked for shapes that it has never seen
        writer = _write_varying(part, params)
        model = model_proto(onnx, writer.body, writer.constants, path)
    if scope.dtype == torch.float64:
        writer.warnings["The scope is float64, but the ONNX model holds and computes float32."] = None
    for warning in writer.warnings:
        warnings.warn(warning, stacklevel=2)
    with replacing(path) as file:
        file.write(model.SerializeToString())


@dataclass(frozen=True)
class _Part:
    """The sub-DAG to export."""

    graph: Graph
    nodes: Sequence[Node]
    inputs: dict[str, Shape]  # by value, without the first states of loops
    outputs: list[str]


def _part(graph: Graph, outputs: Iterable[str] | None, shapes: Mapping[str, Sequence[int]]) -> _Part:
    names = name_list(outputs)
    wanted = list(dict.fromkeys(map(graph.value, graph.outputs if names is None else names)))
    if not wanted:
        raise RunError("There is no output to export. Name some blobs in `outputs`.")
    nodes = cut_graph(graph, graph.required_inputs.values(), wanted, losses=False).nodes
    read = {*wanted, *(bottom for node in nodes for bottom in node.bottoms)}
    if not isinstance(shapes, Mapping):
        raise RunError(f'shapes maps inputs to shapes, as in {{"data": (1, 3, 240, 320)}}, but is {shapes!r}.')
    inputs = {value: graph.shapes[value] for value in graph.required_inputs.values()}
    for name, given in shapes.items():
        if name not in graph.required_inputs:
            hint = suggest(name, graph.required_inputs) or f" It takes {list(graph.required_inputs)}."
            raise RunError(f'shapes names "{name}", which is not an input that the net needs.{hint}')
        inputs[graph.inputs[name]] = tuple(whole_number(f'A size of "{name}"', size, 1) for size in as_tuple(given))
    return _Part(graph, nodes, {value: shape for value, shape in inputs.items() if value in read}, wanted)


def _write_varying(part: _Part, params: Mapping[Parameter, Array]) -> Writer:
    """The leading axes of the inputs vary, as far as the layers and their converters allow."""
    fed = {value: len(shape) for value, shape in part.inputs.items()}
    for node in part.nodes:
        if isinstance(node.layer, InitialState) and not node.bottoms:
            fed[node.tops[0]] = len(part.graph.shapes[node.tops[0]])
    depth = _loop_depth(part.nodes)
    axes = [Axis(value, axis) for axis in range(depth + 1) for value, count in fed.items() if axis < count]
    lists = [node for node in part.nodes if type(node.layer) in _ROW_AXES]
    rows = [Axis(top, _ROW_AXES[type(node.layer)]) for node in lists for top in node.tops]
    sizes = find_sizes(part.graph, part.nodes, part.inputs, axes + rows)
    while True:
        for axis in rows:
            if axis in sizes.fixed:
                raise _refusal([f'{sizes.fixed[axis]}: it needs a fixed number of detections in "{axis.value}".'])
        try:
            writer = _write(part, params, sizes)
            break
        except NeedsFixed as needed:
            for group in needed.dim.groups:
                sizes.fix(group, needed.node)

    if sizes.fixed and not {"batch", *["frames"] * depth}.issubset(_symbols(part, sizes).values()):
        causes = (
            f'{node} fixes axis {axis} of "{part.graph.blob_names[value]}" at {sizes.shapes[part.graph, value][axis]}'
            for (value, axis), node in sizes.fixed.items()
        )
        writer.warnings[f"The ONNX model does not take inputs of every size. {'. '.join(causes)}."] = None
    return writer


def _loop_depth(nodes: Sequence[Node]) -> int:
    return max((1 + _loop_depth(node.step.graph.nodes) for node in nodes if node.step), default=0)


def _write(part: _Part, params: Mapping[Parameter, Array], sizes: Sizes) -> Writer:
    graph = part.graph
    writer, symbols = Writer(graph, params, sizes, Body(graph.name or "net")), _symbols(part, sizes)

    def port(name: str, value: str) -> Port:
        return Port(name, [dim if isinstance(dim, int) else symbols.get(dim) for dim in sizes.dims(graph, value)])

    states = [node.tops[0] for node in part.nodes if isinstance(node.layer, InitialState)]
    names = {value: writer.new_name(graph.blob_names[value]) for value in (*part.inputs, *states)}
    writer.body.inputs += [port(names[value], value) for value in part.inputs]
    writer.state_inputs.update((value, names[value]) for value in states)
    # ONNX gives a name one value, so a blob that is an input and is then rewritten needs a second one.
    clashing = [value for value in part.outputs if value in names.values()]
    writer.reserved.update((value, writer.new_name(value)) for value in part.outputs if value not in clashing)
    writer.reserved.update((value, writer.new_name(f"{value}_out")) for value in clashing)
    writer.convert(graph, part.nodes, names)
    if writer.refusals:
        raise _refusal(list(writer.refusals))
    for value in part.outputs:
        if names[value] != (name := writer.reserved[value]):
            writer.body.ops.append(Op("Identity", [names[value]], [name], {}))
        writer.body.outputs.append(port(name, value))
    return writer


def _symbols(part: _Part, sizes: Sizes) -> dict[Dim, str]:
    """A name for each size of the inputs that varies."""
    lengths = list(_lengths(part.graph, part.nodes, sizes))
    roles = {
        dim: "frames" if dim in lengths else "batch"
        for value in part.inputs
        for dim in sizes.dims(part.graph, value)
        if isinstance(dim, Varying)
    }
    symbols: dict[Dim, str] = {}
    for index, (dim, role) in enumerate(roles.items()):
        earlier = list(roles.values())[:index].count(role)
        symbols[dim] = f"{role}_{earlier + 1}" if earlier else role
    return symbols


def _lengths(graph: Graph, nodes: Sequence[Node], sizes: Sizes) -> Iterator[Dim]:
    """Each loop's number of frames."""
    for node in nodes:
        if node.step:
            yield sizes.dims(graph, node.bottoms[0])[0]
            yield from _lengths(node.step.graph, step_nodes(node.step), sizes)


def _refusal(reasons: Sequence[str]) -> DefinitionError:
    return DefinitionError(
        "The net cannot be exported to ONNX, so nothing was written:\n"
        + "".join(f"  {reason}\n" for reason in reasons)
        + "Change these layers, or name outputs that do not depend on them."
    )
