"""Layers that score predictions against labels or targets."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from torchdag import kernels
from torchdag.errors import DefinitionError, FileError
from torchdag.layers.activations import softplus
from torchdag.layers.base import Context, Layer, Shape, canonical_axis, require
from torchdag.layers.options import check_choice, check_ints, check_optional_ints, check_paths
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import aten, reshaped, wide_dtype, widened

Normalization = Literal["FULL", "VALID", "BATCH_SIZE", "NONE"]

LEAST_PROB = 1e-20  # Caffe's floor in InfogainLoss and MultinomialLogisticLoss.
_IGNORED = -1  # What kernels.indices gives for ignore_label.
_MEAN, _SUM = 1, 2  # ATen's reductions.
_LEAST_LOG_PROB = math.log(torch.finfo(torch.float32).tiny)  # Caffe's floor, which caps a label's loss at 87.3365.


class _NormalizedLoss(Layer):
    """A sum over the labels other than `ignore_label`, divided as `normalization` says.

    `normalize` is the old form of that: true for VALID, false for BATCH_SIZE.
    """

    ignore_label: int | None = None
    normalization: Normalization | None = None
    normalize: bool | None = None

    option_blocks: ClassVar[tuple[str, ...]] = ("loss_param",)
    bottom_count = (2, 2)
    index_bottoms = (1,)
    is_loss = True
    default_normalization: ClassVar[Normalization] = "VALID"

    def __post_init__(self) -> None:
        check_optional_ints(self, "ignore_label")
        if self.normalization is not None:
            check_choice("normalization", self.normalization, Normalization)

    def _batch_size(self, shape: Shape) -> int:
        return shape[0]

    def _divisor(self, ctx: Context) -> int | None:
        """What the sum is divided by; None where that depends on the labels."""
        implied = {None: self.default_normalization, True: "VALID", False: "BATCH_SIZE"}[self.normalize]
        mode = self.normalization or implied
        if mode == "VALID" and self.ignore_label is not None:
            return None
        labels, batch = math.prod(ctx.bottom_shapes[1]), self._batch_size(ctx.bottom_shapes[0])
        return max({"FULL": labels, "VALID": labels, "BATCH_SIZE": batch, "NONE": 1}[mode], 1)

    def _normalized(self, ctx: Context, value: Tensor, valid: Tensor | None) -> Tensor:
        """The value over the divisor. `valid` counts the labels that are not ignored."""
        divisor = self._divisor(ctx)
        if divisor is not None:
            return value if divisor == 1 else value / divisor
        assert valid is not None
        return value / valid.clamp_min(1)


@register_layer
class SoftmaxWithLoss(_NormalizedLoss):
    """The cross-entropy of scores along `axis` with class labels. A second top holds the probabilities."""

    axis: int = 1

    option_blocks = ("softmax_param", "loss_param")
    top_count = (1, 2)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ints(self, "axis")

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
        return _scores_diff(ctx, diff, log_prob, prob_diff, self.axis), None

    def _batch_size(self, shape: Shape) -> int:
        return math.prod(shape[: self.axis])

    def _reduction(self, ctx: Context) -> int:
        """The reduction to ask ATen for. In the common case its own mean is the whole normalisation."""
        return _MEAN if self.ignore_label is None and self._divisor(ctx) == math.prod(ctx.bottom_shapes[1]) else _SUM

    def _normalized(self, ctx: Context, value: Tensor, valid: Tensor | None) -> Tensor:
        return value if self._reduction(ctx) == _MEAN else super()._normalized(ctx, value, valid)


@register_layer
class InfogainLoss(_NormalizedLoss):
    """The cross-entropy of scores along `axis` with the label's row of a matrix. A second top holds the probabilities.

    The matrix is the third bottom, or else comes from the binaryproto file `source`.
    """

    axis: int = 1
    source: str | None = None

    bottom_count = (2, 3)
    top_count = (1, 2)
    read_source: ClassVar[Callable[[str], np.ndarray]]
    """The reader of `source`, set by the formats package, since layers know no file format."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_ints(self, "axis")
        if self.source is not None:
            check_paths(self, "source")

    @cached_property
    def _stored(self) -> Tensor:
        """The matrix in `source`, read with the shapes so that a layer that is filtered out needs no file."""
        require(self.source, "it has no matrix; give source, or a third bottom.")
        try:
            return torch.from_numpy(InfogainLoss.read_source(str(self.source)))
        except FileError as error:
            raise DefinitionError(str(error)) from None

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        _check_labels(bottoms[:2], self.axis)
        count = bottoms[0][self.axis]
        where, shape = ("the third bottom", bottoms[2]) if bottoms[2:] else (self.source, tuple(self._stored.shape))
        require(
            math.prod(shape) == count * count,
            f"{count} classes need a matrix of {count} by {count}, but {where} has the shape {shape}.",
        )
        return [(), bottoms[0]][:tops]

    def forward(
        self, ctx: Context, scores: Tensor, labels: Tensor, matrix: Tensor | None = None
    ) -> Tensor | Sequence[Tensor]:
        rows, classes = _rows_and_classes(scores, labels, self.axis, self.ignore_label)
        log_prob, count = torch.log_softmax(widened(rows), 1), rows.shape[1]
        matrix = (self._stored if matrix is None else matrix).to(ctx.device, log_prob.dtype).reshape(count, count)
        ignored, classes = (classes == _IGNORED).unsqueeze(1), classes.clamp_min(0)
        gains, valid = matrix.index_select(0, classes), (~ignored).sum(dtype=log_prob.dtype)
        ctx.save(log_prob, gains, classes, ignored, valid)
        losses = (gains * -log_prob.clamp_min(math.log(LEAST_PROB))).masked_fill(ignored, 0)
        loss = self._normalized(ctx, losses.sum(), valid)
        return loss if len(ctx.top_shapes) == 1 else (loss, _from_rows(log_prob.exp(), ctx.bottom_shapes[0], self.axis))

    def backward(self, ctx: Context, loss_diff: Tensor, prob_diff: Tensor | None = None) -> Sequence[Tensor | None]:
        log_prob, gains, classes, ignored, valid = ctx.saved
        factor, count = -self._normalized(ctx, widened(loss_diff), valid), log_prob.shape[1]
        diff = _scores_diff(ctx, (gains * factor).masked_fill(ignored, 0), log_prob, prob_diff, self.axis)
        if len(ctx.bottom_shapes) == 2:
            return diff, None
        gains_diff = (log_prob.clamp_min(math.log(LEAST_PROB)) * factor).masked_fill(ignored, 0)
        matrix_diff = gains.new_zeros(count, count).index_add_(0, classes, gains_diff)
        return diff, None, reshaped(matrix_diff, ctx.bottom_shapes[2])

    def _batch_size(self, shape: Shape) -> int:
        return math.prod(shape[: self.axis])


