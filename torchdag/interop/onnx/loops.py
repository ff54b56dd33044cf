"""A loop as a Scan over its step, with its first states and the layers that mask it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from torchdag import layers
from torchdag.graph.sizes import Dim, step_nodes
from torchdag.interop.onnx.model import Body, Port
from torchdag.interop.onnx.writer import Blob, NodeContext, converts
from torchdag.layers.looping import Looping
from torchdag.layers.masking import DiscountMasked, PickRows


@converts(layers.Unroll, layers.LSTM, layers.RNN, layers.Lstm)
def loop(layer: Looping, ctx: NodeContext, *bottoms: Blob) -> list[str]:
    writer, step = ctx.writer, ctx.node.step
    assert step is not None
    fed = {inlet.value: bottom.name for inlet, bottom in zip(step.inlets, bottoms, strict=True)}
    for state in step.states:
        if state not in fed:
            fed[state] = ctx.op("Expand", 0, ctx.shape(writer.sizes.dims(step.graph, state), bottoms[0]))
            if layer.keeps_states:
                problem = f"{ctx.node} keeps its states in the scope, but in ONNX they start as zeros."
                writer.warnings[f"{problem} To carry them from run to run, set expose_hidden."] = None
    sequences = [inlet.value for inlet in step.inlets if inlet.kind == "sequence"]
    results = list(dict.fromkeys(outlet.value for outlet in step.outlets if outlet.kind != "final"))

    def port(name: str, value: str) -> Port:
        return Port(name, _unnamed(writer.sizes.dims(step.graph, value)))

    scanned = [*step.states, *sequences]  # the body reads the static inputs from the graph around it
    names = fed | {value: writer.new_name(f"{ctx.node.name}/{value}") for value in scanned}
    names.update((stand_in, ctx.name(0)) for stand_in in step.stand_ins)  # with no backward, any values will do
    body = Body(writer.new_name(ctx.node.name), inputs=[port(names[value], value) for value in scanned])
    outer, writer.body = writer.body, body
    writer.convert(step.graph, step_nodes(step), names)
    body.outputs += [port(ctx.op("Identity", names[value]), value) for value in (*step.states.values(), *results)]
    writer.body = outer
    attributes = {"body": body, "num_scan_inputs": len(sequences)}
    if step.reverse:
        attributes["scan_input_directions"] = [1] * len(sequences)
        attributes["scan_output_directions"] = [1] * len(results) or None
    ends = ctx.ops("Scan", len(body.outputs), *(fed[value] for value in scanned), **attributes)

    finals = dict(zip(step.states, ends, strict=False))
    stacks = dict(zip(results, ends[len(step.states) :], strict=True))
    tops = []
    for outlet in step.outlets:
        top = (finals if outlet.kind == "final" else stacks)[outlet.value]
        tops.append(ctx.op("ReduceSum", top, [0], keepdims=0) if outlet.kind == "summed" else top)
    return tops


def _unnamed(dims: Sequence[Dim]) -> list[int | None]:
    return [dim if isinstance(dim, int) else None for dim in dims]


@converts(layers.InitialState)
def initial_state(layer: layers.InitialState, ctx: NodeContext, *bottoms: Blob) -> str:
    """An input that has a constant of the same name is optional. Where the batch varies, that is one row of zeros."""
    writer, (dims,) = ctx.writer, ctx.top_dims
    zeros = np.zeros(layer.top_shapes([(1,) * len(bottom.dims) for bottom in bottoms], 1)[0], np.float32)
    if ctx.graph is writer.graph:
        name = writer.state_inputs[ctx.node.tops[0]]
        writer.constants[name] = zeros
        writer.body.inputs.append(Port(name, [None, *zeros.shape[1:]] if bottoms else _unnamed(dims)))
    else:
        name = ctx.name(zeros)
    return ctx.op("Expand", name, ctx.shape(dims, bottoms[0])) if bottoms else name


@converts(PickRows)
def pick_rows(layer: PickRows, ctx: NodeContext, flags: Blob, blob: Blob, other: Blob | None = None) -> str:
    if layer.flag is None:
        return ctx.op("Expand", layer.fill, ctx.shape(blob.dims, blob))
    unset, rest = ctx.unsqueeze(ctx.op("Equal", flags, 0), len(blob.dims) - 1 - (layer.axis or 0)), other or layer.fill
    return ctx.op("Where", unset, rest, blob) if layer.flag else ctx.op("Where", unset, blob, rest)


@converts(DiscountMasked)
def discount_masked(layer: DiscountMasked, ctx: NodeContext, mask: Blob, total: Blob, blank: Blob) -> str:
    share = ctx.op("ReduceMean", ctx.op("Cast", ctx.op("Equal", mask, 0), to=np.float32), keepdims=0)
    return ctx.op("Sub", total, ctx.op("Mul", share, blank))
