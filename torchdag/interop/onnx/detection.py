"""SSD's priors, and the lists of detections of SSD and YOLO."""

from __future__ import annotations

from math import inf, prod

import numpy as np
import torch

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, NodeContext, converts
from torchdag.layers.base import require
from torchdag.layers.forks.detection_output import at_most


@converts(layers.PriorBox, layers.PriorBoxClustered)
def prior_box(layer: layers.PriorBox, ctx: NodeContext, features: Blob, image: Blob) -> str:
    ctx.fixed((*features.dims[2:], *image.dims[2:]))
    return ctx.name(layer.priors(features.shape, image.shape, torch.float32, torch.device("cpu")).numpy())


@converts(layers.DetectionOutput)
def detection_output(layer: layers.DetectionOutput, ctx: NodeContext, *bottoms: Blob) -> str:
    """Up to the last step each image has the same number of rows, with a score of -inf in those that are not used."""
    offsets, scores, priors = bottoms[:3]
    nms, labels = layer.nms_param, layer.labels
    require(layer.normalized_bbox, "ONNX measures overlaps otherwise than normalized_bbox: false does.")
    require(nms.eta == 1 or nms.nms_threshold <= 0.5, f"ONNX cannot lower the threshold by an eta of {nms.eta}.")
    ctx.fixed(priors.dims[1:])
    count = layer.prior_count([bottom.shape for bottom in bottoms])
    candidates = at_most(count, nms.top_k)
    most = at_most(len(labels) * candidates, layer.keep_top_k)
    require(most, "it can detect nothing; check num_classes, top_k and keep_top_k.")

    # Each class's best: scores (images, classes, candidates), and boxes (images, classes, candidates, 4).
    by_class = ctx.op("Transpose", ctx.reshape(scores, (-1, count, layer.num_classes)), perm=[0, 2, 1])
    by_class = ctx.op("Gather", by_class, labels, axis=1)
    by_class = ctx.op("Where", ctx.op("Greater", by_class, layer.confidence_threshold), by_class, -inf)
    best, places = ctx.ops("TopK", 2, by_class, [candidates])
    if not layer.share_location:
        places = ctx.op("Add", ctx.op("Mul", places, [layer.num_classes]), np.array(labels, np.int64)[:, None])
    boxes = _pick(ctx, _decoded(layer, ctx, offsets, priors, count), ctx.op("Flatten", places))

    kept = _suppressed(ctx, boxes, best, candidates, min(nms.nms_threshold, 1), min(candidates, most))
    top_scores, places = ctx.ops("TopK", 2, ctx.reshape(kept, (-1, len(labels) * candidates)), [most])
    classes = ctx.op("Gather", np.repeat(np.array(labels, np.float32), candidates), places)
    ones = ctx.op("Expand", 1, ctx.op("Shape", places))
    images = ctx.op("CumSum", ones, np.array(0, np.int64), exclusive=1)
    columns = [ctx.unsqueeze(column, 1) for column in (images, classes, top_scores)]
    rows = ctx.reshape(ctx.op("Concat", *columns, _pick(ctx, boxes, places), axis=2), (1, 1, -1, 7))
    return ctx.op("Compress", rows, ctx.op("Greater", ctx.reshape(top_scores, (-1,)), -inf), axis=2)


@converts(layers.Yolov3DetectionOutput)
def yolo_output(layer: layers.Yolov3DetectionOutput, ctx: NodeContext, *maps: Blob) -> str:
    channels, parts = 5 + layer.num_classes, []
    for blob in maps:
        area = prod(ctx.fixed(blob.dims[2:]))
        by_cell = ctx.op("Transpose", ctx.reshape(blob, (-1, layer.num_box, channels, area)), perm=[0, 1, 3, 2])
        parts.append(ctx.reshape(by_cell, (-1, layer.num_box * area, channels)))
    values = ctx.op("Concat", *parts, axis=1)
    shift, growth, objectness, classes = ctx.ops("Split", 4, values, [2, 2, 1, layer.num_classes], axis=2)
    corners, cells, sizes = layer.anchors([blob.shape for blob in maps]).astype(np.float32)
    centre = ctx.op("Add", corners, ctx.op("Mul", ctx.op("Sigmoid", shift), cells))
    half = ctx.op("Mul", ctx.op("Exp", growth), sizes / 2)
    boxes = ctx.op("Concat", ctx.op("Sub", centre, half), ctx.op("Add", centre, half), axis=2)
    scores = ctx.op("Mul", ctx.op("Sigmoid", ctx.op("ReduceMax", classes, axes=[2])), ctx.op("Sigmoid", objectness))
    labels = ctx.op("Add", ctx.op("Cast", ctx.op("ArgMax", classes, axis=2), to=np.float32), 1)

    thresholds = (np.array([it], np.float32) for it in (layer.nms_threshold, layer.confidence_threshold))
    chosen = ctx.op("NonMaxSuppression", boxes, ctx.op("Transpose", scores, perm=[0, 2, 1]), [len(sizes)], *thresholds)
    images = ctx.op("Cast", ctx.op("Gather", chosen, [0], axis=1), to=np.float32)
    rows = ctx.op("GatherND", ctx.op("Concat", labels, scores, boxes, axis=2), ctx.op("Gather", chosen, [0, 2], axis=1))
    return ctx.op("Unsqueeze", ctx.op("Concat", images, rows, axis=1), [0, 1])


