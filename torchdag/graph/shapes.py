"""Shape inference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torchdag import limits
from torchdag.errors import DefinitionError
from torchdag.graph.node import Node, Outlet
from torchdag.layers import Param, Shape


@contextmanager
def explaining(node: Node, bottoms: Sequence[Shape]) -> Iterator[None]:
    """Add the layer and its bottoms' shapes to a complaint."""
    try:
        yield
    except DefinitionError as error:
        given = ", ".join(f'"{name}" {shape}' for name, shape in zip(node.bottom_names, bottoms, strict=False))
        raise DefinitionError(f"{node}: {error}" + (f" Its bottoms: {given}." if given else "")) from None


def node_shapes(node: Node, bottoms: Sequence[Shape]) -> tuple[list[Shape], list[Param]]:
    with explaining(node, bottoms):
        tops = [tuple(shape) for shape in node.layer.top_shapes(bottoms, len(node.tops))]
        params = [param._replace(shape=tuple(param.shape)) for param in node.layer.params(bottoms)]
        for shape in tops:
            limits.check_shape(shape, "a top")
        for param in params:
            limits.check_shape(param.shape, "a parameter")
    if len(tops) != len(node.tops):
        raise DefinitionError(f"{node}: top_shapes gave {len(tops)} shape(s) for {len(node.tops)} top(s).")
    return tops, params


def frame_count(sequences: Sequence[Sequence[int]]) -> int:
    lengths = [shape[0] if shape else None for shape in sequences]
    if None in lengths or any(length != lengths[0] for length in lengths):
        raise DefinitionError(f"its sequences must all have the same length on their first axis, not {lengths}.")
    limits.FRAMES.check(sequences[0][0], "each sequence")
    return sequences[0][0]


def outlet_shape(outlet: Outlet, frame: Shape, count: int) -> Shape:
    return (count, *frame) if outlet.kind == "stacked" else frame
