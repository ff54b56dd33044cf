"""Layers that join, cut, repeat, reshape and reorder blobs."""

from __future__ import annotations

from itertools import pairwise

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, Call, converts
from torchdag.layers.base import Layer, canonical_axis
from torchdag.layers.options import as_tuple

_END = 2**31 - 1


@converts(layers.Split)
def split(layer: layers.Split, call: Call, bottom: Blob) -> list[str]:
    return [bottom.name] * len(call.node.tops)


@converts(layers.Concat)
def concat(layer: layers.Concat, call: Call, *bottoms: Blob) -> str:
    return call.op("Concat", *bottoms, axis=layer._axis(bottoms[0].shape))


@converts(layers.Slice)
def slice_(layer: layers.Slice, call: Call, bottom: Blob) -> list[str]:
    axis, points = layer._axis(bottom.shape), as_tuple(layer.slice_point)
    if not points:
        return call.ops("Split", len(call.node.tops), bottom, axis=axis)
    return [call.op("Slice", bottom, [start], [end], [axis]) for start, end in pairwise((0, *points, _END))]


@converts(layers.Crop)
def crop(layer: layers.Crop, call: Call, bottom: Blob, like: Blob) -> str:
    axes, starts = zip(*layer._offsets(bottom.shape).items(), strict=True)
    sizes = call.shape([like.dims[axis] for axis in axes], like)
    ends = [*map(sum, zip(starts, sizes, strict=True))] if isinstance(sizes, tuple) else call.op("Add", sizes, starts)
    return call.op("Slice", bottom, starts, ends, axes)


@converts(layers.Tile)
def tile(layer: layers.Tile, call: Call, bottom: Blob) -> str:
    tiled = canonical_axis(layer.axis, bottom.shape)
    return call.op("Tile", bottom, [layer.tiles if axis == tiled else 1 for axis in range(len(bottom.dims))])


@converts(layers.Flatten, layers.Reshape)
def reshape(layer: Layer, call: Call, bottom: Blob) -> str:
    return call.reshape(bottom, call.top_dims[0])


@converts(layers.Permute)
def permute(layer: layers.Permute, call: Call, bottom: Blob) -> str:
    return call.op("Transpose", bottom, perm=layer._axes(bottom.shape)) if layer.order else bottom.name


@converts(layers.ShuffleChannel)
def shuffle_channel(layer: layers.ShuffleChannel, call: Call, bottom: Blob) -> str:
    (channels,) = call.fixed(bottom.dims[1:2])
    runs = call.reshape(bottom, (bottom.dims[0], layer.group, channels // layer.group, *bottom.dims[2:]))
    swapped = call.op("Transpose", runs, perm=[0, 2, 1, *range(3, len(bottom.dims) + 1)])
    return call.reshape(swapped, bottom.dims, bottom)