@register_layer
class SigmoidCrossEntropyLoss(_NormalizedLoss):
    """The cross-entropy of each score's sigmoid with its target, a probability. By default, summed for each item."""

    default_normalization = "BATCH_SIZE"

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        scores, targets = map(math.prod, bottoms)
        require(bottoms[0], "the scores need a batch axis.")
        require(scores == targets, f"it has {targets} targets for {scores} scores; give one for each.")
        return [()]

    def differentiable(self, bottom: int) -> bool:
        return True  # the targets are labels where they are whole numbers, but a net may also compute them

    def forward(self, ctx: Context, scores: Tensor, targets: Tensor) -> Tensor:
        wide = widened(scores)
        chances = reshaped(targets, scores.shape).to(wide.dtype)
        # Both terms are positive, so a confident score loses no precision.
        losses = torch.where(wide > 0, wide * (1 - chances), -wide * chances) + softplus(-wide.abs())
        ignored = valid = None
        if self.ignore_label is not None:
            ignored = chances.trunc() == self.ignore_label
            losses, valid = losses.masked_fill(ignored, 0), (~ignored).sum(dtype=wide.dtype)
        ctx.save(scores, chances, ignored, valid)
        return self._normalized(ctx, losses.sum(), valid)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor]:
        scores, chances, ignored, valid = ctx.saved
        wide, factor = widened(scores), self._normalized(ctx, widened(top_diff), valid)
        diffs = [(torch.sigmoid(wide) - chances) * factor, wide * -factor]
        return [
            reshaped(diff if ignored is None else diff.masked_fill(ignored, 0), shape)
            for diff, shape in zip(diffs, ctx.bottom_shapes, strict=True)
        ]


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


def _scores_diff(ctx: Context, log_prob_diff: Tensor, log_prob: Tensor, prob_diff: Tensor | None, axis: int) -> Tensor:
    if prob_diff is not None:
        log_prob_diff = log_prob_diff + log_prob.exp() * _to_rows(prob_diff, axis)
    diff = aten._log_softmax_backward_data(log_prob_diff, log_prob, 1, log_prob.dtype)
    return _from_rows(diff.to(ctx.dtype), ctx.bottom_shapes[0], axis)


def _to_rows(blob: Tensor, axis: int) -> Tensor:
    count = blob.shape[axis]
    classes_last = blob if axis in (-1, blob.dim() - 1) else blob.movedim(axis, -1)
    return reshaped(classes_last, (blob.numel() // count, count))


def _from_rows(rows: Tensor, shape: Shape, axis: int) -> Tensor:
    axis = canonical_axis(axis, shape)
    classes_last = reshaped(rows, (*shape[:axis], *shape[axis + 1 :], shape[axis]))
    return classes_last if axis == len(shape) - 1 else classes_last.movedim(-1, axis)
