"""Layers that score predictions against labels or targets."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from torchdag import kernels
from torchdag.layers.base import Context, Layer, Shape, canonical_axis, require
from torchdag.layers.options import check_choice, check_ints, check_optional_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten, reshaped, wide_dtype, widened

Normalization = Literal["FULL", "VALID", "BATCH_SIZE", "NONE"]

_IGNORED = -1  # What kernels.indices gives for ignore_label.
_MEAN, _SUM = 1, 2  # ATen's reductions.
_LEAST_LOG_PROB = math.log(torch.finfo(torch.float32).tiny)  # Caffe's floor, which caps a label's loss at 87.3365.


@register_layer
class SoftmaxWithLoss(Layer):
    """The cross-entropy of scores along `axis` with class labels. A second top holds the probabilities.

    The sum over labels is divided as `normalization` says, by default by the number of labels that are not ignored.
    `normalize` is its old form: true for VALID, false for BATCH_SIZE.
    """

    axis: int = 1
    ignore_label: int | None = None
    normalization: Normalization | None = None
    normalize: bool | None = None

    option_blocks = ("softmax_param", "loss_param")
    bottom_count = (2, 2)
    top_count = (1, 2)
    index_bottoms = (1,)
    is_loss = True

    def __post_init__(self) -> None:
        check_ints(self, "axis")
        check_optional_ints(self, "ignore_label")
        if self.normalization is not None:
            check_choice("normalization", self.normalization, Normalization)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        _check_labels(bottoms, self.axis)
        return [(), bottoms[0]][:tops]

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor | Sequence[Tensor]:
        rows, classes = _rows_and_classes(scores, labels, self.axis, self.ignore_label)
        log_prob = torch.log_softmax(widened(rows), 1)
        reduction = self._reduction(ctx)
        loss, valid = aten.nll_loss_forward(log_prob.clamp_min(_LEAST_LOG_PROB), classes, None, reduction, _IGNORED)
        ctx.save(log_prob, classes, valid)
        loss = self._normalized(ctx, loss, valid).to(ctx.dtype)
        if len(ctx.top_shapes) == 1:
            return loss
        return loss, _from_rows(log_prob.exp().to(ctx.dtype), ctx.bottom_shapes[0], self.axis)

    def backward(self, ctx: Context, loss_diff: Tensor, prob_diff: Tensor | None = None) -> Sequence[Tensor | None]:
        log_prob, classes, valid = ctx.saved
        loss_diff = self._normalized(ctx, widened(loss_diff), valid)
        diff = aten.nll_loss_backward(loss_diff, log_prob, classes, None, self._reduction(ctx), _IGNORED, valid)
        if prob_diff is not None:
            diff = diff + log_prob.exp() * _to_rows(prob_diff, self.axis)
        diff = aten._log_softmax_backward_data(diff, log_prob, 1, log_prob.dtype)
        return _from_rows(diff.to(ctx.dtype), ctx.bottom_shapes[0], self.axis), None

    def _divisor(self, ctx: Context) -> int | None:
        """What the sum is divided by; None where that depends on the labels."""
        mode = self.normalization or ("BATCH_SIZE" if self.normalize is False else "VALID")
        if mode == "VALID" and self.ignore_label is not None:
            return None
        labels, batch = math.prod(ctx.bottom_shapes[1]), math.prod(ctx.bottom_shapes[0][: self.axis])
        return max({"FULL": labels, "VALID": labels, "BATCH_SIZE": batch, "NONE": 1}[mode], 1)

    def _reduction(self, ctx: Context) -> int:
        """In the common case ATen's own mean is the whole normalisation."""
        return _MEAN if self.ignore_label is None and self._divisor(ctx) == math.prod(ctx.bottom_shapes[1]) else _SUM

    def _normalized(self, ctx: Context, value: Tensor, valid: Tensor) -> Tensor:
        divisor = self._divisor(ctx)
        if divisor is None:
            return value / valid.clamp_min(1)
        return value if divisor == 1 or self._reduction(ctx) == _MEAN else value / divisor


