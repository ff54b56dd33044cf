"""List the ops of a forward or a backward from a cut of the graph."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.graph.backward import Need, diff_flow
from torchdag.graph.cut import Cut, cut_graph
from torchdag.graph.graph import Graph
from torchdag.graph.labels import computes_exactly, exact_in_step, exact_values
from torchdag.graph.node import Node, Step
from torchdag.graph.parameters import Parameter
from torchdag.layers import InitialState, Shape
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import refs
from torchdag.runtime.ops.composite import CompositeBackward, CompositeForward
from torchdag.runtime.ops.dynamic import DynamicForward
from torchdag.runtime.ops.layers import LayerBackward, LayerForward
from torchdag.runtime.ops.live_rows import on_live_rows
from torchdag.runtime.ops.loop_backward import LoopBackward
from torchdag.runtime.ops.loop_forward import LoopForward
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.ir import Kind


def feed_ops(graph: Graph, values: Iterable[str], *, copy: bool) -> list[Op]:
    """Bring the caller's tensors to the scope's device and dtype; with `copy`, so that they may be kept."""
    labels = exact_values(graph)  # half types cannot count far, so these stay as they came
    return [_feed_op("forward", refs.blob(value), copy=copy, keeps_dtype=value in labels) for value in values]


def given_diff_ops(values: Iterable[str]) -> list[Op]:
    return [_feed_op("backward", refs.given(value), copy=True, keeps_dtype=False) for value in values]


def _feed_op(kind: Kind, ref: Ref, *, copy: bool, keeps_dtype: bool) -> Op:
    def feed(setting: Setting, tensor: Tensor) -> list[Tensor]:
        return [tensor.to(setting.device, tensor.dtype if keeps_dtype else setting.dtype, copy=copy)]

    return Op(kind, str(ref), "Feed", feed, (refs.fed(ref),), (ref,))


def forward_ops(graph: Graph, cut: Cut, *, saving: bool, exact: Collection[str] | None = None) -> list[Op]:
    """With `saving`, each layer also leaves what its backward reads. A loop tells its step what must be `exact`."""
    ops, exact = [], exact_values(graph) if exact is None else exact
    for node in cut.nodes:
        if (step := node.step) is not None:
            labels = exact_in_step(node, exact)
            inner = forward_ops(step.graph, _step_cut(step), saving=saving, exact=labels)
            omitted = [top for it in cut.nodes if isinstance(it.layer, InitialState) for top in it.tops]
            omitted = [name for name in omitted if name in node.bottom_names]
            ops.append(LoopForward(graph, node, step, inner, labels, saving, omitted).op(cut.fed))
        elif node.inside is not None:
            ops.append(_widened(CompositeForward(graph, node, saving).op(cut.fed), graph, node, exact))
        elif node.layer.dynamic:
            ops.append(DynamicForward(graph, node, saving).op(cut.fed))
        else:
            running = node if node.live_rows is None else on_live_rows(graph, node, saving=saving)
            ops.append(_widened(LayerForward(graph, running, saving).op(cut.fed), graph, node, exact))
    return ops


def _widened(op: Op, graph: Graph, node: Node, exact: Collection[str]) -> Op:
    """The op in float32 in place of a half type, if its layer needs that. Diffs between ops keep the scope's dtype."""
    if not (node.in_float32 or computes_exactly(graph, node, exact)):
        return op

    def run(setting: Setting, *values: Any) -> Sequence[Any]:
        wide = wide_dtype(setting.dtype)
        read = [it.to(wide) if ref.kind in ("param", "diff") else it for ref, it in zip(op.reads, values, strict=False)]
        results = op.run(setting._replace(dtype=wide), *read, *values[len(read) :])
        return [it.to(setting.dtype) if ref.kind == "diff" else it for ref, it in zip(op.writes, results, strict=True)]

    return replace(op, run=run)


def _step_cut(step: Step) -> Cut:
    results = [outlet.value for outlet in step.outlets if outlet.kind != "final"]
    return cut_graph(step.graph, step.fed, [*results, *step.states.values()], sinks=True)


