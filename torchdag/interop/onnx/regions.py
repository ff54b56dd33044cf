"""The R-CNN family: proposing regions, and pooling over them."""

from __future__ import annotations

from math import inf, prod

import numpy as np

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, NodeContext, converts


@converts(layers.Proposal)
def proposal(layer: layers.Proposal, ctx: NodeContext, scores: Blob, offsets: Blob, info: Blob) -> list[str]:
    """By the steps of `Proposal.forward`. Up to the last one, a box that is too small stays, with a score of -inf."""
    channels, rows, columns = ctx.fixed(scores.dims[1:])
    centres, sizes = (part.astype(np.float32) for part in layer.anchors(rows, columns))
    count, values = len(sizes), prod(ctx.fixed(info.dims[1:]))
    objects = ctx.op("Slice", scores, [channels // 2], [channels], [1])
    objects = ctx.reshape(ctx.op("Transpose", objects, perm=[0, 2, 3, 1]), (-1, count, 1))
    moves = ctx.reshape(ctx.op("Transpose", offsets, perm=[0, 2, 3, 1]), (-1, count, 4))
    shift, growth = ctx.ops("Split", 2, moves, axis=2)
    centre = ctx.op("Add", centres, ctx.op("Mul", shift, sizes))
    half = ctx.op("Mul", ctx.op("Exp", growth), sizes / 2)

    facts = ctx.reshape(info, (-1, 1, values))
    last = ctx.op("Sub", ctx.op("Gather", facts, [1, 0], axis=2), 1)
    low, high = (ctx.op("Min", ctx.op("Relu", ctx.op(kind, centre, half)), last) for kind in ("Sub", "Add"))
    least = ctx.op("Mul", ctx.op("Gather", facts, [min(values - 1, 3), 2], axis=2), layer.min_size)
    spare = ctx.op("ReduceMin", ctx.op("Sub", ctx.op("Add", ctx.op("Sub", high, low), 1), least), axes=[2])
    objects = ctx.op("Where", ctx.op("GreaterOrEqual", spare, 0), objects, -inf)

    candidates = min(count, layer.pre_nms_topn)
    best, places = ctx.ops("TopK", 2, objects, [candidates], axis=1)
    boxes = ctx.op("GatherElements", ctx.op("Concat", low, high, axis=2), ctx.op("Tile", places, [1, 1, 4]), axis=1)
    # Ranks stand in for the scores, since they have no ties. ONNX's boxes end just behind their last pixel.
    is_large = ctx.op("Greater", ctx.reshape(best, (-1, 1, candidates)), -inf)
    ranks = ctx.op("Where", is_large, np.arange(candidates, 0, -1, dtype=np.float32), -1)
    limits = [layer.post_nms_topn], np.array([min(layer.nms_thresh, 1)], np.float32), np.zeros(1, np.float32)
    chosen = ctx.op("NonMaxSuppression", ctx.op("Add", boxes, np.array([0, 0, 1, 1], np.float32)), ranks, *limits)
    image, kept = ctx.op("Gather", chosen, [0], axis=1), ctx.op("Gather", chosen, [0, 2], axis=1)
    regions = ctx.op("Concat", ctx.op("Cast", image, to=np.float32), ctx.op("GatherND", boxes, kept), axis=1)
    return [regions] if len(ctx.node.tops) == 1 else [regions, ctx.op("GatherND", best, kept)]


@converts(layers.ROIPooling)
def roi_pooling(layer: layers.ROIPooling, ctx: NodeContext, features: Blob, regions: Blob) -> str:
    bins = [layer.pooled_h, layer.pooled_w]
    return ctx.op("MaxRoiPool", features, _rows(ctx, regions), pooled_shape=bins, spatial_scale=layer.spatial_scale)


@converts(layers.PSROIPooling)
def psroi_pooling(layer: layers.PSROIPooling, ctx: NodeContext, features: Blob, regions: Blob) -> str:
    """A bin's sum comes from four entries of a table of running sums, which is float64 so that they cancel well."""
    height, width = ctx.fixed(features.dims[2:])
    side, channels = layer.group_size, layer.output_dim
    table = ctx.op("Cast", ctx.op("Pad", features, [0, 0, 1, 1, 0, 0, 0, 0]), to=np.float64)
    for axis in (2, 3):
        table = ctx.op("CumSum", table, np.array(axis, np.int64))
    table = ctx.reshape(table, (-1, channels, side * side * (height + 1) * (width + 1)))
    table = ctx.reshape(ctx.op("Transpose", table, perm=[0, 2, 1]), (-1, channels))

    image, xmin, ymin, xmax, ymax = ctx.ops("Split", 5, _rows(ctx, regions), axis=1)
    top, bottom = (ctx.op("Unsqueeze", edges, [2]) for edges in _bin_edges(layer, ctx, ymin, ymax, height))
    left, right = (ctx.op("Unsqueeze", edges, [1]) for edges in _bin_edges(layer, ctx, xmin, xmax, width))
    first_plane = ctx.op("Mul", ctx.unsqueeze(ctx.indices(Blob(image, ())), 1), [side * side])
    planes = ctx.op("Add", first_plane, np.arange(side * side, dtype=np.int64).reshape(side, side))

    def strip(row: str) -> str:
        """The sums over the bins' columns, from the top of the map down to a row."""
        start = ctx.op("Mul", ctx.op("Add", ctx.op("Mul", planes, [height + 1]), row), [width + 1])
        return ctx.op("Sub", *(ctx.op("Gather", table, ctx.op("Add", start, column)) for column in (right, left)))

    sums = ctx.op("Cast", ctx.op("Sub", strip(bottom), strip(top)), to=np.float32)
    areas = ctx.op("Cast", ctx.op("Mul", ctx.op("Sub", bottom, top), ctx.op("Sub", right, left)), to=np.float32)
    return ctx.op("Transpose", ctx.op("Div", sums, ctx.unsqueeze(ctx.op("Max", areas, 1), 1)), perm=[0, 3, 1, 2])


def _bin_edges(layer: layers.PSROIPooling, ctx: NodeContext, first: str, last: str, size: int) -> list[str]:
    """Where the bins start and end along one axis, as int64 (regions, bins)."""
    start = ctx.op("Mul", _rounded(ctx, first), layer.spatial_scale)
    end = ctx.op("Mul", ctx.op("Add", _rounded(ctx, last), 1), layer.spatial_scale)
    bin_size = ctx.op("Div", ctx.op("Max", ctx.op("Sub", end, start), 0.1), layer.group_size)
    steps, edges = np.arange(layer.group_size, dtype=np.float32), []
    for kind, multiples in (("Floor", steps), ("Ceil", steps + 1)):
        edge = ctx.op(kind, ctx.op("Add", ctx.op("Mul", bin_size, multiples), start))
        edges.append(ctx.op("Cast", ctx.op("Clip", edge, 0, size), to=np.int64))
    return edges


def _rounded(ctx: NodeContext, values: str) -> str:
    """As in C, where halves go away from zero. ONNX's Round sends them to even."""
    size = ctx.op("Abs", values)
    whole = ctx.op("Floor", size)
    goes_up = ctx.op("Cast", ctx.op("GreaterOrEqual", ctx.op("Sub", size, whole), 0.5), to=np.float32)
    return ctx.op("Mul", ctx.op("Sign", values), ctx.op("Add", whole, goes_up))


@converts(layers.ROIAlign)
def roi_align(layer: layers.ROIAlign, ctx: NodeContext, features: Blob, regions: Blob) -> str:
    """ONNX's RoiAlign samples the middles of bins, so each region grows by half a bin. It has a wider border too."""
    height, width = ctx.fixed(features.dims[2:])
    image, xmin, ymin, xmax, ymax = ctx.ops("Split", 5, _rows(ctx, regions), axis=1)
    left, right, x_counts = _sampled_span(layer, ctx, xmin, xmax, layer.pooled_w, width)
    top, bottom, y_counts = _sampled_span(layer, ctx, ymin, ymax, layer.pooled_h, height)
    boxes, images = ctx.op("Concat", left, top, right, bottom, axis=1), ctx.op("Squeeze", image, [1])
    grid = {"output_height": layer.pooled_h + 1, "output_width": layer.pooled_w + 1}
    samples = ctx.op("RoiAlign", features, boxes, ctx.indices(Blob(images, ())), sampling_ratio=1, **grid)
    counts = ctx.op("And", ctx.op("Unsqueeze", y_counts, [1, 3]), ctx.op("Unsqueeze", x_counts, [1, 2]))
    return ctx.op("Where", counts, samples, 0)


def _sampled_span(
    layer: layers.ROIAlign, ctx: NodeContext, first: str, last: str, bins: int, size: int
) -> tuple[str, str, str]:
    """Along one axis, where the grown regions start and end on the map, and which of their points count."""
    pad = ctx.op("Mul", ctx.op("Add", ctx.op("Sub", last, first), 1), layer.pad_ratio)
    start = ctx.affine(ctx.op("Sub", first, pad), layer.spatial_scale, -0.5)
    end = ctx.affine(ctx.op("Add", last, pad), layer.spatial_scale, -0.5)
    bin_size = ctx.op("Div", ctx.op("Sub", end, start), bins)
    points = ctx.op("Add", ctx.op("Mul", bin_size, np.arange(bins + 1, dtype=np.float32)), start)
    inside = ctx.op("GreaterOrEqual", points, -0.5), ctx.op("LessOrEqual", points, size - 0.5)
    counts = ctx.chain("And", ctx.op("Greater", end, start), *inside)
    # RoiAlign takes off half a pixel itself.
    return (
        ctx.op("Add", start, ctx.affine(bin_size, -0.5, 0.5)),
        ctx.op("Add", end, ctx.affine(bin_size, 0.5, 0.5)),
        counts,
    )


def _rows(ctx: NodeContext, regions: Blob) -> str:
    return regions.name if regions.dims[1:] == (5,) else ctx.reshape(regions, (-1, 5))
