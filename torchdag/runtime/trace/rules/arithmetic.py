"""Rules for element-wise ops, reductions, products and losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torchdag.runtime.trace.ir import Call, View, views_in
from torchdag.runtime.trace.rules.table import (
    elementwise_order,
    new_result,
    rule,
    same_shape,
    samples_of,
)
from torchdag.runtime.trace.rules.views import axis_of
from torchdag.runtime.trace.schemas import aten, schema_of
from torchdag.runtime.trace.sizes import Number, equal


def broadcast_shape(views: Sequence[View]) -> list[Number] | None:
    shape: list[Number] = [1] * max(len(view.shape) for view in views)
    for view in views:
        for axis, size in enumerate(view.shape, len(shape) - len(view.shape)):
            if shape[axis] == 1:
                shape[axis] = size
            elif size != 1 and not equal(size, shape[axis]):
                return None
    return shape


def fits_in_place(call: Call) -> bool:
    """Whether a call that writes into its arguments is known to leave their shapes as they are."""
    if torch.Tag.pointwise in call.op.tags or call.op.overloadpacket in (aten.copy_, aten.masked_fill_):
        targets = [view for view in call.updated if call.op is aten.copy_.default]
        shape = broadcast_shape([*call.reads, *targets]) if call.reads else None
        return shape is not None and all(same_shape(view.shape, shape) for view in call.updated)
    return not any(parameter.is_out for parameter in schema_of(call.op).arguments)


@rule(  # besides the ops that torch tags as pointwise
    "masked_fill.Scalar masked_fill.Tensor floor_divide floor_divide.Scalar rsub.Scalar rsub.Tensor _prelu_kernel "
    "elu elu_backward leaky_relu leaky_relu_backward softplus softplus_backward hardtanh hardtanh_backward threshold "
    "silu silu_backward gelu gelu_backward mish mish_backward hardsigmoid hardsigmoid_backward hardswish "
    "hardswish_backward celu fill.Scalar hardshrink softshrink"
)
def elementwise(op: OpOverload, *args: Any) -> list[View] | None:
    operands = [value for value in args if isinstance(value, View)]
    if not operands or (shape := broadcast_shape(operands)) is None:
        return None
    return [new_result(shape, sample, elementwise_order(shape, operands)) for sample in samples_of(op, *args)]


@rule("_softmax _safe_softmax _log_softmax cumsum cumprod logcumsumexp tril triu sort sort.stable")
def _like_input(op: OpOverload, view: View, *rest: Any) -> list[View]:
    return [new_result(view.shape, sample) for sample in samples_of(op, view, *rest)]


@rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(op: OpOverload, diff: View, top: View, *rest: Any) -> list[View] | None:
    return _like_input(op, diff, top, *rest) if same_shape(diff.shape, top.shape) else None


@rule(
    "sum sum.dim_IntList mean mean.dim amax amin max min max.dim min.dim argmax argmin prod prod.dim_int logsumexp "
    "any any.dim any.dims all all.dim all.dims linalg_vector_norm nansum var.correction std.correction "
    "var_mean.correction std_mean.correction"
)
def _reduction(op: OpOverload, view: View, *rest: Any) -> list[View] | None:
    args = {parameter.name: value for parameter, value in zip(schema_of(op).arguments[1:], rest, strict=True)}
    dims, rank = args.get("dim"), len(view.shape)
    if 0 in view.shape:
        return None
    if dims is not None and type(dims) is not int and not dims and op in (aten.any.dims, aten.all.dims):
        return None  # to these alone, an empty list means no axis
    axes = {axis_of(dim, rank) for dim in ([dims] if type(dims) is int else dims or range(rank))}
    shape = [
        1 if axis in axes else size for axis, size in enumerate(view.shape) if args.get("keepdim") or axis not in axes
    ]
    if "correction" in args:
        args["correction"] = 0  # or torch would warn that the sample has one element
    return [new_result(shape, sample) for sample in samples_of(op, view, *args.values())]


@rule("mm bmm addmm baddbmm")
def _product(op: OpOverload, *args: Any) -> View | None:
    *start, left, right = views_in(args)
    rank = 2 if op in (aten.mm.default, aten.addmm.default) else 3
    if len(left.shape) != rank or not same_shape(right.shape[:-1], (*left.shape[:-2], left.shape[-1])):
        return None
    result = new_result([*left.shape[:-1], right.shape[-1]], samples_of(op, *args)[0])
    shape = broadcast_shape([result, *start])
    return result if shape is not None and same_shape(shape, result.shape) else None


@rule("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _loss(op: OpOverload, *args: Any) -> list[View] | None:
    reduction = next(value for value in args if type(value) is int)
    losses = elementwise(op, *args)
    return [new_result((), losses[0])] if losses and reduction else losses


@rule("binary_cross_entropy_backward")
def _cross_entropy_backward(op: OpOverload, diff: View, chances: View, *_: Any) -> View:
    return new_result(chances.shape, chances, elementwise_order(chances.shape, [chances]))


@rule("mse_loss_backward smooth_l1_loss_backward huber_loss_backward")
def _loss_backward(op: OpOverload, diff: View, bottom: View, *rest: Any) -> list[View] | None:
    diffs = elementwise(op, diff, bottom, *rest)
    return diffs and [new_result(diffs[0].shape, diffs[0])]


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(op: OpOverload, scores: View, labels: View, weight: Any, reduction: int, _: Any) -> list[View] | None:
    if len(scores.shape) < 2 or not same_shape(labels.shape, (scores.shape[0], *scores.shape[2:])):
        return None
    return [new_result(() if reduction else labels.shape, scores), new_result((), scores)]


@rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(op: OpOverload, diff: View, scores: View, *_: Any) -> View:
    return new_result(scores.shape, scores)


@rule("dot mv")
def _vector_product(op: OpOverload, left: View, right: View) -> View | None:
    sample = samples_of(op, left, right)[0]
    return new_result(left.shape[:-1], sample) if equal(left.shape[-1], right.shape[0]) else None


@rule("_assert_async _assert_async.msg")
def _check(op: OpOverload, condition: View, *_: Any) -> list[View] | None:
    """It has no results, and fails only when it is replayed."""
    return [] if all(size == 1 for size in condition.shape) else None
