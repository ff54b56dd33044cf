"""Backward rules of the ops that work along axes: sums, extremes, norms, running totals and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag.layers import Shape
from torchdag.layers.tensors import widened
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.gradients.table import rule

Dims = int | Sequence[int] | None


def _axes(dim: Dims, shape: Shape) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(len(shape))
    return sorted(axis % len(shape) for axis in dims) if shape else []


def _kept(result: Tensor, shape: Shape, dim: Dims = None) -> Tensor:
    """A reduction's result, with an axis of size 1 for each that it lost."""
    axes = _axes(dim, shape)
    return result.reshape([1 if axis in axes else size for axis, size in enumerate(shape)])


def _count(shape: Shape, dim: Dims = None) -> int:
    return math.prod(shape[axis] for axis in _axes(dim, shape))


rule("sum", self=lambda diff: diff)
rule("sum.dim_IntList", self=lambda diff, self_shape, dim: _kept(diff, self_shape, dim))
rule("mean", self=lambda diff, self_shape: diff / _count(self_shape))
rule("mean.dim", self=lambda diff, self_shape, dim: _kept(diff, self_shape, dim) / _count(self_shape, dim))
rule("nansum", self=lambda diff, self, dim: _kept(diff, self.shape, dim) * (self == self))

# Extremes. Ties share the diff, unless the op names one winner.


def _shared(diff: Tensor, self: Tensor, out: Tensor, dim: Dims = None) -> Tensor:
    winners = (self == _kept(out, self.shape, dim)).to(diff.dtype)
    return _kept(diff, self.shape, dim) / winners.sum(_axes(dim, self.shape), keepdim=True) * winners


def _shared_by_all(diff: Tensor, self: Tensor, out: Tensor) -> Tensor:
    winners = (self == out) | (self.isnan() & out.isnan())
    return torch.where(winners, diff / winners.sum(), 0)


def _to_places(diff: Tensor, self_shape: Shape, out1: Tensor, dim: int) -> Tensor:
    return diff.new_zeros(self_shape).scatter_add(dim, out1, diff)


def _to_place(diff: Tensor, self_shape: Shape, out1: Tensor, dim: int) -> Tensor:
    return _to_places(_kept(diff, self_shape, dim), self_shape, _kept(out1, self_shape, dim), dim)


rule("amax amin", self=_shared)
rule("max min median nanmedian", self=_shared_by_all)
rule("max.dim min.dim median.dim nanmedian.dim mode kthvalue", self=_to_place)
rule("sort sort.stable topk", self=_to_places)
# One element may win more often than a half type can count.
rule("cummax cummin", self=lambda diff, self_shape, out1, dim: _to_places(widened(diff), self_shape, out1, dim))

# Spreads and norms


def _variance(diff: Tensor, self: Tensor, dim: Dims, correction: Any) -> Tensor:
    freedom = _count(self.shape, dim) - (1 if correction is None else correction)
    centred = self - self.mean(_axes(dim, self.shape), keepdim=True)
    if freedom <= 0:
        return _kept(diff, self.shape, dim) * torch.where(centred == 0, math.nan, math.inf)
    return _kept(diff, self.shape, dim) * centred * (2 / freedom)


def _deviation(diff: Tensor, self: Tensor, out: Tensor, dim: Dims, correction: Any) -> Tensor:
    return _variance(torch.where(out == 0, 0, diff / (2 * out)), self, dim, correction)


def _norm(diff: Tensor, self: Tensor, out: Tensor, dim: Dims, ord: float) -> Tensor:
    diff, norm = _kept(diff, self.shape, dim), _kept(out, self.shape, dim)
    if ord == 0:
        return torch.zeros_like(self)
    if ord == 1:
        return diff * self.sign()
    if ord == 2:
        return diff * torch.where(norm == 0, 0, self / norm)
    if math.isinf(ord):
        return _shared(diff, self.abs(), norm, dim) * self.sign()
    slope = torch.where(self == 0, 0, self.sign() * self.abs() ** (ord - 1))
    return slope * torch.where(norm == 0, 0, diff * norm ** (1 - ord))


