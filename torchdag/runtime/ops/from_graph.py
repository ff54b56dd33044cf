"""List the ops of a forward or a backward from a cut of the graph."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.graph.backward import Need, diff_flow, index_readers
from torchdag.graph.cut import Cut, cut_graph
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node, Step
from torchdag.graph.parameters import Parameter
from torchdag.layers import Shape
from torchdag.layers.tensors import wide_dtype
from torchdag.runtime import refs
from torchdag.runtime.ops.composite import CompositeBackward, CompositeForward
from torchdag.runtime.ops.dynamic import DynamicForward
from torchdag.runtime.ops.layers import LayerBackward, LayerForward
from torchdag.runtime.ops.loops import LoopBackward, LoopForward
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.ir import Kind


def feed_ops(graph: Graph, values: Iterable[str], *, copy: bool) -> list[Op]:
    """Bring the caller's tensors to the scope's device and dtype; with `copy`, so that they may be kept."""
    labels = index_readers(graph)  # half types cannot count far, so these stay as they came
    return [_feed_op("forward", refs.blob(value), copy=copy, keeps_dtype=value in labels) for value in values]


def given_diff_ops(values: Iterable[str]) -> list[Op]:
    return [_feed_op("backward", refs.given(value), copy=True, keeps_dtype=False) for value in values]


def _feed_op(kind: Kind, ref: Ref, *, copy: bool, keeps_dtype: bool) -> Op:
    def feed(setting: Setting, tensor: Tensor) -> list[Tensor]:
        return [tensor.to(setting.device, tensor.dtype if keeps_dtype else setting.dtype, copy=copy)]

    return Op(kind, str(ref), "Feed", feed, (refs.fed(ref),), (ref,))


def forward_ops(graph: Graph, cut: Cut, *, saving: bool) -> list[Op]:
    """With `saving`, each layer also leaves what its backward reads."""
    ops = []
    for node in cut.nodes:
        if (step := node.step) is not None:
            inner = forward_ops(step.graph, _step_cut(step), saving=saving and not step.recompute)
            ops.append(LoopForward(graph, node, step, inner, saving).op(cut.fed))
        elif node.inside is not None:
            ops.append(CompositeForward(graph, node, saving).op(cut.fed))
        elif node.layer.dynamic:
            ops.append(DynamicForward(graph, node, saving).op(cut.fed))
        else:
            ops.append(LayerForward(graph, node, saving).op(cut.fed))
    return ops


def _step_cut(step: Step) -> Cut:
    results = [outlet.value for outlet in step.outlets if outlet.kind != "final"]
    fed = [*(inlet.value for inlet in step.inlets), *step.states]
    return cut_graph(step.graph, fed, [*results, *step.states.values()], sinks=True)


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
    graph: Graph, cut: Cut, parameters: Collection[Parameter], seeded: Collection[str] = (), wrt: Iterable[str] = ()
) -> list[Op]:
    """Every backward is assembled here. Diffs start at the losses and at the `seeded` values, which are given one.

    They flow to the values in `wrt` and to the `parameters`, and no layer runs that they need not pass.
    """
    needs = diff_flow(graph, cut, seeded, wrt, parameters).needs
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
            ops.append(_backward_op(graph, node, needs[node], has_diff))
            written.update(ops[-1].writes)
    for value in sorted(cut.fed):
        complete(value)
    return ops


def _backward_op(graph: Graph, node: Node, need: Need, has_diff: tuple[bool, ...]) -> Op:
    if node.inside is not None:
        return CompositeBackward(graph, node, need, has_diff).op()
    if (step := node.step) is None:
        return LayerBackward(graph, node, need, has_diff).op()
    seeded = {outlet.value for outlet in compress(step.outlets, has_diff) if outlet.kind != "final"}
    seeded.update(step.states.values())
    wrt = [*(inlet.value for inlet in compress(step.inlets, need.bottoms)), *step.states]
    parameters = {graph.slots[use.slot] for use in compress(graph.uses[node.name], need.params)}
    cut = _step_cut(step)
    inner = backward_ops(step.graph, cut, parameters, seeded, wrt)
    return LoopBackward(graph, node, step, forward_ops(step.graph, cut, saving=True), inner, need, has_diff).op()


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
