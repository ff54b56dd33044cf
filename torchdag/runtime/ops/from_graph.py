"""Build the ops of a forward or a backward pass from a cut of the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.graph.backward import Flow, Need, diff_flow, index_readers
from torchdag.graph.cut import Cut, cut_graph
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node, Step
from torchdag.runtime.ops import op as names
from torchdag.runtime.ops.dynamic import DynamicForward
from torchdag.runtime.ops.layers import Backward, Forward
from torchdag.runtime.ops.loops import LoopBackward, LoopForward
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.trace.ir import Kind


def feed_ops(graph: Graph, values: Iterable[str], *, copy: bool) -> list[Op]:
    """Bring the caller's tensors to the scope's device and dtype; with `copy`, so that they may be kept."""
    labels = index_readers(graph)  # half types cannot count far, so these stay as they came
    return [_feed_op("forward", value, copy=copy, keeps_dtype=value in labels) for value in values]


def seed_feed_ops(values: Iterable[str]) -> list[Op]:
    return [_feed_op("backward", names.given(value), copy=True, keeps_dtype=False) for value in values]


def _feed_op(kind: Kind, value: str, *, copy: bool, keeps_dtype: bool) -> Op:
    def feed(setting: Setting, tensor: Tensor) -> list[Tensor]:
        return [tensor.to(setting.device, tensor.dtype if keeps_dtype else setting.dtype, copy=copy)]

    return Op(kind, value, "Feed", feed, (names.fed(value),), (value,))


def forward_ops(graph: Graph, cut: Cut, *, saving: bool) -> list[Op]:
    ops = []
    for node in cut.nodes:
        if (step := node.step) is None:
            ops.append((DynamicForward if node.layer.dynamic else Forward)(graph, node, saving).op(cut.fed))
        else:
            inner = forward_ops(step.graph, _step_cut(step), saving=saving and not step.recompute)
            ops.append(LoopForward(graph, node, step, inner, saving).op(cut.fed))
    return ops


def _step_cut(step: Step) -> Cut:
    results = [outlet.value for outlet in step.outlets if outlet.kind != "final"]
    fed = [*(inlet.value for inlet in step.inlets), *step.states]
    return cut_graph(step.graph, fed, [*results, *step.states.values()], sinks=True)


def _backward_op(graph: Graph, node: Node, need: Need, has_diff: tuple[bool, ...]) -> Op:
    if (step := node.step) is None:
        return Backward(graph, node, need, has_diff).op()
    seeded = {outlet.value for outlet in compress(step.outlets, has_diff) if outlet.kind != "final"}
    seeded.update(step.states.values())
    wrt = [*(inlet.value for inlet in compress(step.inlets, need.bottoms)), *step.states]
    parameters = {graph.slots[use.slot] for use in compress(graph.uses[node.name], need.params)}
    cut = _step_cut(step)
    inner = backward_ops(step.graph, cut, diff_flow(step.graph, cut, seeded, wrt, parameters), seeded)
    return LoopBackward(graph, node, step, forward_ops(step.graph, cut, saving=True), inner, need, has_diff).op()


def loss_op(weights: Mapping[str, float]) -> Op:
    def total(setting: Setting, *tops: Tensor) -> list[Tensor]:
        terms = []
        for top, weight in zip(tops, weights.values(), strict=True):
            top = top.to(setting.device, setting.dtype)
            term = top.reshape(()) if top.numel() == 1 else top.sum()
            terms.append(term if weight == 1 else term * weight)
        return [_add(terms) if terms else torch.zeros((), dtype=setting.dtype, device=setting.device)]

    return Op("forward", "loss", "Loss", total, tuple(weights), (names.LOSS,))


def backward_ops(graph: Graph, cut: Cut, flow: Flow, seeded: Collection[str]) -> list[Op]:
    ops: list[Op] = []
    written: set[str] = set()

    def complete(value: str) -> bool:
        """Add the given diff and the loss weight to what flowed in. Tells whether the value has a diff at all."""
        weight = cut.loss_weights.get(value, 0.0)
        if value in seeded or weight:
            parts = (names.diff(value),) * (names.diff(value) in written) + (names.given(value),) * (value in seeded)
            reads = (value,) * bool(weight) + parts
            ops.append(Op("backward", value, "Seed", partial(_seed, weight), reads, (names.diff(value),)))
            written.add(names.diff(value))
        return names.diff(value) in written

    for node in reversed(cut.nodes):
        has_diff = tuple(top not in cut.fed and complete(top) for top in node.tops)
        if node in flow.needs and any(has_diff):
            ops.append(_backward_op(graph, node, flow.needs[node], has_diff))
            written.update(ops[-1].writes)
    for value in sorted(cut.fed):
        complete(value)
    return ops


def _seed(weight: float, setting: Setting, *values: Tensor) -> list[Tensor]:
    parts = [value.to(setting.device) for value in values[bool(weight) :]]
    if weight:
        parts.append(torch.full(values[0].shape, weight, dtype=setting.dtype, device=setting.device))
    return [_add(parts)]


def _add(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else kernels.sum_diffs(parts)
