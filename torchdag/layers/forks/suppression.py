"""Greedy non-maximum suppression, in numpy: its many small steps cost less there than in torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdag.layers.base import require
from torchdag.layers.options import check_floats, check_ints

Array = NDArray[Any]

_BLOCK = 128  # candidates whose overlaps are computed at once


@dataclass(frozen=True, kw_only=True)
class NonMaximumSuppression:
    """Of the `top_k` best boxes, drops each that overlaps a better, kept one by more than `nms_threshold`.

    While the threshold is above 0.5, each kept box multiplies it by `eta`.
    """

    nms_threshold: float = 0.3
    top_k: int = -1
    eta: float = 1.0

    def __post_init__(self) -> None:
        check_floats(self, "nms_threshold", "eta")
        check_ints(self, "top_k", least=-1)
        require(self.nms_threshold >= 0, f"nms_threshold must not be negative, but is {self.nms_threshold}.")
        require(0 < self.eta <= 1, f"eta must be above 0 and at most 1, not {self.eta}.")

    def survivors(self, boxes: Array, scores: Array, floor: float, pixel: float, limit: int) -> Array:
        """The indices of the kept boxes that score above `floor`, best first: at most `limit`, unless that is -1."""
        candidates = np.flatnonzero(scores > floor)
        candidates = candidates[best_first(scores[candidates], self.top_k)]
        kept: list[int] = []
        threshold = self.nms_threshold
        for start in range(0, len(candidates), _BLOCK):
            block = candidates[start : start + _BLOCK]
            worst = _overlaps(boxes[kept], boxes[block], pixel).max(0, initial=0)
            for place, overlaps in enumerate(_overlaps(boxes[block], boxes[block], pixel)):
                if len(kept) == limit:
                    return np.array(kept, dtype=np.int64)
                if worst[place] <= threshold:
                    kept.append(block[place])
                    np.maximum(worst, overlaps, out=worst)
                    threshold *= self.eta if threshold > 0.5 else 1
        return np.array(kept, dtype=np.int64)


def best_first(scores: Array, count: int) -> Array:
    """The indices of the `count` highest scores, or of all for -1. Of equal scores, the earlier comes first."""
    indices = np.arange(len(scores))
    if 0 < count < len(scores):  # sorting them all would take most of the layer's time
        indices = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return indices[np.argsort(-scores[indices], kind="stable")][: None if count < 0 else count]


def _overlaps(first: Array, second: Array, pixel: float) -> Array:
    """Intersection over union for each pair. `pixel` is added to each side: 1 where the far corner is inside."""
    ours, theirs = first.T[:, :, None], np.ascontiguousarray(second.T)[:, None, :]
    with np.errstate(all="ignore"):  # an untrained net gives empty and infinite boxes
        width, height = np.minimum(ours[2:], theirs[2:]) - np.maximum(ours[:2], theirs[:2])
        shared = (width + pixel) * (height + pixel)
        areas = [(box[2] - box[0] + pixel) * (box[3] - box[1] + pixel) for box in (ours, theirs)]
        return np.where((width >= 0) & (height >= 0) & (shared > 0), shared / (areas[0] + areas[1] - shared), 0)