def _pick(ctx: NodeContext, boxes: str, places: str) -> str:
    """From each image's boxes (images, boxes, 4), those at its places (images, picked)."""
    return ctx.op("GatherElements", boxes, ctx.op("Tile", ctx.unsqueeze(places, 1), [1, 1, 4]), axis=1)


def _decoded(layer: layers.DetectionOutput, ctx: NodeContext, offsets: Blob, priors: Blob, count: int) -> str:
    """(images, priors * boxes for each, 4), by the steps of `DetectionOutput.decode`."""
    moves = ctx.reshape(offsets, (-1, count, layer.boxes_per_prior, 4))
    parts = ctx.reshape(priors, (-1, priors.shape[1], count, 1, 4))
    corners = ctx.op("Gather", parts, np.array(0, np.int64), axis=1)
    if not layer.variance_encoded_in_target:
        moves = ctx.op("Mul", moves, ctx.op("Gather", parts, np.array(1, np.int64), axis=1))
    if layer.code_type == "CORNER":
        boxes = ctx.op("Add", corners, moves)
    else:
        low, high = ctx.ops("Split", 2, corners, axis=3)
        size = ctx.op("Sub", high, low)
        if layer.code_type == "CORNER_SIZE":
            boxes = ctx.op("Add", corners, ctx.op("Mul", moves, ctx.op("Concat", size, size, axis=3)))
        else:
            shift, growth = ctx.ops("Split", 2, moves, axis=3)
            centre = ctx.chain("Add", low, ctx.op("Mul", size, 0.5), ctx.op("Mul", shift, size))
            half = ctx.chain("Mul", ctx.op("Exp", growth), size, 0.5)
            boxes = ctx.op("Concat", ctx.op("Sub", centre, half), ctx.op("Add", centre, half), axis=3)
    return ctx.reshape(ctx.op("Clip", boxes, 0, 1) if layer.clip else boxes, (-1, count * layer.boxes_per_prior, 4))


def _suppressed(ctx: NodeContext, boxes: str, scores: str, candidates: int, threshold: float, limit: int) -> str:
    """The scores as (images * classes, 1, candidates), with -inf for each box that a better one suppresses."""
    scores, boxes = ctx.reshape(scores, (-1, 1, candidates)), ctx.reshape(boxes, (-1, candidates, 4))
    # A box that is empty or inside out overlaps nothing. Runtimes disagree on that, so it is kept without asking them.
    low, high = ctx.ops("Split", 2, boxes, axis=2)
    sides = ctx.op("ReduceMin", ctx.op("Sub", high, low), axes=[2])
    has_area = ctx.op("Greater", ctx.reshape(sides, (-1, 1, candidates)), 0)
    competes = ctx.op("And", has_area, ctx.op("Greater", scores, -inf))
    # Ranks stand in for the scores, since they have no ties, and OpenCV takes no threshold below 0.
    ranks = ctx.op("Where", competes, np.arange(candidates, 0, -1, dtype=np.float32), -1)
    limits = [limit], np.array([threshold], np.float32), np.zeros(1, np.float32)
    chosen = ctx.op("NonMaxSuppression", boxes, ranks, *limits)
    return ctx.op("ScatterND", ctx.op("Where", has_area, -inf, scores), chosen, ctx.op("GatherND", scores, chosen))
