"""Decide who needs backward: only what lies between a diff's source and something that wants it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from torchdag.errors import RunError
from torchdag.graph.cut import Cut
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.graph.parameters import Parameter


class Need(NamedTuple):
    """Which diffs one layer's backward has to give."""

    bottoms: tuple[bool, ...]
    params: tuple[bool, ...]


class Flow(NamedTuple):
    needs: dict[Node, Need]  # only the layers that run backward
    wanted: set[str]  # the values whose diff something uses


def default_parameters(graph: Graph) -> set[Parameter]:
    """The parameters that get a diff: `force_backward` overrides `lr_mult: 0`, as in Caffe."""
    return {param for param in graph.parameters if param.lr_mult or (graph.force_backward and param.learned)}


def diff_flow(
    graph: Graph, cut: Cut, seeded: Iterable[str], wrt: Iterable[str], parameters: Collection[Parameter]
) -> Flow:
    """Diffs start at the `seeded` values and the losses, and are wanted at `wrt` and the `parameters`."""
    wanted = set(wrt) | (cut.fed if graph.force_backward else frozenset())
    possible = {}
    for node in cut.nodes:
        need = Need(
            tuple(
                bottom in wanted and node.differentiable(index) and (node.propagate_down[index] or graph.force_backward)
                for index, bottom in enumerate(node.bottoms)
            ),
            tuple(graph.slots[use.slot] in parameters for use in graph.uses[node.name]),
        )
        if any(need.bottoms) or any(need.params):
            possible[node] = need
            wanted.update(top for top in node.tops if top not in cut.fed)

    reached = {*seeded, *cut.loss_weights}
    needs = {}
    for node in reversed(cut.nodes):
        if node in possible and any(top in reached and top not in cut.fed for top in node.tops):
            needs[node] = possible[node]
            reached.update(bottom for bottom, needed in zip(node.bottoms, needs[node].bottoms, strict=True) if needed)
    return Flow(needs, wanted)


def index_readers(graph: Graph) -> dict[str, Node]:
    """The values that hold labels or indices, each with a layer that reads it as such."""
    readers: dict[str, Node] = {}
    for node in reversed(graph.nodes):
        for index, bottom in enumerate(node.bottoms):
            # With several of both, as in Filter, each top comes from one bottom.
            tops = node.tops[index : index + 1] if len(node.bottoms) > 1 < len(node.tops) else node.tops
            if node.reads_index(index):
                readers[bottom] = node
            elif node.layer.moves_data and (top := next((top for top in tops if top in readers), None)):
                readers[bottom] = readers[top]
    return readers


def passes_gradient(nodes: Iterable[Node], value: str, ends: Collection[str] = ()) -> bool:
    """Whether a layer computes with a value in a way that has a gradient, or it is moved to one of the `ends`."""
    carried = {value}
    for node in nodes:
        if node.tops and any(bottom in carried and node.differentiable(i) for i, bottom in enumerate(node.bottoms)):
            if not node.layer.moves_data:
                return True
            carried.update(node.tops)
    return not carried.isdisjoint(ends)


def refuse_index_gradients(graph: Graph, cut: Cut, wrt: Iterable[str]) -> None:
    """Zeros would pass for an answer where the only readers take a value as labels."""
    readers = index_readers(graph)
    for value in wrt:
        if value in readers and not passes_gradient(cut.nodes, value):
            raise RunError(
                f'{readers[value]} reads "{graph.blob_names.get(value, value)}" as labels or indices, '
                "which have no gradient. Leave it out of wrt."
            )