@register_layer
class EuclideanLoss(Layer):
    """The sum of squared differences, divided by twice the batch size.

    Caffe ignores this layer's `loss_param`, so the options are accepted only where they say what it does anyway.
    """

    normalization: Normalization | None = None
    normalize: bool | None = None

    option_blocks = ("loss_param",)
    bottom_count = (2, 2)
    is_loss = True

    def __post_init__(self) -> None:
        require(
            self.normalization == "BATCH_SIZE" or (self.normalization is None and not self.normalize),
            "EuclideanLoss always divides by the batch size; remove normalization and normalize, which Caffe ignores.",
        )

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        first, second = bottoms
        require(first and second, "the bottoms need a batch axis.")
        require(
            first[0] == second[0] and math.prod(first[1:]) == math.prod(second[1:]),
            f"the bottoms {first} and {second} must agree in batch size and in the number of values for each item.",
        )
        return [()]

    def forward(self, ctx: Context, prediction: Tensor, target: Tensor) -> Tensor:
        error = widened(prediction) - reshaped(target, prediction.shape)
        ctx.save(error)
        return ((error * error).sum() * (0.5 / max(prediction.shape[0], 1))).to(ctx.dtype)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        (error,) = ctx.saved
        diff = (error * (widened(top_diff) / max(ctx.bottom_shapes[0][0], 1))).to(ctx.dtype)
        return diff, reshaped(-diff, ctx.bottom_shapes[1]) if ctx.needs_diff[1] else None


@register_layer
class Accuracy(Layer):
    """The share of labels whose score is among the `top_k`. A second top holds that share for each class.

    A tie counts against the label, and so does a NaN.
    """

    top_k: int = 1
    axis: int = 1
    ignore_label: int | None = None

    bottom_count = (2, 2)
    top_count = (1, 2)
    index_bottoms = (1,)

    def __post_init__(self) -> None:
        check_ints(self, "top_k", least=1)
        check_ints(self, "axis")
        check_optional_ints(self, "ignore_label")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        _check_labels(bottoms, self.axis)
        count = bottoms[0][self.axis]
        require(self.top_k <= count, f"top_k {self.top_k} exceeds the {count} classes.")
        return [(), (count,)][:tops]

    def differentiable(self, bottom: int) -> bool:
        return False

    def forward(self, ctx: Context, scores: Tensor, labels: Tensor) -> Tensor | Sequence[Tensor]:
        rows, classes = _rows_and_classes(scores, labels, self.axis, self.ignore_label)
        count, dtype = rows.shape[1], wide_dtype(ctx.dtype)
        valid, classes = classes != _IGNORED, classes.clamp_min(0)
        beaten = (rows < rows.gather(1, classes.unsqueeze(1))).sum(1)
        correct = (beaten >= count - self.top_k) & valid
        overall = (correct.sum(dtype=dtype) / valid.sum(dtype=dtype).clamp_min(1)).to(ctx.dtype)
        if len(ctx.top_shapes) == 1:
            return overall
        zeros = torch.zeros(count, dtype=dtype, device=ctx.device)
        hits, totals = zeros.index_add(0, classes, correct.to(dtype)), zeros.index_add(0, classes, valid.to(dtype))
        return overall, (hits / totals.clamp_min(1)).to(ctx.dtype)


def _check_labels(bottoms: Sequence[Shape], axis: int) -> None:
    scores, labels = bottoms
    axis = canonical_axis(axis, scores)
    require(scores[axis] > 0, f"the scores have no classes on axis {axis}.")
    predictions = math.prod(scores) // scores[axis]
    require(
        math.prod(labels) == predictions,
        f"it has {math.prod(labels)} labels for {predictions} predictions; give one class index for each.",
    )


def _rows_and_classes(scores: Tensor, labels: Tensor, axis: int, ignore_label: int | None) -> tuple[Tensor, Tensor]:
    """A row of scores and a checked class index for each label."""
    classes = kernels.indices(labels, scores.shape[axis], ignore_label)
    return _to_rows(scores, axis), reshaped(classes, (labels.numel(),))


def _to_rows(blob: Tensor, axis: int) -> Tensor:
    count = blob.shape[axis]
    classes_last = blob if axis in (-1, blob.dim() - 1) else blob.movedim(axis, -1)
    return reshaped(classes_last, (blob.numel() // count, count))


def _from_rows(rows: Tensor, shape: Shape, axis: int) -> Tensor:
    axis = canonical_axis(axis, shape)
    classes_last = reshaped(rows, (*shape[:axis], *shape[axis + 1 :], shape[axis]))
    return classes_last if axis == len(shape) - 1 else classes_last.movedim(-1, axis)
