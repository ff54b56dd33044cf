"""Activations, norms, attention and losses as simpler ops, which fuse and which have derivatives of any order."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchdag.blobs import is_half
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.ctc import CTC
from torchdag.runtime.tracer.places import refuse
from torchdag.runtime.tracer.rewrites.table import rewrite

_LINEAR_FROM = 50  # from here on, softplus(x) is x even in float64


@rewrite("div.Tensor_mode div.Scalar_mode")
def _divide(dividend: Tensor, divisor: Any, rounding_mode: str | None) -> Any:
    return dividend / divisor if rounding_mode is None else NotImplemented


@rewrite("log_sigmoid")
def _log_sigmoid(x: Tensor) -> Tensor:
    return F.softplus(x, -1, _LINEAR_FROM)


@rewrite("glu")
def _glu(x: Tensor, dim: int) -> Tensor:
    value, gate = x.split_with_sizes([x.shape[dim] // 2] * 2, dim)
    return value * gate.sigmoid()


@rewrite("bmm")
def _outer_products(left: Tensor, right: Tensor) -> Any:
    is_outer = left.dim() == right.dim() == 3 and left.shape[2] == right.shape[1] == 1
    return left * right if is_outer and left.shape[0] == right.shape[0] else NotImplemented


@rewrite("addmv")
def _add_product(start: Tensor, matrix: Tensor, vector: Tensor, beta: float, alpha: float) -> Tensor:
    return torch.addmm(start.unsqueeze(-1), matrix, vector.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)


@rewrite("addr")
def _add_outer_product(start: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> Tensor:
    return torch.addmm(start, left.unsqueeze(1), right.unsqueeze(0), beta=beta, alpha=alpha)


@rewrite("vdot")
def _real_dot(left: Tensor, right: Tensor) -> Tensor:
    return left.dot(right)


@rewrite("trace")
def _trace(matrix: Tensor) -> Any:
    return matrix.diagonal().sum() if matrix.dim() == 2 else NotImplemented


@rewrite("bilinear")
def _bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    mixed = F.linear(second, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    top = (mixed * first.unsqueeze(-2)).sum(-1)
    return top if bias is None else top + bias


@rewrite("embedding")
def _embedding(table: Tensor, indices: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Tensor:
    if by_frequency:
        refuse("An embedding with scale_grad_by_freq cannot be traced. Leave that option out.")
    rows = table.index_select(0, indices.reshape(-1)).reshape(*indices.shape, table.shape[1])
    return rows if padding < 0 else torch.where((indices == padding).unsqueeze(-1), rows.detach(), rows)


@rewrite("grid_sampler")
def _grid_sampler(image: Tensor, grid: Tensor, *options: Any) -> Any:
    """Never cuDNN's, so that there is one op to know."""
    return aten.grid_sampler_2d(image, grid, *options) if image.dim() == 4 else NotImplemented


# Statistics


