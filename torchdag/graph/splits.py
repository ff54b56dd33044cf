"""Give each use of a value its own top of a Split, so that no other layer has to sum diffs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torchdag.graph.node import Node
from torchdag.layers import Split


def insert_splits(nodes: Sequence[Node], blob_names: Mapping[str, str]) -> list[Node]:
    """Names and places follow Caffe. A loss weight counts as a use, and moves to the Split's first top."""
    uses = Counter(bottom for node in nodes for bottom in node.bottoms)
    taken = {name for node in nodes for name in (node.name, *node.tops)}
    branches: dict[str, Iterator[str]] = {}
    result = []
    for node in nodes:
        splits, weights = [], list(node.loss_weights)
        for index, (top, weight) in enumerate(zip(node.tops, node.loss_weights, strict=True)):
            count = uses[top] + bool(weight)
            if count < 2:
                continue
            name = _free_name(f"{blob_names.get(top, top)}_{node.name}_{index}_split", taken)
            tops = tuple(_free_name(f"{name}_{branch}", taken) for branch in range(count))
            splits.append(Node(name, Split(), (top,), tops, (weight,) + (0.0,) * (count - 1), (True,)))
            branches[top] = iter(tops[bool(weight) :])
            weights[index] = 0.0
        bottoms = tuple(next(branches[bottom]) if bottom in branches else bottom for bottom in node.bottoms)
        result += [replace(node, bottoms=bottoms, loss_weights=tuple(weights)), *splits]
    return result


def _free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
