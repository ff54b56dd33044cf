"""Losses that are always a mean over the batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.losses import LEAST_PROB, Normalization
from torchdag.layers.options import check_choice, check_floats
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten, reshaped, widened

HingeNorm = Literal["L1", "L2"]

_DISTANCE_GUARD = 1e-4  # Caffe's, which keeps the gradient of two points that coincide finite.


class _BatchLoss(Layer):
    """Caffe ignores `loss_param` on these layers, so its options are accepted only where they say what happens."""

    normalization: Normalization | None = None
    normalize: bool | None = None

    option_blocks = ("loss_param",)
    bottom_count = (2, 2)
    is_loss = True

    def __post_init__(self) -> None:
        require(
            self.normalization == "BATCH_SIZE" or (self.normalization is None and not self.normalize),
            f"{self.type} always divides by the batch size; remove normalization and normalize, which Caffe ignores.",
        )


@register_layer
class EuclideanLoss(_BatchLoss):
    """The sum of squared differences, divided by twice the batch size."""

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        _check_pair(*bottoms)
        return [()]

    def forward(self, ctx: Context, prediction: Tensor, target: Tensor) -> Tensor:
        error = widened(prediction) - reshaped(target, prediction.shape)
        ctx.save(error)
        return ((error * error).sum() * (0.5 / _batch(ctx))).to(ctx.dtype)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        (error,) = ctx.saved
        diff = (error * (widened(top_diff) / _batch(ctx))).to(ctx.dtype)
        return diff, reshaped(-diff, ctx.bottom_shapes[1]) if ctx.needs_diff[1] else None


@register_layer
class ContrastiveLoss(_BatchLoss):
    """Half the mean of d ** 2 for similar pairs at distance d, and of max(margin - d, 0) ** 2 for the others.

    The third bottom is 1 for a similar pair and 0 otherwise. `legacy_version` takes max(margin - d ** 2, 0) instead.
    """

    margin: float = 1.0
    legacy_version: bool = False

    bottom_count = (3, 3)
    index_bottoms = (2,)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_floats(self, "margin")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        _check_pair(*bottoms[:2])
        _check_labels(bottoms[0], bottoms[2])
        return [()]

    def forward(self, ctx: Context, first: Tensor, second: Tensor, flags: Tensor) -> Tensor:
        gaps = _rows(first) - _rows(second)
        squared = (gaps * gaps).sum(1, keepdim=True)
        similar = reshaped(widened(flags), squared.shape).abs() >= 1  # Caffe rounds towards 0
        distance = squared if self.legacy_version else squared.sqrt()
        shortfall = torch.relu(self.margin - distance)
        ctx.save(gaps, similar, distance, shortfall)
        losses = torch.where(similar, squared, shortfall if self.legacy_version else shortfall * shortfall)
        return losses.sum() / (2 * _batch(ctx))

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        gaps, similar, distance, shortfall = ctx.saved
        push = shortfall.sign() if self.legacy_version else shortfall / (distance + _DISTANCE_GUARD)
        diff = gaps * ((-push).masked_fill(similar, 1) * (widened(top_diff) / _batch(ctx)))
        return reshaped(diff, ctx.bottom_shapes[0]), reshaped(-diff, ctx.bottom_shapes[1]), None


@register_layer
class HingeLoss(_BatchLoss):
    """Sums by how much the label's score is below 1 and each other score is above -1, or for L2 the squares of that."""

    norm: HingeNorm = "L1"

    index_bottoms = (1,)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("norm", self.norm, HingeNorm)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        _check_labels(*bottoms)
        return [()]

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor:
        rows = _rows(scores)
        signs = torch.ones_like(rows).scatter_(1, _classes(rows, labels), -1)
        excess = torch.relu(1 + rows * signs)
        ctx.save(signs, excess)
        return (excess if self.norm == "L1" else excess * excess).sum() / _batch(ctx)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        signs, excess = ctx.saved
        slopes = aten.threshold_backward(signs, excess, 0) if self.norm == "L1" else 2 * signs * excess
        return reshaped(slopes * (widened(top_diff) / _batch(ctx)), ctx.bottom_shapes[0]), None


@register_layer
class MultinomialLogisticLoss(_BatchLoss):
    """The mean of -log(the label's probability). SoftmaxWithLoss does the same from scores, and more stably."""

    index_bottoms = (1,)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        _check_labels(*bottoms)
        return [()]

    def forward(self, ctx: Context, prob: Tensor, labels: Tensor) -> Tensor:
        rows = _rows(prob)
        classes = _classes(rows, labels)
        picked = rows.gather(1, classes).clamp_min(LEAST_PROB)
        ctx.save(classes, picked)
        return (-picked.log()).sum() / _batch(ctx)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        classes, picked = ctx.saved
        shape, slopes = ctx.bottom_shapes[0], widened(top_diff) / -_batch(ctx) / picked
        return reshaped(picked.new_zeros(shape[0], math.prod(shape[1:])).scatter_(1, classes, slopes), shape), None


def _check_pair(first: Shape, second: Shape) -> None:
    require(first and second, "the bottoms need a batch axis.")
    require(
        first[0] == second[0] and math.prod(first[1:]) == math.prod(second[1:]),
        f"the bottoms {first} and {second} must agree in batch size and in the number of values for each item.",
    )


def _check_labels(items: Shape, labels: Shape) -> None:
    require(items, "the first bottom needs a batch axis.")
    require(
        math.prod(labels) == items[0], f"it has {math.prod(labels)} labels for {items[0]} items; give one for each."
    )


def _batch(ctx: Context) -> int:
    return max(ctx.bottom_shapes[0][0], 1)


def _rows(blob: Tensor) -> Tensor:
    return reshaped(widened(blob), (blob.shape[0], math.prod(blob.shape[1:])))


def _classes(rows: Tensor, labels: Tensor) -> Tensor:
    return reshaped(kernels.indices(labels, rows.shape[1]), (rows.shape[0], 1))