@rewrite("var_mean.correction")
def _variance_and_mean(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    return aten.var.correction(x, dim, correction=correction, keepdim=keepdim), aten.mean.dim(x, dim, keepdim)


@rewrite("std_mean.correction")
def _deviation_and_mean(x: Tensor, dim: Any, correction: Any, keepdim: bool) -> tuple[Tensor, Tensor]:
    return aten.std.correction(x, dim, correction=correction, keepdim=keepdim), aten.mean.dim(x, dim, keepdim)


@rewrite("norm.Scalar norm.ScalarOpt_dim")
def _norm(x: Tensor, order: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    return torch.linalg.vector_norm(x, 2 if order is None else order, dim or None, keepdim)


@rewrite("dist")
def _distance(first: Tensor, second: Tensor, order: float) -> Tensor:
    return _norm(first - second, order)


@rewrite("_weight_norm")
def _weight_norm(direction: Tensor, gain: Tensor, dim: int) -> Tensor:
    return direction * (gain / torch.norm_except_dim(direction, 2, dim))


@rewrite("rms_norm")
def _rms_norm(x: Tensor, shape: Sequence[int], gain: Tensor | None, eps: float | None) -> Tensor:
    wide = x.float() if x.dtype.itemsize < 4 else x
    mean_square = (wide * wide).mean([*range(-len(shape), 0)], keepdim=True)
    top = wide * (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (top if gain is None else top * gain).to(x.dtype)


@rewrite("batch_norm")
def _batch_norm(x: Tensor, gain: Any, bias: Any, means: Any, *rest: Any) -> Any:
    """Never cuDNN's, so that there is one op to know. For an empty batch torch calls no kernel."""
    if 0 in x.shape:
        return NotImplemented
    if means is not None and is_half(x.dtype):  # float32 statistics go only with a float32 gain and bias
        gain, bias = (None if it is None else it.to(means.dtype) for it in (gain, bias))
    return aten.native_batch_norm(x, gain, bias, means, *rest[:-1])[0]


@rewrite("instance_norm")
def _instance_norm(x: Tensor, gain: Any, bias: Any, means: Any, *rest: Any) -> Any:
    """torch would round float32 statistics to a half type before it updates them."""
    if means is None or means.dtype == x.dtype or not is_half(x.dtype):
        return NotImplemented
    wide = (None if it is None else it.to(means.dtype) for it in (x, gain, bias))
    return aten.instance_norm(*wide, means, *rest).to(x.dtype)


@rewrite("native_batch_norm")
def _with_statistics(x: Tensor, gain: Any, bias: Any, means: Any, variances: Any, training: bool, *rest: Any) -> Any:
    """The op changes the running statistics without saying so. Here they are written as any tensor is."""
    momentum, eps = rest
    if not training or (means is None and variances is None):
        return NotImplemented
    top, mean, inverse_std = aten.native_batch_norm(x, gain, bias, None, None, True, momentum, eps)
    count = x.numel() // x.shape[1]
    with torch.no_grad():
        if means is not None:
            means.mul_(1 - momentum).add_(mean, alpha=momentum)
        if variances is not None:
            variance = (inverse_std**-2 - eps).clamp(min=0)
            variances.mul_(1 - momentum).add_(variance * (momentum * count / (count - 1)))
    return top, mean, inverse_std


# Attention


@rewrite("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: Any,
    grouped: bool = False,
) -> Tensor:
    if grouped:
        key, value = (it.repeat_interleave(query.shape[-3] // it.shape[-3], -3) for it in (key, value))
    scores = (query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)) @ key.mT
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores + scores.new_zeros(future.shape).masked_fill(future, -math.inf)
    if mask is None:
        return F.dropout(scores.softmax(-1), dropout) @ value
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return F.dropout(aten._safe_softmax(scores, -1), dropout) @ value  # noqa: SLF001  # a row with no key gives zeros


# Losses


def _reduced(terms: Tensor, reduction: int) -> Tensor:
    """ATen's numbers for none, mean and sum."""
    return terms if reduction == 0 else terms.mean() if reduction == 1 else terms.sum()


@rewrite("mse_loss")
def _squared_error(prediction: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduced((prediction - target) ** 2, reduction)


@rewrite("huber_loss")
def _huber_loss(prediction: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    size = (prediction - target).abs()
    return _reduced(torch.where(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta)), reduction)


@rewrite("smooth_l1_loss")
def _smooth_l1_loss(prediction: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if beta == 0:
        return _reduced((prediction - target).abs(), reduction)
    return _huber_loss(prediction, target, reduction, beta) / beta


@rewrite("binary_cross_entropy_with_logits")
def _logistic_loss(logits: Tensor, target: Tensor, weight: Any, positive_weight: Any, reduction: int) -> Tensor:
    surprise = F.softplus(-logits, 1, _LINEAR_FROM)
    if positive_weight is not None:
        surprise = surprise * ((positive_weight - 1) * target + 1)
    terms = (1 - target) * logits + surprise
    return _reduced(terms if weight is None else terms * weight, reduction)


@rewrite("soft_margin_loss")
def _soft_margin_loss(prediction: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _reduced(F.softplus(-prediction * target, 1, _LINEAR_FROM), reduction)


@rewrite("ctc_loss.IntList ctc_loss.Tensor")
def _ctc_loss(log_chances: Tensor, text: Tensor, frames: Any, letters: Any, blank: int, *rest: Any) -> Tensor:
    reduction, zero_infinity = rest
    frames, letters = ((it if isinstance(it, Tensor) else _whole_numbers(it)).reshape(-1) for it in (frames, letters))
    is_batch = log_chances.dim() == 3
    losses, _ = CTC(log_chances if is_batch else log_chances.unsqueeze(1), text, frames, letters, blank, zero_infinity)
    if reduction == 1:
        return (losses / letters.to(losses.device).clamp(min=1)).mean()
    return _reduced(losses if is_batch else losses.squeeze(0), reduction)


def _whole_numbers(numbers: Sequence[int]) -> Tensor:
    return torch.tensor([int(number) for number in numbers], dtype=torch.int64)
