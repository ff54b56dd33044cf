"""The range of a net's layers from one named layer to another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torchdag.errors import RunError, suggest
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.layers import Split


@dataclass(frozen=True)
class LayerRange:
    """The nodes from `first` to before `stop`. An inserted Split counts as part of the layer before it."""

    graph: Graph
    first: int
    stop: int

    @cached_property
    def own(self) -> Sequence[Node]:
        return [node for node in self.graph.nodes[self.first : self.stop] if not node.is_input]

    @cached_property
    def nodes(self) -> Sequence[Node]:
        """The range's own layers and the earlier Splits that they read, so that what enters goes by a blob's name."""
        read = {bottom for node in self.own for bottom in node.bottoms}
        earlier = self.graph.nodes[: self.first]
        return [
            *(node for node in earlier if is_inserted(self.graph, node) and read.intersection(node.tops)),
            *self.own,
        ]

    @cached_property
    def entering(self) -> list[str]:
        written = {top for node in self.nodes for top in node.tops}
        return list(dict.fromkeys(value for node in self.nodes for value in node.bottoms if value not in written))

    @cached_property
    def leaving(self) -> list[str]:
        """The blobs that the range writes and does not read, that later layers read too, or that have a loss weight."""
        graph = self.graph
        read = {bottom for node in self.own for bottom in node.bottoms}
        weighed = {top for node in self.own for top, weight in zip(node.tops, node.loss_weights, strict=True) if weight}
        for node in self.own:
            if is_inserted(graph, node) and not read.issuperset(node.tops):
                read.discard(node.bottoms[0])
        tops = [top for node in self.own for top in node.tops if top not in read or top in weighed]
        return [graph.blob_names[top] for top in tops if top in graph.blob_names]

    def refuse_unread(self, fed: Iterable[str]) -> None:
        """A feed is for these layers or later ones. Any other would be ignored, or contradict what the scope keeps."""
        graph = self.graph
        useful = {*LayerRange(graph, self.first, len(graph.nodes)).entering, *graph.outputs}
        useful.update(top for node in graph.nodes[self.first :] if node.is_input for top in node.tops)
        for value in fed:
            if value not in useful or any(value in node.tops for node in self.own):
                raise RunError(
                    f'"{graph.blob_names.get(value, value)}" is fed, but the layers from start on would replace it or '
                    "not read it. Leave it out, or move start."
                )

    def fed_value(self, name: str) -> str:
        """The value that a feed of this name replaces."""
        return self.values_at(self.first).get(name) or self.graph.value(name, prefer_input=True)

    def values_at(self, position: int) -> dict[str, str]:
        """What each blob name means once the layers before the position have run."""
        names = self.graph.blob_names
        return {names[top]: top for node in self.graph.nodes[:position] for top in node.tops if top in names}


def is_inserted(graph: Graph, node: Node) -> bool:
    return isinstance(node.layer, Split) and node.tops[0] not in graph.blob_names


def find_range(graph: Graph, lower: str | None, upper: str | None) -> LayerRange:
    """The range from `lower` to `upper`, both included. None stands for that end of the net."""
    positions = {node.name: index for index, node in enumerate(graph.nodes)}
    for name in (lower, upper):
        if name is not None and name not in list(positions):
            raise RunError(f'The net has no layer "{name}".{suggest(name, positions)} start and end name layers.')
    first, last = 0 if lower is None else positions[lower], len(positions) - 1 if upper is None else positions[upper]
    if first > last:
        raise RunError(
            f'Layer "{lower}" comes after "{upper}". Swap start and end: forward runs up the net, and backward down.'
        )

    def past_splits(position: int) -> int:
        while position < len(graph.nodes) and is_inserted(graph, graph.nodes[position]):
            position += 1
        return position

    return LayerRange(graph, past_splits(first), past_splits(last + 1))
