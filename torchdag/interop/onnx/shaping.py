"""Layers that join, cut, repeat, reshape and reorder blobs."""

from __future__ import annotations

from itertools import pairwise

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, NodeContext, converts
from torchdag.layers.base import Layer, canonical_axis
from torchdag.layers.options import as_tuple
from torchdag.layers.shaping import Reordering

_END = 2**31 - 1


@converts(layers.Split)
def split(layer: layers.Split, ctx: NodeContext, bottom: Blob) -> list[str]:
    return [bottom.name] * len(ctx.node.tops)


@converts(layers.Concat)
def concat(layer: layers.Concat, ctx: NodeContext, *bottoms: Blob) -> str:
    return ctx.op("Concat", *bottoms, axis=layer.resolved_axis(bottoms[0].shape))


@converts(layers.Slice)
def slice_(layer: layers.Slice, ctx: NodeContext, bottom: Blob) -> list[str]:
    axis, points = layer.resolved_axis(bottom.shape), as_tuple(layer.slice_point)
    if not points:
        return ctx.ops("Split", len(ctx.node.tops), bottom, axis=axis)
    return [ctx.op("Slice", bottom, [start], [end], [axis]) for start, end in pairwise((0, *points, _END))]


@converts(layers.Crop)
def crop(layer: layers.Crop, ctx: NodeContext, bottom: Blob, like: Blob) -> str:
    axes, starts = zip(*layer.crop_offsets(bottom.shape).items(), strict=True)
    sizes = ctx.shape([like.dims[axis] for axis in axes], like)
    ends = [*map(sum, zip(starts, sizes, strict=True))] if isinstance(sizes, tuple) else ctx.op("Add", sizes, starts)
    return ctx.op("Slice", bottom, starts, ends, axes)


@converts(layers.Tile)
def tile(layer: layers.Tile, ctx: NodeContext, bottom: Blob) -> str:
    tiled = canonical_axis(layer.axis, bottom.shape)
    return ctx.op("Tile", bottom, [layer.tiles if axis == tiled else 1 for axis in range(len(bottom.dims))])


@converts(layers.Flatten, layers.Reshape)
def reshape(layer: Layer, ctx: NodeContext, bottom: Blob) -> str:
    return ctx.reshape(bottom, ctx.top_dims[0])


@converts(layers.Permute, layers.Transpose)
def permute(layer: Reordering, ctx: NodeContext, bottom: Blob) -> str:
    order = layer.axis_order(bottom.shape)
    return bottom.name if order == sorted(order) else ctx.op("Transpose", bottom, perm=order)


@converts(layers.ShuffleChannel)
def shuffle_channel(layer: layers.ShuffleChannel, ctx: NodeContext, bottom: Blob) -> str:
    (channels,) = ctx.fixed(bottom.dims[1:2])
    runs = ctx.reshape(bottom, (bottom.dims[0], layer.group, channels // layer.group, *bottom.dims[2:]))
    swapped = ctx.op("Transpose", runs, perm=[0, 2, 1, *range(3, len(bottom.dims) + 1)])
    return ctx.reshape(swapped, bottom.dims, bottom)
