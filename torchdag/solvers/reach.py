"""Which parameters a net's losses depend on. torch's optimizers leave the others as they are, decay included."""

from collections.abc import Sequence
from itertools import compress

from torchdag.graph.cut import Cut
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node, Step
from torchdag.graph.parameters import Parameter


def with_gradient(graph: Graph, cut: Cut) -> set[Parameter]:
    return _walk_back(graph, cut.nodes, set(cut.loss_weights), cut.fed)


def _walk_back(graph: Graph, nodes: Sequence[Node], reached: set[str], fed: frozenset[str]) -> set[Parameter]:
    """The parameters behind the `reached` values, to which it adds the values on the way."""
    parameters = set()
    for node in reversed(nodes):
        tops = [top in reached and top not in fed for top in node.tops]
        if not any(tops):
            continue
        if node.step is None:
            parameters |= {graph.slots[use.slot] for use in graph.uses[node.name]}
            bottoms = list(node.bottoms)
        else:
            inner, values = _walk_step(node.step, tops)
            parameters |= inner
            bottoms = list(compress(node.bottoms, (inlet.value in values for inlet in node.step.inlets)))
        reached.update(
            bottom
            for index, bottom in enumerate(node.bottoms)
            if bottom in bottoms and node.differentiable(index) and (node.propagate_down[index] or graph.force_backward)
        )
    return parameters


def _walk_step(step: Step, tops: Sequence[bool]) -> tuple[set[Parameter], set[str]]:
    """The parameters and values of a step that lie behind these tops of its loop, through any number of frames."""
    reached = {outlet.value for outlet in compress(step.outlets, tops)}
    while True:
        parameters = _walk_back(step.graph, step.graph.nodes, reached, frozenset())
        earlier = {value for state, value in step.states.items() if state in reached}
        if earlier <= reached:
            return parameters, reached
        reached |= earlier
