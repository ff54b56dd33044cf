"""SSD's last layer, from offsets and scores to a list of detections."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.forks.suppression import Array, NonMaximumSuppression, best_first
from torchdag.layers.options import check_choice, check_floats, check_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import widened

CodeType = Literal["CORNER", "CENTER_SIZE", "CORNER_SIZE"]


@register_layer
class DetectionOutput(Layer):
    """Moves the priors by the predicted offsets, and suppresses overlapping boxes within each class.

    The bottoms are offsets, scores, priors and, to clip boxes that are in pixels, the image. The top is
    (1, 1, detections, 7): image, class, score, xmin, ymin, xmax and ymax. Each image has its best first.
    """

    num_classes: int
    share_location: bool = True
    background_label_id: int = 0
    nms_param: NonMaximumSuppression = NonMaximumSuppression()
    code_type: CodeType = "CORNER"
    variance_encoded_in_target: bool = False
    keep_top_k: int = -1
    confidence_threshold: float = -inf
    clip: bool = False
    normalized_bbox: bool = True

    bottom_count = (3, 4)
    dynamic = True

    def __post_init__(self) -> None:
        check_ints(self, "num_classes", least=1)
        check_ints(self, "background_label_id")
        check_ints(self, "keep_top_k", least=-1)
        check_floats(self, "confidence_threshold")
        check_choice("code_type", self.code_type, CodeType)
        require(
            isinstance(self.nms_param, NonMaximumSuppression),
            f"nms_param must be a NonMaximumSuppression, not {self.nms_param!r}.",
        )

    @property
    def labels(self) -> list[int]:
        """The classes that can be detected."""
        return [label for label in range(self.num_classes) if label != self.background_label_id]

    @property
    def boxes_per_prior(self) -> int:
        return 1 if self.share_location else self.num_classes

    @property
    def pixel(self) -> float:
        """What a box's side has beyond the difference of its corners."""
        return 0.0 if self.normalized_bbox else 1.0

    def clip_bounds(self, bottoms: Sequence[Shape]) -> tuple[float, float]:
        """The largest x and y of a clipped box."""
        if self.normalized_bbox:
            return 1, 1
        require(
            len(bottoms) == 4 and len(bottoms[3]) == 4,
            "to clip boxes that are not normalized, it needs the image as a fourth bottom with 4 axes.",
        )
        return bottoms[3][3] - 1, bottoms[3][2] - 1

    def prior_count(self, bottoms: Sequence[Shape]) -> int:
        """Raises DefinitionError unless the bottoms agree on it."""
        offsets, scores, priors = bottoms[:3]
        channels = (1, 2) if self.variance_encoded_in_target else (2,)
        require(
            len(priors) >= 3 and priors[1] in channels and priors[2] % 4 == 0 and prod(priors[3:]) == 1,
            f"the third bottom must be priors of shape (1, 2, 4 * boxes), as from PriorBox, not {priors}.",
        )
        require(offsets and offsets[:1] == scores[:1], "the offsets and the scores must have one batch size.")
        require(priors[0] in (1, offsets[0]), f"the priors are for {priors[0]} images; give 1 set or {offsets[0]}.")
        count = priors[2] // 4
        for name, shape, each in (("offsets", offsets, 4 * self.boxes_per_prior), ("scores", scores, self.num_classes)):
            require(
                prod(shape[1:]) == count * each,
                f"{count} priors need {count * each} {name} for each image, not {prod(shape[1:])}. "
                "Check num_classes, share_location and the PriorBox layers.",
            )
        return count

    def differentiable(self, bottom: int) -> bool:
        return False

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        """The most rows that there can be."""
        count = self.prior_count(bottoms)
        if self.clip:
            self.clip_bounds(bottoms)
        rows = len(self.labels) * at_most(count, self.nms_param.top_k)
        return [(1, 1, bottoms[0][0] * at_most(rows, self.keep_top_k), 7)]

    def decode(self, offsets: Tensor, priors: Tensor, variances: Tensor) -> Tensor:
        """Unclipped boxes, from tensors that broadcast and whose last axis holds one box."""
        if not self.variance_encoded_in_target:
            offsets = offsets * variances
        if self.code_type == "CORNER":
            return priors + offsets
        size = priors[..., 2:] - priors[..., :2] + self.pixel
        if self.code_type == "CORNER_SIZE":
            return priors + offsets * torch.cat([size, size], -1)
        centre = priors[..., :2] + size / 2 + offsets[..., :2] * size
        half = torch.exp(offsets[..., 2:]) * size / 2
        return torch.cat([centre - half, centre + half], -1)

    def forward(self, ctx: Context, offsets: Tensor, scores: Tensor, priors: Tensor, *_image: Tensor) -> Tensor:
        images, count = len(offsets), self.prior_count(ctx.bottom_shapes)
        priors = widened(priors).reshape(*priors.shape[:2], count, 1, 4)
        offsets = widened(offsets).reshape(images, count, self.boxes_per_prior, 4)
        boxes = self.decode(offsets, priors[:, 0], priors[:, -1]).cpu().numpy()
        if self.clip:
            boxes = boxes.clip(0, np.array(self.clip_bounds(ctx.bottom_shapes) * 2, boxes.dtype))
        by_class = widened(scores).reshape(images, count, self.num_classes).transpose(1, 2).contiguous().cpu().numpy()
        rows = [self._detect(image, boxes[image], by_class[image]) for image in range(images)]
        return torch.from_numpy(np.concatenate([np.empty((0, 7)), *rows]))[None, None]

    def _detect(self, image: int, boxes: Array, scores: Array) -> Array:
        """One image's rows, from boxes (priors, 1 or classes, 4) and scores (classes, priors)."""
        rows: Array = np.empty((0, 7))
        for label in self.labels:
            # Once the list is full, only a box that beats its last row can enter it.
            floor = float(rows[-1, 2]) if 0 < len(rows) == self.keep_top_k else self.confidence_threshold
            own = boxes[:, 0 if self.share_location else label]
            kept = self.nms_param.survivors(own, scores[label], floor, self.pixel, self.keep_top_k)
            found = np.column_stack([np.full((len(kept), 2), (image, label)), scores[label, kept], own[kept]])
            rows = np.concatenate([rows, found])
            rows = rows[best_first(rows[:, 2], self.keep_top_k)]
        return rows


def at_most(count: int, limit: int) -> int:
    return count if limit < 0 else min(count, limit)
