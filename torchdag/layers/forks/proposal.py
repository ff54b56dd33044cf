"""Faster R-CNN's step from a map of scored anchors to a list of regions."""

from __future__ import annotations

from collections.abc import Sequence
from math import floor, inf, prod, sqrt

import numpy as np
import torch
from torch import Tensor

from torchdag import limits
from torchdag.errors import RunError
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.forks.suppression import Array, NonMaximumSuppression
from torchdag.layers.options import as_tuple, check_floats, check_ints, real_number
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import widened


@register_layer
class Proposal(Layer):
    """Moves the anchors by the predicted offsets, clips them to the image, and drops small and overlapping ones.

    The bottoms are the scores (each anchor's for the background, then each one's for an object), the offsets, and the
    image's height, width and scale. The tops are rows of image, xmin, ymin, xmax and ymax, and optionally their scores.
    """

    feat_stride: int = 16
    base_size: int = 16
    min_size: int = 16
    ratio: float | tuple[float, ...] = ()
    scale: float | tuple[float, ...] = ()
    pre_nms_topn: int = 6000
    post_nms_topn: int = 300
    nms_thresh: float = 0.7

    bottom_count = (3, 3)
    top_count = (1, 2)
    dynamic = True

    def __post_init__(self) -> None:
        check_ints(self, "feat_stride", "base_size", "pre_nms_topn", "post_nms_topn", least=1)
        check_ints(self, "min_size", least=0)
        check_floats(self, "nms_thresh")
        require(self.nms_thresh >= 0, f"nms_thresh must not be negative, but is {self.nms_thresh}.")
        for name in ("ratio", "scale"):
            values = tuple(real_number(name, value) for value in as_tuple(getattr(self, name)))
            object.__setattr__(self, name, values)
            limits.PRIORS.check(len(values), name)
            require(values and all(0 < it < inf for it in values), f"give one {name} or more, each finite and above 0.")

    def anchor_sizes(self) -> Array:
        """The width and height of each anchor of a cell, by ratio and then by scale."""
        widths = [floor(self.base_size / sqrt(ratio) + 0.5) for ratio in as_tuple(self.ratio)]
        shapes = [
            (width, floor(width * ratio + 0.5)) for width, ratio in zip(widths, as_tuple(self.ratio), strict=True)
        ]
        return np.array([(width * it, height * it) for width, height in shapes for it in as_tuple(self.scale)])

    def anchors(self, rows: int, columns: int) -> tuple[Array, Array]:
        """The centres and sizes of all anchors, by row, column and anchor: each (anchors, 2), with x before y."""
        sizes = self.anchor_sizes()
        cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1).reshape(-1, 2)
        return np.repeat(cells * self.feat_stride + self.base_size / 2, len(sizes), 0), np.tile(sizes, (len(cells), 1))

    def differentiable(self, bottom: int) -> bool:
        return False

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        """The most rows that there can be."""
        scores, offsets, info = bottoms
        require(len(scores) == len(offsets) == 4, "the scores and the offsets need 4 axes.")
        (images, _, rows, columns), each = scores, len(self.anchor_sizes())
        require(
            (scores[1], offsets) == (2 * each, (images, 4 * each, rows, columns)),
            f"{each} anchors need {2 * each} channels of scores and {4 * each} of offsets, on maps of one size. "
            "Check the ratios and the scales.",
        )
        require(
            len(info) >= 2 and info[0] in (1, images) and prod(info[1:]) >= 3,
            "the third bottom must hold height, width and scale, in one row or in a row for each image.",
        )
        count = images * min(rows * columns * each, self.pre_nms_topn, self.post_nms_topn)
        return [(count, 5), (count, 1)][:tops]

    def forward(self, ctx: Context, scores: Tensor, offsets: Tensor, info: Tensor) -> Sequence[Tensor]:
        images, channels, rows, columns = scores.shape
        scores = widened(scores[:, channels // 2 :]).permute(0, 2, 3, 1).flatten(1).cpu()
        offsets = widened(offsets).permute(0, 2, 3, 1).reshape(*scores.shape, 4).cpu()
        centres, sizes = (torch.from_numpy(part).to(offsets.dtype) for part in self.anchors(rows, columns))
        centres, halves = centres + offsets[..., :2] * sizes, offsets[..., 2:].exp() * sizes / 2
        boxes = torch.cat([centres - halves, centres + halves], -1).numpy()
        infos = info.flatten(1).expand(images, -1).to(offsets).numpy()

        found = [self._propose(image, boxes[image], scores[image].numpy(), infos[image]) for image in range(images)]
        table = torch.from_numpy(np.concatenate([np.empty((0, 6)), *found]))
        return [table[:, :5], table[:, 5:]][: len(ctx.top_shapes)]

    def _propose(self, image: int, boxes: Array, scores: Array, info: Array) -> Array:
        """One image's rows, each with its score at the end."""
        extent, scales = info[[1, 0]], info[[min(len(info) - 1, 3), 2]]  # a fourth value is the width's own scale
        if not (extent >= 1).all() or not (scales >= 0).all():
            raise RunError(f"Its third bottom must hold the image's height, width and scale, but is {info.tolist()}.")
        boxes = boxes.clip(0, np.tile(extent - 1, 2))
        is_large = (boxes[:, 2:] - boxes[:, :2] + 1 >= self.min_size * scales).all(1)
        boxes, scores = boxes[is_large], scores[is_large]
        suppression = NonMaximumSuppression(nms_threshold=self.nms_thresh, top_k=self.pre_nms_topn)
        kept = suppression.survivors(boxes, scores, floor=-inf, pixel=1, limit=self.post_nms_topn)
        return np.column_stack([np.full(len(kept), image), boxes[kept], scores[kept]])
