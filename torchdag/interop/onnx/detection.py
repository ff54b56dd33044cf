"""SSD's priors, and its list of detections."""

from __future__ import annotations

from math import inf

import numpy as np

from torchdag import layers
from torchdag.interop.onnx.writer import Blob, Call, converts
from torchdag.layers.base import require
from torchdag.layers.forks.detection_output import _at_most


@converts(layers.PriorBox)
def prior_box(layer: layers.PriorBox, call: Call, features: Blob, image: Blob) -> str:
    call.fixed((*features.dims[2:], *image.dims[2:]))
    return call.name(layer.priors(features.shape, image.shape).astype(np.float32))


@converts(layers.DetectionOutput)
def detection_output(layer: layers.DetectionOutput, call: Call, *bottoms: Blob) -> str:
    """Up to the last step each image has the same number of rows, with a score of -inf in those that are not used."""
    offsets, scores, priors = bottoms[:3]
    nms, labels = layer.nms_param, layer.labels
    require(layer.normalized_bbox, "ONNX measures overlaps otherwise than normalized_bbox: false does.")
    require(nms.eta == 1 or nms.nms_threshold <= 0.5, f"ONNX cannot lower the threshold by an eta of {nms.eta}.")
    call.fixed(priors.dims[1:])
    count = layer.prior_count([bottom.shape for bottom in bottoms])
    candidates = _at_most(count, nms.top_k)
    most = _at_most(len(labels) * candidates, layer.keep_top_k)
    require(most, "it can detect nothing; check num_classes, top_k and keep_top_k.")

    # Each class's best: scores (images, classes, candidates), and boxes (images, classes, candidates, 4).
    by_class = call.op("Transpose", call.reshape(scores, (-1, count, layer.num_classes)), perm=[0, 2, 1])
    by_class = call.op("Gather", by_class, labels, axis=1)
    by_class = call.op("Where", call.op("Greater", by_class, layer.confidence_threshold), by_class, -inf)
    best, places = call.ops("TopK", 2, by_class, [candidates])
    if not layer.share_location:
        places = call.op("Add", call.op("Mul", places, [layer.num_classes]), np.array(labels, np.int64)[:, None])
    boxes = _pick(call, _decoded(layer, call, offsets, priors, count), call.op("Flatten", places))

    kept = _suppressed(call, boxes, best, candidates, min(nms.nms_threshold, 1), min(candidates, most))
    top_scores, places = call.ops("TopK", 2, call.reshape(kept, (-1, len(labels) * candidates)), [most])
    classes = call.op("Gather", np.repeat(np.array(labels, np.float32), candidates), places)
    ones = call.op("Expand", 1, call.op("Shape", places))
    images = call.op("CumSum", ones, np.array(0, np.int64), exclusive=1)
    columns = [call.unsqueeze(column, 1) for column in (images, classes, top_scores)]
    rows = call.reshape(call.op("Concat", *columns, _pick(call, boxes, places), axis=2), (1, 1, -1, 7))
    return call.op("Compress", rows, call.op("Greater", call.reshape(top_scores, (-1,)), -inf), axis=2)


def _pick(call: Call, boxes: str, places: str) -> str:
    """From each image's boxes (images, boxes, 4), those at its places (images, picked)."""
    return call.op("GatherElements", boxes, call.op("Tile", call.unsqueeze(places, 1), [1, 1, 4]), axis=1)


def _decoded(layer: layers.DetectionOutput, call: Call, offsets: Blob, priors: Blob, count: int) -> str:
    """(images, priors * boxes for each, 4), by the steps of `DetectionOutput.decode`."""
    moves = call.reshape(offsets, (-1, count, layer.boxes_per_prior, 4))
    parts = call.reshape(priors, (-1, priors.shape[1], count, 1, 4))
    corners = call.op("Gather", parts, np.array(0, np.int64), axis=1)
    if not layer.variance_encoded_in_target:
        moves = call.op("Mul", moves, call.op("Gather", parts, np.array(1, np.int64), axis=1))
    if layer.code_type == "CORNER":
        boxes = call.op("Add", corners, moves)
    else:
        low, high = call.ops("Split", 2, corners, axis=3)
        size = call.op("Sub", high, low)
        if layer.code_type == "CORNER_SIZE":
            boxes = call.op("Add", corners, call.op("Mul", moves, call.op("Concat", size, size, axis=3)))
        else:
            shift, growth = call.ops("Split", 2, moves, axis=3)
            centre = call.chain("Add", low, call.op("Mul", size, 0.5), call.op("Mul", shift, size))
            half = call.chain("Mul", call.op("Exp", growth), size, 0.5)
            boxes = call.op("Concat", call.op("Sub", centre, half), call.op("Add", centre, half), axis=3)
    return call.reshape(call.op("Clip", boxes, 0, 1) if layer.clip else boxes, (-1, count * layer.boxes_per_prior, 4))


def _suppressed(call: Call, boxes: str, scores: str, candidates: int, threshold: float, limit: int) -> str:
    """The scores as (images * classes, 1, candidates), with -inf for each box that a better one suppresses."""
    scores, boxes = call.reshape(scores, (-1, 1, candidates)), call.reshape(boxes, (-1, candidates, 4))
    # A box that is empty or inside out overlaps nothing. Runtimes disagree on that, so it is kept without asking them.
    low, high = call.ops("Split", 2, boxes, axis=2)
    sides = call.op("ReduceMin", call.op("Sub", high, low), axes=[2])
    has_area = call.op("Greater", call.reshape(sides, (-1, 1, candidates)), 0)
    competes = call.op("And", has_area, call.op("Greater", scores, -inf))
    # Ranks stand in for the scores, since they have no ties, and OpenCV takes no threshold below 0.
    ranks = call.op("Where", competes, np.arange(candidates, 0, -1, dtype=np.float32), -1)
    limits = [limit], np.array([threshold], np.float32), np.zeros(1, np.float32)
    chosen = call.op("NonMaxSuppression", boxes, ranks, *limits)
    return call.op("ScatterND", call.op("Where", has_area, -inf, scores), chosen, call.op("GatherND", scores, chosen))