def loss_op(weights: Mapping[str, float]) -> Op:
    def total(setting: Setting, *tops: Tensor) -> list[Tensor]:
        terms = []
        for top, weight in zip(tops, weights.values(), strict=True):
            top = top.to(setting.device, wide_dtype(setting.dtype))
            term = top.reshape(()) if top.numel() == 1 else top.sum()
            terms.append(term if weight == 1 else term * weight)
        return [_add(terms).to(setting.dtype)] if terms else _zeros((), setting)

    return Op("forward", "loss", "Loss", total, tuple(map(refs.blob, weights)), (refs.LOSS,))


def backward_ops(
    graph: Graph,
    cut: Cut,
    parameters: Collection[Parameter],
    seeded: Collection[str] = (),
    wrt: Iterable[str] = (),
    exact: Collection[str] | None = None,
) -> list[Op]:
    """Every backward is assembled here. Diffs start at the losses and at the `seeded` values, which are given one.

    They flow to the values in `wrt` and to the `parameters`, and no layer runs that they need not pass.
    """
    needs = diff_flow(graph, cut, seeded, wrt, parameters).needs
    exact = exact_values(graph) if exact is None else exact
    ops: list[Op] = []
    written: set[Ref] = set()

    def complete(value: str) -> bool:
        """Add the loss weight and the given diff to what flowed in. Tells whether the value has a diff at all."""
        diff, weight = refs.diff(value), cut.loss_weights.get(value, 0.0)
        if weight or value in seeded:
            parts = {refs.blob(value): weight, diff: diff in written, refs.given(value): value in seeded}
            reads = tuple(ref for ref, is_there in parts.items() if is_there)
            ops.append(Op("backward", value, "Seed", partial(_seed, weight), reads, (diff,)))
            written.add(diff)
        return diff in written

    for node in reversed(cut.nodes):
        has_diff = tuple(top not in cut.fed and complete(top) for top in node.tops)
        if node in needs and any(has_diff):
            ops.append(_backward_op(graph, node, needs[node], has_diff, exact))
            written.update(ops[-1].writes)
    for value in sorted(cut.fed):
        complete(value)
    return ops


def _backward_op(graph: Graph, node: Node, need: Need, has_diff: tuple[bool, ...], exact: Collection[str]) -> Op:
    if node.inside is not None:
        return _widened(CompositeBackward(graph, node, need, has_diff).op(), graph, node, exact)
    if (step := node.step) is None:
        if node.live_rows is not None:
            node, need = on_live_rows(graph, node, saving=True), need._replace(bottoms=(*need.bottoms, False))
        return _widened(LayerBackward(graph, node, need, has_diff).op(), graph, node, exact)
    seeded = {outlet.value for outlet in compress(step.outlets, has_diff) if outlet.kind != "final"}
    seeded.update(step.states.values())
    wrt = [*(inlet.value for inlet in compress(step.inlets, need.bottoms)), *step.states]
    parameters = {graph.slots[use.slot] for use in compress(graph.uses[node.name], need.params)}
    cut, labels = _step_cut(step), exact_in_step(node, exact)
    forward = forward_ops(step.graph, cut, saving=True, exact=labels)
    inner = backward_ops(step.graph, cut, parameters, seeded, wrt, labels)
    return LoopBackward(graph, node, step, forward, labels, inner, need, has_diff).op()


def zeros_op(value: str, shape: Shape) -> Op:
    """The diff of a value on which nothing depends."""
    return Op("backward", value, "Zeros", partial(_zeros, shape), writes=(refs.diff(value),))


def _zeros(shape: Shape, setting: Setting) -> list[Tensor]:
    return [torch.zeros(shape, dtype=setting.dtype, device=setting.device)]


def _seed(weight: float, setting: Setting, *values: Tensor) -> list[Tensor]:
    """With a weight, the first value is the blob, which gives the shape. The others are diffs."""
    parts = [diff.to(setting.device) for diff in (values[1:] if weight else values)]
    if weight:
        parts.append(torch.full(values[0].shape, weight, dtype=setting.dtype, device=setting.device))
    return [_add(parts)]


def _add(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else kernels.sum_diffs(parts)
