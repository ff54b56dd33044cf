"""The layers of the R-CNN family against plain loops and torch's sampler, alone, in a detector and in ONNX."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from single_layers import OneLayer, assert_matches, draw
from torch.testing import assert_close

import torchdag as td
from torchdag.layers import PriorBox, PriorBoxClustered, Proposal, PSROIPooling, ROIAlign, ROIPooling

REGIONS = torch.tensor(
    [
        [0, 0, 0, 17, 13],  # the whole map
        [1, 0.5, 4.5, 8.5, 12.5],  # halves, which round up
        [1, -4.5, -1.3, 3, 40],  # partly outside
        [0, 30, 30, 40, 40],  # wholly outside
        [1, 8, 8, 2, 2],  # inside out
        [0, 8, 2, 8, 9],  # no width
        [0, 4.4, 4.4, 4.6, 4.6],  # within one pixel
        [1, 0.2, -0.2, 18.4, 13.8],  # less than half a pixel from the border, on either side of it
        [1, -110, 0, 2, 4],
    ]
)
FEATURES = draw((2, 18, 7, 9))[0]
POSITION_SENSITIVE = PSROIPooling(spatial_scale=0.5, output_dim=2, group_size=3)


def position_sensitive_means(features):
    def span(first, last, index, size):
        first, last = (np.float32(math.copysign(math.floor(abs(it) + 0.5), it)) for it in (first, last))
        start, end = first * np.float32(0.5), (last + np.float32(1)) * np.float32(0.5)
        step = max(end - start, np.float32(0.1)) / np.float32(3)
        edges = math.floor(np.float32(index) * step + start), math.ceil(np.float32(index + 1) * step + start)
        return slice(*(min(max(edge, 0), size) for edge in edges))

    top = features.new_zeros(len(REGIONS), 2, 3, 3)
    for row, channel, y, x in itertools.product(*map(range, top.shape)):
        image, xmin, ymin, xmax, ymax = REGIONS[row].tolist()
        pixels = features[int(image), (channel * 3 + y) * 3 + x, span(ymin, ymax, y, 7), span(xmin, xmax, x, 9)]
        top[row, channel, y, x] = pixels.sum() / max(pixels.numel(), 1)
    return top


def test_psroi_pooling_averages_each_bins_own_channels():
    assert_matches(POSITION_SENSITIVE, [FEATURES, REGIONS], lambda x, _: [position_sensitive_means(x)])


@pytest.mark.parametrize("pad_ratio", [0, 0.25])
def test_roi_align_samples_the_corners_of_the_bins(pad_ratio):
    def samples(features, regions):
        tops = []
        for image, *corners in regions.tolist():
            low, high = torch.tensor(corners, dtype=torch.float64).view(2, 2)
            pad = (high - low + 1) * pad_ratio
            low, high = ((it * 0.5 / torch.tensor([9, 7]) * 2 - 1).tolist() for it in (low - pad, high + pad))
            xs, ys = (torch.linspace(*it, dtype=torch.float64) for it in zip(low, high, (4, 3), strict=True))
            grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)
            top = torch.nn.functional.grid_sample(features[None, int(image)], grid[None], "bilinear", "border", False)
            tops.append(top * (grid.abs() <= 1).all(-1) * (xs[0] < xs[-1]) * (ys[0] < ys[-1]))
        return [torch.cat(tops)]

    layer = ROIAlign(pooled_h=2, pooled_w=3, spatial_scale=0.5, pad_ratio=pad_ratio)
    assert_matches(layer, [FEATURES, REGIONS.double()], samples)


@pytest.mark.parametrize("layer", [POSITION_SENSITIVE, ROIAlign(pooled_h=2, pooled_w=3)], ids=lambda it: it.type)
def test_a_pixel_reaches_only_the_regions_that_hold_it_and_a_bad_region_is_refused(layer):
    features = FEATURES.clone()
    features[:, :, 0, 0] = math.nan
    assert OneLayer(layer, features, torch.tensor([[0, 4.0, 4, 30, 30]])).forward().isfinite().all()
    for region, message in (([2, 0, 0, 1, 1], "index 2"), ([0, 0, math.inf, 1, 1], "not finite")):
        with pytest.raises(td.Error, match=f"tested.*{message}"):
            OneLayer(layer, features, torch.tensor([region]).float()).forward()


# Faster R-CNN's nine anchors of the first cell, as its authors list them, but counted from 0.
ANCHORS = [
    (-84, -40, 99, 55),
    (-176, -88, 191, 103),
    (-360, -184, 375, 199),
    (-56, -56, 71, 71),
    (-120, -120, 135, 135),
    (-248, -248, 263, 263),
    (-36, -80, 51, 95),
    (-80, -168, 95, 183),
    (-168, -344, 183, 359),
]
PROPOSAL = Proposal(ratio=(0.5, 1, 2), scale=(8, 16, 32), feat_stride=40, pre_nms_topn=150, post_nms_topn=40)
SCORES, OFFSETS = draw((2, 18, 5, 6), (2, 36, 5, 6))
SCORES = SCORES.sigmoid()
INFO = torch.tensor([[200, 240, 1.5], [170, 300, 4]], dtype=torch.float64)


def overlap(first, second, pixel=1):
    def area(box):
        return max(box[2] - box[0] + pixel, 0) * max(box[3] - box[1] + pixel, 0)

    shared = area([*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])])
    return shared / (area(first) + area(second) - shared)


def loop_proposals(layer, info):
    rows = []
    for image, (height, width, *scales) in enumerate(info.expand(2, -1).tolist()):
        candidates, kept = [], []
        for y, x, index in itertools.product(range(5), range(6), range(9)):
            moves, box = OFFSETS[image, 4 * index : 4 * index + 4, y, x].tolist(), [0] * 4
            for axis, cell, extent in ((0, x, width), (1, y, height)):
                size = ANCHORS[index][axis + 2] - ANCHORS[index][axis] + 1
                centre = ANCHORS[index][axis] + cell * layer.feat_stride + size / 2 + moves[axis] * size
                half = math.exp(moves[axis + 2]) * size / 2
                box[axis::2] = (min(max(edge, 0), extent - 1) for edge in (centre - half, centre + half))
            if box[2] - box[0] + 1 >= layer.min_size * scales[-1] and box[3] - box[1] + 1 >= layer.min_size * scales[0]:
                candidates.append((SCORES[image, 9 + index, y, x].item(), box))
        for score, box in sorted(candidates, reverse=True)[: layer.pre_nms_topn]:
            if all(overlap(box, row[1:5]) <= layer.nms_thresh for row in kept):
                kept.append([image, *box, score])
        rows += kept[: layer.post_nms_topn]
    return torch.tensor(rows, dtype=torch.float64).view(-1, 6)


PROPOSALS = [
    (PROPOSAL, INFO),
    (replace(PROPOSAL, pre_nms_topn=20, nms_thresh=0.4), INFO[:1]),
    (replace(PROPOSAL, post_nms_topn=300), torch.tensor([[200, 240, 0.5, 6]], dtype=torch.float64)),
    (replace(PROPOSAL, min_size=500), INFO),  # none is left
]


@pytest.mark.parametrize(("layer", "info"), PROPOSALS)
def test_proposals_match_a_loop(layer, info):
    one, wanted = OneLayer(layer, SCORES, OFFSETS, info, tops=2, dtype=torch.float64), loop_proposals(layer, info)
    assert_close(one.net.predict(one.scope, one.feeds), {"y0": wanted[:, :5], "y1": wanted[:, 5:]})
    assert one.net.shapes["y0"] == (2 * min(layer.pre_nms_topn, layer.post_nms_topn), 5)
    assert td.Net.parse(one.net.to_prototxt()).to_prototxt() == one.net.to_prototxt()


def test_an_image_without_a_size_is_refused():
    with pytest.raises(td.Error, match=r"tested.*height, width and scale, but is \[0.0, 0.0, 0.0\]"):
        OneLayer(PROPOSAL, SCORES, OFFSETS, torch.zeros(1, 3)).forward()


def test_clustered_priors_are_those_of_their_widths_and_heights(tmp_path):
    options, bottoms = {"width": (9.4, 25), "height": (15, 4), "step": 16}, draw((1, 1, 2, 3), (1, 3, 40, 50))
    one = OneLayer(PriorBoxClustered(**options), *bottoms)
    priors = one.forward()
    assert_close(priors[0, 0, :4], torch.tensor([3.3 / 50, 0.5 / 40, 12.7 / 50, 15.5 / 40]))
    assert_close(priors, OneLayer(PriorBox(**options), *bottoms).forward())
    assert_close(priors, in_onnxruntime(one.net, one.scope, one.feeds, tmp_path)["y0"])


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (POSITION_SENSITIVE, [(1, 17, 3, 3), (2, 5)], "18 channels"),
        (ROIAlign(pooled_h=1, pooled_w=1), [(1, 2, 3, 3), (2, 4)], "rows of 5"),
        (PROPOSAL, [(1, 24, 3, 3), (1, 48, 3, 3), (1, 3)], "9 anchors need 18 channels"),
        (PROPOSAL, [(1, 18, 3, 3), (1, 36, 3, 4), (1, 3)], "maps of one size"),
        (PROPOSAL, [(1, 18, 3, 3), (1, 36, 3, 3), (1, 2)], "height, width and scale"),
    ],
)
def test_bottoms_that_do_not_fit_are_refused(layer, shapes, message):
    with pytest.raises(td.Error, match=f"tested.*{message}"):
        OneLayer(layer, *draw(*shapes))


def test_missing_options_are_refused():
    with pytest.raises(td.Error, match="one ratio or more"):
        Proposal(scale=8)
    with pytest.raises(td.Error, match="a width and a height"):
        PriorBoxClustered(min_size=8)


def detector(pooling, proposal=PROPOSAL):
    """Pools over its own proposals, and classifies each."""
    b = td.Builder("detector")
    feeds = {"features": FEATURES, "scores": SCORES, "offsets": OFFSETS, "info": INFO}
    features, *bottoms = (b.input(name, value.shape) for name, value in feeds.items())
    regions, _ = b.add(proposal, *bottoms, tops=["regions", "objectness"])
    pooled = b.add(replace(pooling, spatial_scale=1 / 32), features, regions, name="pooled")
    b.add(td.layers.InnerProduct(num_output=3, weight_filler=td.layers.Filler("xavier")), pooled, name="classes")
    net, scope = b.build(phase="test"), td.Scope()
    net.init(scope, seed=0)
    return net, scope, feeds


POOLINGS = [ROIPooling(pooled_h=2, pooled_w=3), POSITION_SENSITIVE, ROIAlign(pooled_h=2, pooled_w=3, pad_ratio=0.1)]


@pytest.mark.parametrize("pooling", POOLINGS, ids=lambda it: it.type)
def test_a_detector_takes_any_number_of_proposals_and_has_a_gradient(pooling):
    net, scope, feeds = detector(pooling)
    for scale in (1, 1000, 8):
        info = torch.tensor([[200, 240, scale]], dtype=torch.float64)
        classes = net.forward(scope, feeds | {"info": info})["classes"]
        assert classes.shape == (len(loop_proposals(PROPOSAL, info)), 3)
        diff = net.backward(scope, {"classes": classes}, wrt=["features"])["features"]
        # With no bias, the classes are of degree 1 in the features.
        assert_close((diff * FEATURES.float()).sum(), classes.square().sum(), rtol=1e-4, atol=1e-4)


def in_onnxruntime(net, scope, feeds, folder):
    onnxruntime = pytest.importorskip("onnxruntime")
    td.export_onnx(net, scope, folder / "net.onnx")
    pytest.importorskip("onnx").checker.check_model(str(folder / "net.onnx"), full_check=True)
    session = onnxruntime.InferenceSession(folder / "net.onnx")
    tops = session.run(None, {name: value.float().numpy() for name, value in feeds.items()})
    return {port.name: torch.from_numpy(top) for port, top in zip(session.get_outputs(), tops, strict=True)}


@pytest.mark.parametrize("pooling", POOLINGS, ids=lambda it: it.type)
def test_onnx_pools_alike(pooling, tmp_path):
    one = OneLayer(replace(pooling, spatial_scale=0.5), FEATURES, REGIONS)
    for net, scope, feeds in ((one.net, one.scope, one.feeds), detector(pooling)):
        assert_close(in_onnxruntime(net, scope, feeds, tmp_path), net.predict(scope, feeds), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("layer", "info"), PROPOSALS)
def test_onnx_proposes_alike(layer, info, tmp_path):
    one, wanted = OneLayer(layer, SCORES, OFFSETS, info, tops=2), loop_proposals(layer, info).float()
    tops = in_onnxruntime(one.net, one.scope, one.feeds, tmp_path)
    assert_close(tops, {"y0": wanted[:, :5], "y1": wanted[:, 5:]}, rtol=1e-4, atol=1e-3)
