"""Half types cannot count far. So what labels are computed from keeps its dtype, or is float32."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.layers import ArgMax, Bias, Pooling, Scale


def exact_values(graph: Graph, wanted: Iterable[str] = ()) -> set[str]:
    """The values that a layer reads as labels or indices, the `wanted` ones, and all that these are computed from."""
    exact = set(wanted)
    for node in reversed(graph.nodes):
        if node.step is not None:
            inner = exact_in_step(node, exact)
            exact.update(it for it, inlet in zip(node.bottoms, node.step.inlets, strict=True) if inlet.value in inner)
            continue
        # ArgMax and a pooling's mask make indices out of ordinary numbers.
        passes_on = computes_exactly(graph, node, exact) and not isinstance(node.layer, ArgMax | Pooling)
        is_paired = node.layer.moves_data and len(node.bottoms) > 1 < len(node.tops)  # as in Filter
        for index, bottom in enumerate(node.bottoms):
            if node.reads_index(index) or (passes_on and not (is_paired and exact.isdisjoint(node.tops[index:][:1]))):
                exact.add(bottom)
    return exact


def exact_in_step(loop: Node, outside: Collection[str]) -> set[str]:
    """The exact values of a loop's step, given those of the graph around it."""
    step = loop.step
    assert step is not None
    exact = {outlet.value for top, outlet in zip(loop.tops, step.outlets, strict=True) if top in outside}
    known = -1
    while known < len(exact):  # a frame reads what the one before it wrote
        known = len(exact)
        exact = exact_values(step.graph, [*exact, *(step.states[state] for state in exact.intersection(step.states))])
    return exact


def computes_exactly(graph: Graph, node: Node, exact: Collection[str]) -> bool:
    """Whether a layer works on labels. One with weights does not, unless it only scales or shifts."""
    if (node.layer.dynamic and not node.bottoms) or not any(top in exact for top in node.tops):
        return False
    return isinstance(node.layer, Scale | Bias) or not graph.uses[node.name]
