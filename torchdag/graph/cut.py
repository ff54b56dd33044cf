"""Cut out the sub-DAG that lies between the fed values and the wanted ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

from torchdag.errors import RunError
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.layers import Split
from torchdag.layers.composite import Composite


@dataclass(frozen=True, eq=False)
class Cut:
    nodes: Sequence[Node]  # in the graph's order, without Input layers
    fed: frozenset[str]  # a fed value replaces what its producer would write
    loss_weights: dict[str, float]  # by value

    def refuse_inner(self, value: str, problem: str) -> None:
        """Torch code may compute one of its results from another. That way does not lead through the blob."""
        for node in self.nodes:
            if (inside := node.inside) is not None and value in inside.tops:
                later = {inside.tops[index] for index in inside.outline.leads_to[inside.tops.index(value)]}
                if found := later.intersection(node.tops) - self.fed:
                    raise RunError(
                        f'{node} computes "{min(found)}" from "{value}" inside its torch code, so {problem}. '
                        f'End the code at "{value}", and add the rest with Builder.embed and Builder.apply.'
                    )


def cut_graph(
    graph: Graph, fed: Collection[str], wanted: Iterable[str], *, sinks: bool = False, losses: bool = True
) -> Cut:
    """With `sinks`, layers without tops run too, as far as the feeds reach them. With `losses`, so do a loop's."""
    computable = set(fed)
    for node in graph.nodes:
        if not node.is_input:
            computable.update(top for index, top in enumerate(node.tops) if computable.issuperset(node.sources(index)))

    needed = set(wanted)
    chosen = {}
    for node in reversed(graph.nodes):
        is_sink = sinks and not node.tops and computable.issuperset(node.bottoms)
        if is_sink or any(top in needed and top not in fed for top in node.tops):
            chosen[node] = _restrict(node, needed, computable if losses else ())
            needed.update(chosen[node].bottoms)
            if sinks:  # a whole run leaves every blob readable, even one that only a loop takes, and ignores
                needed.update(computable.intersection(node.bottoms))
    if missing := [name for name, value in graph.required_inputs.items() if value in needed and value not in fed]:
        raise RunError(
            f"The input(s) {missing} were not fed. Feed them, or ask only for outputs that do not depend on them."
        )

    nodes = []
    present = set(fed)
    for node in graph.nodes:
        # A loss weight that moved to a Split still belongs to the value that was split.
        weighs = isinstance(node.layer, Split) and any(node.loss_weights) and node.bottoms[0] in present
        if node in chosen or weighs:
            nodes.append(chosen.get(node, node))
            present.update(nodes[-1].tops)
    return Cut(nodes, frozenset(fed), {top: weight for top, weight in loss_weights(graph).items() if top in present})


def _restrict(node: Node, needed: Collection[str], computable: Collection[str]) -> Node:
    """A loop with only the tops that are needed and the losses that the feeds allow, so that labels may be left out."""
    if isinstance(node.layer, Composite):
        return _restrict_composite(node, node.layer, needed, computable)
    if (step := node.step) is None:
        return node
    tops = [
        top in needed or (outlet.is_loss and top in computable)
        for top, outlet in zip(node.tops, step.outlets, strict=True)
    ]
    sources = {value for outlet in compress(step.outlets, tops) for value in outlet.sources}
    bottoms = [inlet.value in sources for inlet in step.inlets]
    return replace(
        _with_only(node, bottoms, tops),
        step=replace(
            step,
            inlets=tuple(compress(step.inlets, bottoms)),
            outlets=tuple(compress(step.outlets, tops)),
            states={earlier: later for earlier, later in step.states.items() if earlier in sources},
        ),
    )


def _restrict_composite(node: Node, layer: Composite, needed: Collection[str], computable: Collection[str]) -> Node:
    """It keeps every bottom that can be had, since its code may read that one's shape."""
    tops = [top in needed for top in node.tops]
    sources = {bottom for index in compress(range(len(tops)), tops) for bottom in node.sources(index)}
    bottoms = [bottom in sources or bottom in computable for bottom in node.bottoms]
    if all(tops) and all(bottoms):
        return node
    return replace(_with_only(node, bottoms, tops), layer=layer.restricted(bottoms, tops))


def _with_only(node: Node, bottoms: Sequence[bool], tops: Sequence[bool]) -> Node:
    return replace(
        node,
        bottoms=tuple(compress(node.bottoms, bottoms)),
        bottom_names=tuple(compress(node.bottom_names, bottoms)),
        propagate_down=tuple(compress(node.propagate_down, bottoms)),
        tops=tuple(compress(node.tops, tops)),
        loss_weights=tuple(compress(node.loss_weights, tops)),
    )


def loss_weights(graph: Graph) -> dict[str, float]:
    return {
        top: weight for node in graph.nodes for top, weight in zip(node.tops, node.loss_weights, strict=True) if weight
    }


def whole(graph: Graph) -> Cut:
    """Every layer, fed at the net's inputs."""
    return cut_graph(graph, graph.required_inputs.values(), graph.shapes, sinks=True)
