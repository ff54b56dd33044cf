"""The crop of HED and RCF, which finds its own offsets."""

from __future__ import annotations

from collections.abc import Sequence

from torchdag.layers.base import Layer, Shape, require
from torchdag.layers.registry import register_layer


@register_layer
class AutoCrop(Layer):
    """Cuts the first bottom down to the second's height and width, so that both show the same part of the image.

    Only the layers before it tell where that is, so the graph puts a Crop with those offsets in its place.
    """

    bottom_count = (2, 2)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(all(len(shape) == 4 for shape in bottoms), "it needs images with 4 axes.")
        return [(*bottoms[0][:2], *bottoms[1][2:])]