def _log_sum_exp(diff: Tensor, self: Tensor, out: Tensor, dim: Dims) -> Tensor:
    return _kept(diff, self.shape, dim) * (self - _kept(out, self.shape, dim)).exp()


rule("var.correction", self=_variance)
rule("std.correction", self=_deviation)
rule("linalg_vector_norm", self=_norm)
rule("logsumexp", self=_log_sum_exp)

# Products and running totals


def _from_the_end(terms: Tensor, dim: int) -> Tensor:
    return terms.flip(dim).cumsum(dim).flip(dim)


def _product_before(self: Tensor, dim: int) -> Tensor:
    """For each element, the product of those before it."""
    first = torch.ones_like(self.narrow(dim, 0, 1))
    return torch.cat([first, self.narrow(dim, 0, self.shape[dim] - 1)], dim).cumprod(dim)


def _product(diff: Tensor, self: Tensor, dim: int) -> Tensor:
    """It never divides, so zeros need no care."""
    if self.dim() == 0 or self.numel() == 0:
        return _kept(diff, self.shape, dim).expand(self.shape)
    return _kept(diff, self.shape, dim) * _product_before(self, dim) * _product_before(self.flip(dim), dim).flip(dim)


def _running_product(diff: Tensor, self: Tensor, out: Tensor, dim: int) -> Tensor:
    """Before the first zero the diff is a quotient. At it, the product goes on as if it were 1. Later ones get none."""
    if self.dim() == 0 or self.numel() == 0:
        return diff
    is_zero = self == 0
    zeros = is_zero.cumsum(dim)
    is_first = is_zero & (zeros == 1)
    quotient = _from_the_end(diff * out, dim) / torch.where(is_zero, 1, self)
    at_first = _from_the_end(diff * torch.where(is_first, 1, self).cumprod(dim), dim)
    return torch.where(zeros == 0, quotient, torch.where(is_first, at_first, 0))


def _running_log_sum_exp(diff: Tensor, self: Tensor, out: Tensor, dim: int) -> Tensor:
    """The positive and the negative diffs are summed apart, each in logarithms."""
    if self.dim() == 0 or self.numel() == 0:
        return diff

    def share(part: Tensor) -> Tensor:
        logs = torch.where(part > 0, part.abs().log(), torch.finfo(diff.dtype).min)
        return ((logs - out).flip(dim).logcumsumexp(dim).flip(dim) + self).exp()

    return share(diff) - share(-diff)


rule("prod", self=lambda diff, self: _product(diff, self.flatten(), 0).reshape(self.shape))
rule("prod.dim_int", self=_product)
rule("cumsum", self=lambda diff, dim: _from_the_end(diff, dim) if diff.dim() else diff)
rule("cumprod", self=_running_product)
rule("logcumsumexp", self=_running_log_sum_exp)

# Softmax

rule("_softmax _safe_softmax", self=lambda diff, out, dim: aten._softmax_backward_data(diff, out, dim, out.dtype))
rule("_log_softmax", self=lambda diff, out, dim: aten._log_softmax_backward_data(diff, out, dim, out.dtype))
rule(
    "_softmax_backward_data",
    grad_output=lambda diff, output, dim: aten._softmax_backward_data(diff, output, dim, output.dtype),
    output=lambda diff, grad_output, output, dim: (
        diff * (grad_output - (grad_output * output).sum(dim, True)) - grad_output * (diff * output).sum(dim, True)
    ),
)
rule(
    "_log_softmax_backward_data",
    grad_output=lambda diff, output, dim: diff - (diff * output.exp()).sum(dim, True),
    output=lambda diff, grad_output, output, dim: -diff * output.exp() * grad_output.sum(dim, True),
)
