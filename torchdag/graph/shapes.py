"""Shape inference."""

from __future__ import annotations

from collections.abc import Sequence

from torchdag.errors import DefinitionError
from torchdag.graph.node import Node
from torchdag.layers import Param, Shape


def infer_shapes(nodes: Sequence[Node]) -> tuple[dict[str, Shape], dict[str, Sequence[Param]]]:
    """The shape of each value and the parameters of each layer, for the declared input shapes."""
    shapes: dict[str, Shape] = {}
    params: dict[str, Sequence[Param]] = {}
    for node in nodes:
        tops, params[node.name] = node_shapes(node, [shapes[bottom] for bottom in node.bottoms])
        shapes.update(zip(node.tops, tops, strict=True))
    return shapes, params


def node_shapes(node: Node, bottoms: Sequence[Shape]) -> tuple[list[Shape], list[Param]]:
    try:
        tops = [tuple(shape) for shape in node.layer.top_shapes(bottoms, len(node.tops))]
        params = [param._replace(shape=tuple(param.shape)) for param in node.layer.params(bottoms)]
    except DefinitionError as error:
        given = ", ".join(f'"{name}" {shape}' for name, shape in zip(node.bottoms, bottoms, strict=True))
        raise DefinitionError(f"{node}: {error}" + (f" Its bottoms: {given}." if given else "")) from None
    if len(tops) != len(node.tops):
        raise DefinitionError(f"{node}: top_shapes gave {len(tops)} shape(s) for {len(node.tops)} top(s).")
    return tops, params
