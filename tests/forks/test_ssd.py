"""PriorBox and DetectionOutput against worked examples and plain loops."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from layers.test_references import DTYPES, one_layer
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import DetectionOutput, NonMaximumSuppression, PriorBox

FEATURES, IMAGE = torch.zeros(2, 1, 2, 4), torch.zeros(2, 3, 30, 40)


def run(layer, *bottoms, **setting):
    net, scope, feeds = one_layer(layer, bottoms, **setting)
    assert td.Net.parse(net.to_prototxt()).to_prototxt() == net.to_prototxt()
    return net.predict(scope, feeds)["y0"]


def loop_priors(sizes, image=(40, 30), step=(10, 15), centres=((0.5, 0.5),), variance=(0.1,) * 4, cells=(4, 2)):
    """Each pair is x, then y."""
    boxes = []
    for row, column, (width, height), centre in itertools.product(range(cells[1]), range(cells[0]), sizes, centres):
        x, y = (column + centre[0]) * step[0], (row + centre[1]) * step[1]
        for sign in (-1, 1):
            boxes += [(x + sign * width / 2) / image[0], (y + sign * height / 2) / image[1]]
    return torch.tensor([[boxes, variance * (len(boxes) // 4)]], dtype=torch.float64)


@pytest.mark.parametrize(
    ("options", "sizes", "setting"),
    [
        ({"min_size": 20.5}, [(20.5, 20.5)], {}),
        (
            {"min_size": (4, 9), "max_size": (9, 16), "aspect_ratio": 4, "flip": False},
            [(4, 4), (6, 6), (8, 2), (9, 9), (12, 12), (18, 4.5)],
            {},
        ),
        (
            {"min_size": 6, "aspect_ratio": (1, 4, 0.25, 4, 9)},
            [(6, 6), (12, 3), (3, 12), (18, 2), (2, 18)],
            {},
        ),
        ({"width": (3, 5), "height": (7, 2), "variance": 0.3}, [(3, 7), (5, 2)], {"variance": (0.3,) * 4}),
        ({"min_size": 6, "variance": (1, 2, 3, 4)}, [(6, 6)], {"variance": (1, 2, 3, 4)}),
        ({"min_size": 6, "step": 8, "offset": 0}, [(6, 6)], {"step": (8, 8), "centres": [(0, 0)]}),
        ({"min_size": 6, "step_h": 3, "step_w": 5}, [(6, 6)], {"step": (5, 3)}),
        ({"min_size": 6, "img_size": 100}, [(6, 6)], {"image": (100, 100), "step": (25, 50)}),
        ({"min_size": 6, "img_h": 10, "img_w": 80}, [(6, 6)], {"image": (80, 10), "step": (20, 5)}),
        (
            {"min_size": (6, 8), "offset_h": (0.1, 0.7), "offset_w": (0.2, 0.9)},
            [(6, 6), (8, 8)],
            {"centres": [(0.2, 0.1), (0.9, 0.7)]},
        ),
    ],
)
def test_prior_box(options, sizes, setting):
    assert_close(run(PriorBox(**options), FEATURES, IMAGE), loop_priors(sizes, **setting))


def test_prior_box_clips_only_when_asked_and_never_the_variances():
    wanted = loop_priors([(50, 50)], variance=(2,) * 4)
    assert_close(run(PriorBox(min_size=50, variance=2), FEATURES, IMAGE), wanted)
    wanted[0, 0].clamp_(0, 1)
    assert_close(run(PriorBox(min_size=50, variance=2, clip=True), FEATURES, IMAGE), wanted)


@pytest.mark.parametrize("dtype", DTYPES)
def test_priors_follow_the_fed_shapes_and_cannot_be_spoilt(dtype, device):
    net, scope, feeds = one_layer(PriorBox(min_size=6), [FEATURES, IMAGE], dtype, device)
    for _ in range(2):
        for call in (net.predict, net.forward):
            top = call(scope, feeds)["y0"]
            assert_close(top, loop_priors([(6, 6)]).to(device, dtype))
            top.zero_()
        scope["y0"].data.zero_()
    wanted = loop_priors([(6, 6)], step=(40, 10), cells=(1, 3))
    assert_close(net.predict(scope, feeds | {"x0": torch.zeros(0, 1, 3, 1)})["y0"], wanted.to(device, dtype))


def loop_decode(layer, offset, prior, variance):
    pixel = 0 if layer.normalized_bbox else 1
    if not layer.variance_encoded_in_target:
        offset = [value * factor for value, factor in zip(offset, variance, strict=True)]
    size = [prior[2] - prior[0] + pixel, prior[3] - prior[1] + pixel]
    if layer.code_type == "CENTER_SIZE":
        box = [
            prior[axis] + size[axis] * (0.5 + offset[axis] + side * math.exp(offset[axis + 2]))
            for side in (-0.5, 0.5)
            for axis in (0, 1)
        ]
    else:
        box = [prior[i] + offset[i] * (size[i % 2] if layer.code_type == "CORNER_SIZE" else 1) for i in range(4)]
    bounds = (1, 1) if layer.normalized_bbox else (39, 29)
    return [min(max(value, 0), bounds[i % 2]) for i, value in enumerate(box)] if layer.clip else box


def loop_overlap(first, second, pixel):
    def area(box):
        return 0 if box[2] < box[0] or box[3] < box[1] else (box[2] - box[0] + pixel) * (box[3] - box[1] + pixel)

    shared = area([*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])])
    return shared and shared / (area(first) + area(second) - shared)


def loop_detect(layer, offsets, scores, priors):
    corners, variances = priors.view(2, -1, 4).tolist()
    offsets = offsets.view(len(offsets), len(corners), -1, 4).tolist()
    scores = scores.view(len(scores), len(corners), -1).tolist()
    nms, rows = layer.nms_param, []
    for image in range(len(offsets)):
        found = []
        for label in sorted(set(range(layer.num_classes)) - {layer.background_label_id}):
            ranked = sorted(enumerate(row[label] for row in scores[image]), key=lambda pair: -pair[1])
            kept, threshold = [], nms.nms_threshold
            for prior, score in ranked if nms.top_k < 0 else ranked[: nms.top_k]:
                offset = offsets[image][prior][0 if layer.share_location else label]
                box = loop_decode(layer, offset, corners[prior], variances[prior])
                overlaps = (loop_overlap(box, other, not layer.normalized_bbox) for other in kept)
                if score > layer.confidence_threshold and all(overlap <= threshold for overlap in overlaps):
                    kept.append(box)
                    found.append([image, label, score, *box])
                    threshold *= nms.eta if threshold > 0.5 else 1
        rows += sorted(found, key=lambda row: -row[2])[: None if layer.keep_top_k < 0 else layer.keep_top_k]
    return torch.tensor(rows, dtype=torch.float64).view(1, 1, -1, 7)


def draw_bottoms(layer, count=150):
    """More priors than suppression takes at once, and scores with ties."""
    generator = torch.Generator().manual_seed(0)
    start, size, variances = torch.rand(3, count, 4, generator=generator, dtype=torch.float64)
    corners = torch.cat([start[:, :2] - 0.1, start[:, :2] + 0.4 * size[:, :2]], 1)
    priors = torch.stack([corners * (1 if layer.normalized_bbox else 35), variances]).view(1, 2, -1)
    offsets = torch.randn(2, count * (4 if layer.share_location else 12), generator=generator, dtype=torch.float64)
    return offsets * 0.1, torch.randint(64, (2, count * 3), generator=generator).double() / 64, priors


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"code_type": "CORNER"},
        {"code_type": "CORNER_SIZE"},
        {"variance_encoded_in_target": True},
        {"share_location": False},
        {"background_label_id": 1},
        {"background_label_id": -1, "keep_top_k": 40},
        {"keep_top_k": 3},
        {"keep_top_k": 0},
        {"confidence_threshold": 0.5},
        {"confidence_threshold": 1},
        {"clip": True},
        {"normalized_bbox": False},
        {"normalized_bbox": False, "clip": True},
        {"nms_param": NonMaximumSuppression(top_k=20)},
        {"nms_param": NonMaximumSuppression(nms_threshold=0)},
        {"nms_param": NonMaximumSuppression(nms_threshold=0.8, eta=0.99)},
    ],
    ids=str,
)
def test_detection_output(options):
    layer = replace(DetectionOutput(num_classes=3, code_type="CENTER_SIZE"), **options)
    bottoms = draw_bottoms(layer)
    assert_close(run(layer, *bottoms, IMAGE), loop_detect(layer, *bottoms))


@pytest.mark.parametrize("dtype", DTYPES)
def test_detections_of_a_worked_example(dtype, device):
    corners = [0, 0, 0.5, 0.5, 0, 0, 0.5, 0.375, 0.5, 0.5, 0.75, 0.75]  # the first two overlap
    bottoms = [torch.zeros(1, 12), torch.tensor([[0, 0.5, 0, 0.75, 0, 0.25]]), torch.tensor([[corners, [0.5] * 12]])]
    bottoms[0][0, -1] = 0.25
    net, scope, feeds = one_layer(DetectionOutput(num_classes=2, confidence_threshold=0.125), bottoms, dtype, device)
    assert net.shapes["y0"] == (1, 1, 3, 7)
    wanted = [[0, 1, 0.75, 0, 0, 0.5, 0.375], [0, 1, 0.25, 0.5, 0.5, 0.75, 0.875]]
    assert net.predict(scope, feeds)["y0"].tolist() == [[wanted]]
    assert net.predict(scope, feeds | {"x1": torch.full((1, 6), math.nan)})["y0"].shape == (1, 1, 0, 7)
    assert net.predict(scope, feeds | {"x0": torch.zeros(0, 12), "x1": torch.zeros(0, 6)})["y0"].shape == (1, 1, 0, 7)
    with pytest.raises(td.Error, match="tested.*3 priors need 6 scores for each image, not 8"):
        net.predict(scope, feeds | {"x1": torch.zeros(1, 8)})
    assert net.forward(scope, feeds)["y0"].tolist() == [[wanted]]


def test_a_detector_runs_at_any_size_and_its_trunk_takes_a_diff():
    net = td.Net.parse("""
        input: "data" input_shape { dim: 1 dim: 1 dim: 4 dim: 4 }
        layer { name: "head" type: "Convolution" bottom: "data" top: "head"
                convolution_param { num_output: 6 kernel_size: 2 stride: 2 weight_filler { type: "xavier" } } }
        layer { name: "last" type: "Permute" bottom: "head" top: "last" permute_param { order: [0, 2, 3, 1] } }
        layer { name: "cut" type: "Slice" bottom: "last" top: "loc" top: "conf" slice_param { axis: 3 slice_point: 4 } }
        layer { name: "priors" type: "PriorBox" bottom: "head" bottom: "data" top: "priors"
                prior_box_param { min_size: 3 } }
        layer { name: "out" type: "DetectionOutput" bottom: "loc" bottom: "conf" bottom: "priors" top: "out"
                detection_output_param {
                    num_classes: 2 nms_param { nms_threshold: 0.1 } visualize: true visualize_threshold: 0.5
                    save_output_param { output_directory: "results" resize_param { resize_mode: WARP } } } }
    """)
    scope, generator = td.Scope(dtype=torch.float64), torch.Generator().manual_seed(0)
    net.init(scope, seed=0)
    layer = DetectionOutput(num_classes=2, nms_param=NonMaximumSuppression(nms_threshold=0.1))
    for shape in ((1, 1, 4, 4), (2, 1, 6, 10)):
        out = net.forward(scope, {"data": torch.randn(shape, generator=generator)})["out"]
        assert_close(out, loop_detect(layer, *(scope[name].data.contiguous() for name in ("loc", "conf", "priors"))))
        net.zero_diffs(scope)
        net.backward(scope, {"conf": torch.ones_like(scope["conf"].data)})
        cells = math.prod(shape) // 4
        assert net.params(scope)["head"][1].diff.tolist() == [0, 0, 0, 0, cells, cells]
