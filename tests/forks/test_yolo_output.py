"""Yolov3DetectionOutput against a plain loop, in a net and in ONNX."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from forks.test_rcnn import in_onnxruntime, overlap
from single_layers import OneLayer, draw
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import Yolov3DetectionOutput

ANCHORS = [(10, 14), (23, 27), (37, 58), (81, 42)]
LAYER = Yolov3DetectionOutput(
    num_classes=3, num_box=2, biases=sum(ANCHORS, ()), mask=(3, 2, 0, 1), anchors_scale=(32, 16)
)
MAPS = draw((2, 16, 2, 3), (2, 16, 4, 6))  # of an image 96 wide and 64 high


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


def loop_detections(layer):
    """As in the fork, every class of a box is a candidate."""
    rows = []
    for image in range(2):
        candidates, kept = [], []
        for values, stride, anchors in zip(MAPS, (32, 16), ((3, 2), (0, 1)), strict=True):
            for box, row, column in itertools.product(range(2), *map(range, values.shape[2:])):
                x, y, width, height, objectness, *classes = values[image, 8 * box : 8 * box + 8, row, column].tolist()
                x, y = (column + sigmoid(x)) * stride, (row + sigmoid(y)) * stride
                width, height = math.exp(width) * ANCHORS[anchors[box]][0], math.exp(height) * ANCHORS[anchors[box]][1]
                corners = [(x - width / 2) / 96, (y - height / 2) / 64, (x + width / 2) / 96, (y + height / 2) / 64]
                candidates += [(sigmoid(it) * sigmoid(objectness), i + 1, corners) for i, it in enumerate(classes)]
        for score, label, corners in sorted(candidates, reverse=True):
            is_alone = all(overlap(corners, other[3:], pixel=0) < layer.nms_threshold for other in kept)
            if score > layer.confidence_threshold and is_alone:
                kept.append([image, label, score, *corners])
        rows += kept
    return torch.tensor(rows, dtype=torch.float64).view(1, 1, -1, 7)


@pytest.mark.parametrize(("confidence", "threshold"), [(0.01, 0.45), (0.3, 0.1), (1, 0.45)])
def test_detections_match_a_loop(confidence, threshold, tmp_path):
    layer = replace(LAYER, confidence_threshold=confidence, nms_threshold=threshold)
    one, wanted = OneLayer(layer, *MAPS), loop_detections(layer).float()
    assert_close(one.forward(), wanted)
    assert td.Net.parse(one.net.to_prototxt()).to_prototxt() == one.net.to_prototxt()
    assert_close(in_onnxruntime(one.net, one.scope, one.feeds, tmp_path)["y0"], wanted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": (0, 1, 2)}, "2 masks"),
        ({"mask": (0, 1, 2, 4)}, "each anchor up to 4"),
        ({"num_classes": 4}, "18 channels"),
        ({"mask_group_num": 1, "mask": (0, 1)}, "1 bottoms"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(td.Error, match=message):
        OneLayer(replace(LAYER, **options), *MAPS)
