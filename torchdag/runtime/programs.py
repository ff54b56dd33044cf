"""Build the ops of a forward or a backward pass from a cut of the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.graph.backward import Flow, index_readers
from torchdag.graph.cut import Cut
from torchdag.graph.graph import Graph
from torchdag.runtime import op as names
from torchdag.runtime.layer_ops import Backward, Forward
from torchdag.runtime.op import Kind, Op, Setting


def feed_ops(graph: Graph, values: Iterable[str], *, copy: bool) -> list[Op]:
    """Bring the caller's tensors to the scope's device and dtype; with `copy`, so that they may be kept."""
    labels = index_readers(graph)  # half types cannot count far, so these stay as they came
    return [_feed_op("forward", value, copy=copy, keeps_dtype=value in labels) for value in values]


def seed_feed_ops(values: Iterable[str]) -> list[Op]:
    return [_feed_op("backward", given(value), copy=True, keeps_dtype=False) for value in values]


def _feed_op(kind: Kind, value: str, *, copy: bool, keeps_dtype: bool) -> Op:
    def feed(setting: Setting, tensor: Tensor) -> list[Tensor]:
        return [tensor.to(setting.device, tensor.dtype if keeps_dtype else setting.dtype, copy=copy)]

    return Op(kind, value, "Feed", feed, (names.fed(value),), (value,))


def forward_ops(graph: Graph, cut: Cut, *, saving: bool) -> list[Op]:
    return [Forward(graph, node, saving).op(cut.fed) for node in cut.nodes]


def loss_op(weights: Mapping[str, float]) -> Op:
    def total(setting: Setting, *tops: Tensor) -> list[Tensor]:
        terms = []
        for top, weight in zip(tops, weights.values(), strict=True):
            top = top.to(setting.device, setting.dtype)
            term = top.reshape(()) if top.numel() == 1 else top.sum()
            terms.append(term if weight == 1 else term * weight)
        return [_add(terms) if terms else torch.zeros((), dtype=setting.dtype, device=setting.device)]

    return Op("forward", "loss", "Loss", total, tuple(weights), (names.LOSS,))


def given(value: str) -> str:
    """The name of the diff that a caller gives to a value."""
    return f"given({value})"


def backward_ops(graph: Graph, cut: Cut, flow: Flow, seeded: Collection[str]) -> list[Op]:
    ops: list[Op] = []
    written: set[str] = set()

    def complete(value: str) -> bool:
        """Add the given diff and the loss weight to what flowed in. Tells whether the value has a diff at all."""
        weight = cut.loss_weights.get(value, 0.0)
        if value in seeded or weight:
            parts = (names.diff(value),) * (names.diff(value) in written) + (given(value),) * (value in seeded)
            reads = (value,) * bool(weight) + parts
            ops.append(Op("backward", value, "Seed", partial(_seed, weight), reads, (names.diff(value),)))
            written.add(names.diff(value))
        return names.diff(value) in written

    for node in reversed(cut.nodes):
        has_diff = tuple(top not in cut.fed and complete(top) for top in node.tops)
        if node in flow.needs and any(has_diff):
            ops.append(Backward(graph, node, flow.needs[node], has_diff).op())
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
