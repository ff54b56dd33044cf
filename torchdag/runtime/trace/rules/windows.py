"""Rules for convolutions, poolings and norms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torchdag.runtime.trace.ir import View, views_in
from torchdag.runtime.trace.rules.table import (
    Shape,
    elementwise_order,
    new_result,
    rule,
    same_shape,
    samples_of,
    suggested_order,
)
from torchdag.runtime.trace.sizes import Number, equal
from torchdag.runtime.trace.views import is_contiguous, per_axis


def _convolved_shape(bottom: View, weight: View, *options: Any) -> list[Number] | None:
    *steps, transposed, extra, groups = options
    plane, (first, second, *kernel) = bottom.shape[2:], weight.shape
    if not 1 <= len(plane) == len(kernel) <= 3 or 0 in (*bottom.shape, *weight.shape) or groups < 1 or first % groups:
        return None
    if bottom.dtype != weight.dtype or not equal(bottom.shape[1], first if transposed else second * groups):
        return None
    if len(plane) == 1 and not is_contiguous(weight):  # the result's layout then depends on torch's choice of kernel
        return None
    shape = [bottom.shape[0], second * groups if transposed else first]
    axes = (per_axis(values, len(plane)) for values in (*steps, extra))
    for size, taps, stride, pad, dilation, more in zip(plane, kernel, *axes, strict=True):
        span = dilation * (taps - 1) + 1
        if min(stride, dilation) < 1 or min(pad, more) < 0:
            return None
        shape.append(
            (size - 1) * stride + span - 2 * pad + more if transposed else (size + 2 * pad - span) // stride + 1
        )
    return shape if all(size >= 1 for size in shape) else None


@rule("convolution")
def _convolution(op: OpOverload, bottom: View, weight: View, bias: View | None, *options: Any) -> View | None:
    shape = _convolved_shape(bottom, weight, *options)
    if shape is None or (bias is not None and (bias.dtype != bottom.dtype or not same_shape(bias.shape, shape[1:2]))):
        return None
    return new_result(shape, bottom, suggested_order(bottom, weight))


@rule("convolution_backward")
def _convolution_backward(op: OpOverload, diff: View, bottom: View, weight: View, _: Any, *options: Any) -> Any:
    shape, order = _convolved_shape(bottom, weight, *options[:-1]), suggested_order(bottom, weight)
    if shape is None or diff.dtype != bottom.dtype or not same_shape(diff.shape, shape):
        return None
    results = (
        new_result(bottom.shape, bottom, order),
        new_result(weight.shape, weight, order),
        new_result(shape[1:2], weight),
    )
    return [result if wanted else None for result, wanted in zip(results, options[-1], strict=True)]


def _pooled_shape(bottom: View, kernel: Shape, stride: Shape, pad: Shape, dilation: Shape, ceil: bool) -> Any:
    if len(bottom.shape) != 4 or 0 in bottom.shape or not bottom.dtype.is_floating_point:
        return None
    shape = list(bottom.shape[:2])
    axes = (per_axis(values, 2) for values in (kernel, stride or kernel, pad, dilation))
    for size, taps, step, margin, gap in zip(bottom.shape[2:], *axes, strict=True):
        if taps < 1 or step < 1 or gap < 1 or not 0 <= 2 * margin <= taps:
            return None
        last = (size + 2 * margin - gap * (taps - 1) - 1 + (step - 1 if ceil else 0)) // step
        shape.append(last if ceil and last * step >= size + margin else last + 1)
    return shape if all(size >= 1 for size in shape) else None


@rule("max_pool2d_with_indices")
def _max_pool(op: OpOverload, bottom: View, *window: Any) -> list[View] | None:
    shape, order = _pooled_shape(bottom, *window), suggested_order(bottom)
    return shape and [new_result(shape, bottom, order), new_result(shape, bottom._replace(dtype=torch.int64), order)]


@rule("avg_pool2d")
def _avg_pool(op: OpOverload, bottom: View, kernel: Shape, stride: Shape, pad: Shape, ceil: bool, *_: Any) -> Any:
    shape = _pooled_shape(bottom, kernel, stride, pad, [1], ceil)
    return shape and new_result(shape, bottom, suggested_order(bottom))


@rule("max_pool2d_with_indices_backward")
def _max_pool_backward(op: OpOverload, diff: View, bottom: View, *rest: Any) -> View | None:
    *window, winners = rest
    shape = _pooled_shape(bottom, *window)
    fits = shape is not None and same_shape(diff.shape, shape) and same_shape(winners.shape, shape)
    return new_result(bottom.shape, bottom, suggested_order(bottom)) if fits else None


@rule("avg_pool2d_backward _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward")
def _pool_backward(op: OpOverload, diff: View, bottom: View, *_: Any) -> View:
    return new_result(bottom.shape, bottom, suggested_order(bottom))


@rule("upsample_bilinear2d upsample_bicubic2d upsample_nearest2d _upsample_nearest_exact2d _adaptive_avg_pool2d")
def _resample(op: OpOverload, bottom: View, plane: Shape, *_: Any) -> View:
    return new_result([*bottom.shape[:-2], *plane], bottom, suggested_order(bottom))


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(op: OpOverload, bottom: View, plane: Shape) -> list[View]:
    return [_resample(op, like, plane) for like in (bottom, bottom._replace(dtype=torch.int64))]


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(op: OpOverload, query: View, key: View, value: View, *rest: Any) -> list[View]:
    top, sums = samples_of(op, query, key, value, *rest)
    return [
        new_result(query.shape, top, elementwise_order(query.shape, [query])),
        new_result(query.shape[:3], sums, [0, 2, 1]),
    ]


@rule("upsample_bilinear2d_backward upsample_nearest2d_backward _upsample_nearest_exact2d_backward")
def _upsample_backward(op: OpOverload, diff: View, plane: Shape, shape: Shape, *_: Any) -> View:
    return new_result(shape, diff, suggested_order(diff))


@rule("upsample_bicubic2d_backward")
def _bicubic_backward(op: OpOverload, diff: View, plane: Shape, shape: Shape, *_: Any) -> View:
    return new_result(shape, diff)


def _per_channel(batch: View, samples: Sequence[Tensor | None], others: Sequence[Any]) -> list[View | None] | None:
    """A batch norm's results: one like the batch, and two that have a number for each channel or are empty."""
    channels = batch.shape[1:2]
    if 0 in batch.shape or not all(same_shape(view.shape, channels) for view in views_in(others) if view.shape != (0,)):
        return None
    top = None if samples[0] is None else new_result(batch.shape, samples[0], suggested_order(batch))
    return [top, *(None if it is None else new_result(channels if it.numel() else [0], it) for it in samples[1:])]


