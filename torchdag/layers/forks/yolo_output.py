"""YOLOv3's last layer in the MobileNet-YOLO fork, from a map for each scale to a list of detections."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf

import numpy as np
import torch
from torch import Tensor

from torchdag import limits
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.forks.suppression import Array, NonMaximumSuppression
from torchdag.layers.options import as_tuple, check_floats, check_ints, check_repeated_ints, real_number
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import widened


@register_layer
class Yolov3DetectionOutput(Layer):
    """Decodes each cell's boxes, gives each its best class, and suppresses overlapping ones whatever their classes.

    Each bottom has `num_box` groups of channels: x, y, width, height, objectness and a score for each class. `biases`
    are the anchors' widths and heights, `mask` picks `num_box` of them for each bottom, and `anchors_scale` has the
    bottoms' strides. The top is that of DetectionOutput, with classes counted from 1.
    """

    num_classes: int
    num_box: int = 3
    confidence_threshold: float = 0.01
    nms_threshold: float = 0.45
    biases: tuple[float, ...] = ()
    anchors_scale: tuple[int, ...] = ()
    mask_group_num: int = 2
    mask: tuple[int, ...] = ()

    bottom_count = (1, None)
    dynamic = True

    def __post_init__(self) -> None:
        check_ints(self, "num_classes", "num_box", "mask_group_num", least=1)
        check_repeated_ints(self, "anchors_scale", least=1)
        check_repeated_ints(self, "mask", least=0)
        check_floats(self, "confidence_threshold", "nms_threshold")
        object.__setattr__(self, "biases", tuple(real_number("biases", value) for value in as_tuple(self.biases)))
        limits.PRIORS.check(len(self.mask), "mask")
        require(0 <= self.nms_threshold < 1, f"nms_threshold must be at least 0 and below 1, not {self.nms_threshold}.")
        require(
            len(self.anchors_scale) >= self.mask_group_num and len(self.mask) == self.mask_group_num * self.num_box,
            f"mask_group_num is {self.mask_group_num}. Give each group an anchors_scale and {self.num_box} masks.",
        )
        require(
            2 * max(self.mask) + 2 <= len(self.biases) and all(0 < value < inf for value in self.biases),
            f"biases must have a width and a height above 0 for each anchor up to {max(self.mask)}.",
        )

    def anchors(self, bottoms: Sequence[Shape]) -> Array:
        """(3, boxes, 2), by bottom, anchor, row and column: each cell's corner and size, and the anchor's size.

        All are fractions of the image, with x before y.
        """
        sizes = np.array([self.biases[2 * it : 2 * it + 2] for it in self.mask]).reshape(-1, self.num_box, 1, 2)
        parts = []
        for (*_, rows, columns), stride, own in zip(bottoms, self.anchors_scale, sizes, strict=False):
            cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1).reshape(-1, 2)
            parts.append(np.stack(np.broadcast_arrays(cells, 1, own / stride)).reshape(3, -1, 2) / (columns, rows))
        return np.concatenate(parts, 1)

    def differentiable(self, bottom: int) -> bool:
        return False

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        """The most rows that there can be."""
        channels = self.num_box * (5 + self.num_classes)
        require(len(bottoms) == self.mask_group_num, f"it needs mask_group_num = {self.mask_group_num} bottoms.")
        require(
            all(len(shape) == 4 and shape[:2] == (bottoms[0][0], channels) for shape in bottoms),
            f"the bottoms need 4 axes, one batch size and num_box * (5 + num_classes) = {channels} channels.",
        )
        return [(1, 1, sum(images * self.num_box * rows * columns for images, _, rows, columns in bottoms), 7)]

    def forward(self, ctx: Context, *maps: Tensor) -> Tensor:
        by_anchor = [widened(it).flatten(2).unflatten(1, (self.num_box, 5 + self.num_classes)) for it in maps]
        values = torch.cat([it.transpose(2, 3).flatten(1, 2) for it in by_anchor], 1)
        corners, cells, sizes = torch.from_numpy(self.anchors(ctx.bottom_shapes)).to(values)
        centres, halves = corners + values[..., :2].sigmoid() * cells, values[..., 2:4].exp() * sizes / 2
        best, classes = values[..., 5:].max(2, keepdim=True)
        scores = best.sigmoid() * values[..., 4:5].sigmoid()
        tables = torch.cat([(classes + 1).to(values), scores, centres - halves, centres + halves], 2).cpu().numpy()

        suppression, rows = NonMaximumSuppression(nms_threshold=self.nms_threshold), [np.empty((0, 7))]
        for image, table in enumerate(tables):
            kept = suppression.survivors(table[:, 2:], table[:, 1], self.confidence_threshold, pixel=0, limit=-1)
            rows.append(np.column_stack([np.full(len(kept), image), table[kept]]))
        return torch.from_numpy(np.concatenate(rows))[None, None]
