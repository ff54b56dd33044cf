"""What a net shows of itself: its layers, and the table that `print` gives."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchdag.graph.backward import default_parameters, diff_flow
from torchdag.graph.cut import whole
from torchdag.graph.graph import Graph
from torchdag.graph.node import Node
from torchdag.graph.parameters import Parameter

FLOAT_BYTES = 4


@dataclass(frozen=True)
class LayerInfo:
    name: str
    type: str
    bottoms: tuple[str, ...]
    tops: tuple[str, ...]
    needs_backward: bool


def _rows(graph: Graph) -> Iterator[tuple[Graph, Node, LayerInfo]]:
    """Each layer, followed by those that it shows inside it."""
    seeded = graph.outputs if graph.force_backward else ()
    needs = {node.name for node in diff_flow(graph, whole(graph), seeded, (), default_parameters(graph)).needs}
    named = {*graph.blob_names, *graph.blobs}

    def names(values: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(graph.blob_names.get(value, value) for value in values if value in named)

    for node in graph.nodes:
        yield (
            graph,
            node,
            LayerInfo(node.name, node.layer.type, names(node.bottoms), names(node.tops), node.name in needs),
        )
        if node.inside is not None:
            learning = node.inside.learning() if node.name in needs else ()
            for inner in node.inside.graph.nodes:
                if node.inside.outline.operators and not inner.is_input:
                    info = LayerInfo(inner.name, inner.layer.type, inner.bottoms, inner.tops, inner.name in learning)
                    yield node.inside.graph, inner, info


def list_layers(graph: Graph) -> tuple[LayerInfo, ...]:
    return tuple(info for _, _, info in _rows(graph))


def format_table(graph: Graph) -> str:
    rows = [("layer", "type", "bottoms", "tops", "parameters", "backward")]
    counted: set[Parameter] = set()
    for owner, node, info in _rows(graph):
        uses = owner.uses[node.name]
        params = {graph.slots[use.slot] for use in uses} if owner is graph else set()
        sizes = [math.prod(it.shape) for it in (params if owner is graph else [use.param for use in uses])]
        count = f"{sum(sizes):,}" if sizes else ""
        shapes = ["x".join(map(str, owner.shapes[top])) or "scalar" for top in node.tops]
        tops = [f"{name} [{shape}]" for name, shape in zip(info.tops or ("loss",), shapes, strict=False)]
        if info.type == "Split" and node.tops[0] not in owner.blob_names:
            tops = [f"{len(tops)} x [{shapes[0]}]"]
        count += " (shared)" if params & counted else ""
        counted |= params
        name, backward = info.name if owner is graph else f"  {info.name}", "yes" if info.needs_backward else "no"
        rows.append((name, info.type, ", ".join(info.bottoms), ", ".join(tops), count, backward))

    weights = sum(math.prod(param.shape) for param in graph.parameters)
    views = {top for node in graph.nodes if node.layer.moves_data and len(node.bottoms) == 1 for top in node.tops}
    data = sum(math.prod(graph.shapes[value]) for value in graph.blobs if value not in views)
    total = (
        f"{weights:,} parameters. Memory required in float32: {_size(weights * FLOAT_BYTES)} for parameters, "
        f"{_size(data * FLOAT_BYTES)} for the blobs that forward keeps."
    )
    return "\n".join([*align(rows), total])


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
