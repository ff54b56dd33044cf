"""Where the pixels of one blob lie in another, which follows from the windows of the layers that made them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from itertools import takewhile

from torchdag.errors import DefinitionError
from torchdag.graph.node import Node
from torchdag.graph.shapes import explaining
from torchdag.layers import AutoCrop, Concat, Convolution, Crop, Deconvolution, Pooling, Shape, Slice, Split
from torchdag.layers.base import require


def aligned(node: Node, earlier: Sequence[Node], shapes: Mapping[str, Shape]) -> Node:
    """The node, with a Crop in place of an AutoCrop."""
    if isinstance(node.layer, AutoCrop):
        with explaining(node, [shapes[value] for value in node.bottoms]):
            return replace(node, layer=Crop(offset=_offsets(_paths(node, earlier), shapes)))
    if isinstance(node.layer, Crop) and node.layer.axis == 2 and not node.layer.offset:
        with suppress(DefinitionError):
            _warn_if_shifted(node, _paths(node, earlier), shapes)
    return node


def _warn_if_shifted(node: Node, paths: Sequence[Sequence[Node]], shapes: Mapping[str, Shape]) -> None:
    """A net of HED's fork is also one of Caffe's, with another meaning. Its mark is a Crop after a Deconvolution."""
    if any(isinstance(step.layer, Deconvolution) for step in paths[0]) and any(offsets := _offsets(paths, shapes)):
        warnings.warn(
            f"{node} has no offset, so as in Caffe it cuts from the corner, which shifts its top by {offsets} pixels "
            'against its second bottom. If the net is from HED or an early FCN, change the type to "AutoCrop". '
            "If the corner is meant, write crop_param { offset: 0 }.",
            stacklevel=2,
        )


def _paths(node: Node, earlier: Sequence[Node]) -> list[list[Node]]:
    """For each of the two bottoms, the layers to it from the last blob that both come from, along first bottoms."""
    writers = {top: writer for writer in earlier for top in writer.tops}

    def lineage(value: str) -> Iterator[str]:
        yield value
        while writers[value].bottoms:
            yield (value := writers[value].bottoms[0])

    lineages = [list(lineage(value)) for value in node.bottoms]
    common = set(lineages[0]).intersection(lineages[1])
    require(common, "its bottoms come from no common blob, so nothing aligns them; use a Crop with an offset.")
    return [[writers[value] for value in takewhile(lambda it: it not in common, values)][::-1] for values in lineages]


def _offsets(paths: Sequence[Sequence[Node]], shapes: Mapping[str, Shape]) -> tuple[int, ...]:
    offsets = []
    for axis in (0, 1):
        (spacing, start), (wanted_spacing, wanted_start) = (_grid(path, shapes, axis) for path in paths)
        require(spacing == wanted_spacing, f"its bottoms differ in scale by {spacing / wanted_spacing}; resize one.")
        offset = (wanted_start - start) / spacing
        require(
            offset >= 0 and offset.denominator == 1,
            f"it would have to cut at an offset of {float(offset)}; change a pad, or use a Crop with an offset.",
        )
        offsets.append(int(offset))
    return tuple(offsets)


def _grid(path: Sequence[Node], shapes: Mapping[str, Shape], axis: int) -> tuple[Fraction, Fraction]:
    """How far apart the pixels at a path's end lie in the blob at its start, and where the first one does."""
    spacing, start = Fraction(1), Fraction(0)
    for node in path:
        step, first = _top_in_bottom(node, shapes[node.bottoms[0]], shapes[node.tops[0]], axis)
        spacing, start = spacing * step, start + spacing * first
    return spacing, start


def _top_in_bottom(node: Node, bottom: Shape, top: Shape, axis: int) -> tuple[Fraction, Fraction]:
    """The same for one layer, along the height (0) or the width (1)."""
    layer, problem = node.layer, f"it cannot follow the pixels through {node}; use a Crop with an offset."
    require(len(bottom) == len(top) == 4, problem)
    if isinstance(layer, Crop):
        return Fraction(1), Fraction(layer.crop_offsets(bottom).get(2 + axis, 0))
    if isinstance(layer, Convolution) and layer.axis in (1, -3):
        geometry = layer.geometry(bottom)
        extent, stride, pad = geometry.extent, geometry.stride, geometry.pad
    elif isinstance(layer, Pooling) and not layer.global_pooling:
        extent, stride, pad = layer.window()
    else:
        may_reorder = layer.moves_data and not isinstance(layer, Split | Concat | Slice)
        require(bottom[2:] == top[2:] and not may_reorder, problem)
        return Fraction(1), Fraction(0)
    centre = Fraction(extent[axis] - 1, 2) - pad[axis]
    if isinstance(layer, Deconvolution):
        return Fraction(1, stride[axis]), -centre / stride[axis]
    return Fraction(stride[axis]), centre