@rule("native_batch_norm")
def _batch_norm(op: OpOverload, batch: View, *rest: Any) -> Any:
    return _per_channel(batch, samples_of(op, batch, *rest), rest)


@rule("native_batch_norm_backward")
def _batch_norm_backward(op: OpOverload, diff: View, batch: View, *rest: Any) -> Any:
    if not same_shape(diff.shape, batch.shape):
        return None
    return _per_channel(batch, samples_of(op, diff, batch, *rest), rest)


def _fits_features(bottom: View, features: Shape, params: Sequence[Any]) -> bool:
    shapes = [bottom.shape[-len(features) :], *(view.shape for view in views_in(params))]
    return 0 not in bottom.shape and all(same_shape(shape, features) for shape in shapes)


@rule("native_layer_norm")
def _layer_norm(op: OpOverload, bottom: View, features: Shape, *rest: Any) -> list[View] | None:
    if not _fits_features(bottom, features, rest):
        return None
    ones = [1] * len(features)
    top, *statistics = samples_of(op, bottom, ones, *rest)
    return [new_result(bottom.shape, top), *(new_result([*bottom.shape[: -len(ones)], *ones], it) for it in statistics)]


@rule("native_layer_norm_backward")
def _layer_norm_backward(op: OpOverload, diff: View, bottom: View, features: Shape, *rest: Any) -> Any:
    if not (same_shape(diff.shape, bottom.shape) and _fits_features(bottom, features, rest[2:])):
        return None
    samples = samples_of(op, diff, bottom, [1] * len(features), *rest)
    shapes = bottom.shape, features, features
    return [
        None if sample is None else new_result(shape, sample) for shape, sample in zip(shapes, samples, strict=True)
    ]


@rule("native_group_norm")
def _group_norm(op: OpOverload, bottom: View, gain: Any, bias: Any, batch: Number, *rest: Any) -> list[View] | None:
    *_, groups, _ = rest
    if bottom.dtype.itemsize < 4:  # the statistics' dtype then depends on the parameters'
        return None
    statistics = [new_result([batch, groups], bottom) for _ in range(2)]
    return [new_result(bottom.shape, bottom, suggested_order(bottom)), *statistics]


@rule("native_group_norm_backward")
def _group_norm_backward(op: OpOverload, diff: View, bottom: View, mean: View, *rest: Any) -> Any:
    if mean.dtype != bottom.dtype or not same_shape(diff.shape, bottom.shape):
        return None
    per_channel = [new_result(bottom.shape[1:2], bottom) for _ in range(2)]
    results = new_result(bottom.shape, bottom, suggested_order(bottom)), *per_channel
    return [result if wanted else None for result, wanted in zip(results, rest[-1], strict=True)]
