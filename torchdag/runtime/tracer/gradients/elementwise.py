"""Backward rules of the ops that work element by element. At ties and kinks they give what torch gives."""

import math
from typing import Any

import torch
from torch import Tensor

from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.gradients.table import rule, without_gradient

_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


def _same(diff: Tensor) -> Tensor:
    return diff


def _times(diff: Tensor, factor: Any) -> Tensor:
    return diff if type(factor) is int and factor == 1 else diff * factor


def _only(where: Any, diff: Tensor) -> Tensor:
    """Choosing, unlike multiplying, also stops a NaN."""
    return torch.where(where, diff, 0)


def _tensor(value: Any, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else like.new_full((), value)


without_gradient("sign sgn floor ceil trunc round round.decimals floor_divide floor_divide.Scalar heaviside")
rule("alias clone _to_copy frac lift_fresh_copy", self=_same)
rule("neg", self=lambda diff: -diff)
rule("add.Tensor add.Scalar", self=_same, other=lambda diff, alpha: _times(diff, alpha))
rule("sub.Tensor sub.Scalar", self=_same, other=lambda diff, alpha: diff * -alpha)
rule("rsub.Tensor rsub.Scalar", self=lambda diff, alpha: diff * -alpha, other=_same)
rule("mul.Tensor mul.Scalar", self=lambda diff, other: diff * other, other=lambda diff, self: diff * self)
rule(
    "div.Tensor div.Scalar", self=lambda diff, other: diff / other, other=lambda diff, out, other: -diff * (out / other)
)
without_gradient("div.Tensor_mode div.Scalar_mode")  # without a rounding mode, they are traced as `div`
rule("remainder.Tensor remainder.Scalar", self=_same, other=lambda diff, self, other: -diff * (self // other))
rule("fmod.Tensor fmod.Scalar", self=_same, other=lambda diff, self, other: -diff * (self / other).trunc())
rule(
    "addcmul",
    self=_same,
    tensor1=lambda diff, tensor2, value: _times(diff, value) * tensor2,
    tensor2=lambda diff, tensor1, value: _times(diff, value) * tensor1,
)
rule(
    "addcdiv",
    self=_same,
    tensor1=lambda diff, tensor2, value: _times(diff, value) / tensor2,
    tensor2=lambda diff, tensor1, tensor2, value: diff * -value * tensor1 / (tensor2 * tensor2),
)
rule(
    "lerp.Scalar lerp.Tensor",
    self=lambda diff, weight: diff * (1 - weight),
    end=lambda diff, weight: diff * weight,
    weight=lambda diff, self, end: diff * (end - self),
)

# Powers and logarithms


def _power_base(diff: Tensor, self: Tensor, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor):
        return _only(exponent != 0, diff * exponent * self ** (exponent - 1))
    if exponent == 0:
        return torch.zeros_like(diff)
    return diff * (exponent * (self if exponent == 2 else self ** (exponent - 1)))


def _power_exponent(diff: Tensor, self: Any, exponent: Tensor, out: Tensor) -> Tensor:
    base = _tensor(self, out)
    return diff * _only((base != 0) | (exponent < 0), out * base.to(out.dtype).log())


def _xlogy_factor(diff: Tensor, self: Tensor, other: Any) -> Tensor:
    other = _tensor(other, diff)
    return _only((self != 0) | ~(other <= 0), torch.xlogy(diff, other))


def _logit(diff: Tensor, self: Tensor, eps: float | None) -> Tensor:
    least, outside = (0, math.nan) if eps is None else (eps, 0)
    return torch.where((self < least) | (self > 1 - least), outside, diff / (self * (1 - self)))


rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", self=_power_base, exponent=_power_exponent)
rule("reciprocal", self=lambda diff, out: -diff * (out * out))
rule("sqrt", self=lambda diff, out: diff / (2 * out))
rule("rsqrt", self=lambda diff, out: -0.5 * diff * out**3)
rule("hypot", self=lambda diff, self, out: diff * (self / out), other=lambda diff, other, out: diff * (other / out))
rule("exp", self=lambda diff, out: diff * out)
rule("exp2", self=lambda diff, out: diff * out * math.log(2))
rule("expm1", self=lambda diff, out: diff * (out + 1))
rule("log", self=lambda diff, self: diff / self)
rule("log2", self=lambda diff, self: diff / (self * math.log(2)))
rule("log10", self=lambda diff, self: diff / (self * math.log(10)))
rule("log1p", self=lambda diff, self: diff / (self + 1))
rule("logit", self=_logit)
rule(
    "logaddexp",
    self=lambda diff, self, other: diff / (1 + (other - self).exp()),
    other=lambda diff, self, other: diff / (1 + (self - other).exp()),
)
rule(
    "xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other",
    self=_xlogy_factor,
    other=lambda diff, self, other: diff * self / other,
)
rule("erf", self=lambda diff, self: diff * (-self * self).exp() * (2 / math.sqrt(math.pi)))
rule("erfc", self=lambda diff, self: diff * (-self * self).exp() * (-2 / math.sqrt(math.pi)))
rule("erfinv", self=lambda diff, out: diff * (out * out).exp() * (math.sqrt(math.pi) / 2))
rule("lgamma", self=lambda diff, self: diff * self.digamma())
rule("digamma", self=lambda diff, self: diff * self.polygamma(1))
rule("polygamma", self=lambda diff, self, n: diff * self.polygamma(n + 1))

# Angles

rule("deg2rad", self=lambda diff: diff.deg2rad())
rule("rad2deg", self=lambda diff: diff.rad2deg())
rule("sinc", self=lambda diff, self, out: _only(self != 0, diff * ((math.pi * self).cos() - out) / self))
rule("sin", self=lambda diff, self: diff * self.cos())
rule("cos", self=lambda diff, self: diff * -self.sin())
rule("tan", self=lambda diff, out: diff * (1 + out * out))
rule("asin", self=lambda diff, self: diff * (1 - self * self).rsqrt())
rule("acos", self=lambda diff, self: -diff * (1 - self * self).rsqrt())
rule("atan", self=lambda diff, self: diff / (1 + self * self))
rule(
    "atan2",
    self=lambda diff, self, other: diff * other / (self * self + other * other),
    other=lambda diff, self, other: diff * -self / (self * self + other * other),
)
rule("sinh", self=lambda diff, self: diff * self.cosh())
rule("cosh", self=lambda diff, self: diff * self.sinh())
rule("asinh", self=lambda diff, self: diff * (self * self + 1).rsqrt())
rule("acosh", self=lambda diff, self: diff * (self * self - 1).rsqrt())
rule("atanh", self=lambda diff, self: diff / (1 - self * self))

# Choices


def _winner(diff: Tensor, loses: Tensor, is_tie: Tensor) -> Tensor:
    return torch.where(loses, 0, torch.where(is_tie, diff * 0.5, diff))


def _between(diff: Tensor, self: Tensor, min: Any, max: Any) -> Tensor:
    diff = diff if min is None else _only(self >= min, diff)
    return diff if max is None else _only(self <= max, diff)


rule("abs", self=lambda diff, self: diff * self.sign())
rule(
    "maximum",
    self=lambda diff, self, other: _winner(diff, self < other, self == other),
    other=lambda diff, self, other: _winner(diff, self > other, self == other),
)
rule(
    "minimum",
    self=lambda diff, self, other: _winner(diff, self > other, self == other),
    other=lambda diff, self, other: _winner(diff, self < other, self == other),
)
rule(
    "fmax fmin",
    self=lambda diff, self, other, out: _only((self == out) | other.isnan(), diff),
    other=lambda diff, self, other, out: _only((self != out) & ~other.isnan(), diff),
)
rule("copysign.Tensor copysign.Scalar", other=None, self=lambda diff, self, out: _only(self != 0, diff * (out / self)))
rule(
    "clamp clamp.Tensor",
    self=_between,
    min=lambda diff, self, min, max: _only(self < min if max is None else (self < min) & (min < max), diff),
    max=lambda diff, self, min, max: _only(self > max if min is None else (self > max) | (max < min), diff),
)
rule(
    "clamp_min clamp_min.Tensor",
    self=lambda diff, self, min: _only(self >= min, diff),
    min=lambda diff, self, min: _only(self < min, diff),
)
rule(
    "clamp_max clamp_max.Tensor",
    self=lambda diff, self, max: _only(self <= max, diff),
    max=lambda diff, self, max: _only(self > max, diff),
)
rule(
    "where.self",
    condition=None,
    self=lambda diff, condition: _only(condition, diff),
    other=lambda diff, condition: torch.where(condition, 0, diff),
)
rule(
    "masked_fill.Scalar masked_fill.Tensor",
    mask=None,
    self=lambda diff, mask: torch.where(mask, 0, diff),
    value=lambda diff, mask: _only(mask, diff),
)
rule("nan_to_num", self=lambda diff, self: diff * self.isfinite())

# Activations. Those written out in arithmetic fuse with their neighbours, and have second derivatives.


def _gelu(diff: Tensor, self: Tensor, approximate: str) -> Tensor:
    if approximate == "tanh":
        slope = 2 * _NORMAL_PEAK * (1 + 3 * 0.044715 * self * self)
        bend = (2 * _NORMAL_PEAK * (self + 0.044715 * self**3)).tanh()
        return diff * (0.5 * (1 + bend) + 0.5 * self * (1 - bend * bend) * slope)
    return diff * (0.5 + 0.5 * (self * math.sqrt(0.5)).erf() + self * (-0.5 * self * self).exp() * _NORMAL_PEAK)


def _silu(diff: Tensor, self: Tensor) -> Tensor:
    gate = self.sigmoid()
    return diff * gate * (1 + self * (1 - gate))


def _elu(diff: Tensor, self: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    below = (self.clamp(max=0) * input_scale).exp() * (alpha * scale * input_scale)
    return diff * torch.where(self > 0, scale, below)


def _mish(diff: Tensor, self: Tensor) -> Tensor:
    gate = torch.nn.functional.softplus(self).tanh()
    return diff * (gate + self * self.sigmoid() * (1 - gate * gate))


rule("relu", self=lambda diff, out: aten.threshold_backward(diff, out, 0))
rule("threshold", self=lambda diff, self, threshold: aten.threshold_backward(diff, self, threshold))
rule("sigmoid", self=lambda diff, out: aten.sigmoid_backward(diff, out))
rule("tanh", self=lambda diff, out: aten.tanh_backward(diff, out))
rule("leaky_relu", self=lambda diff, self, negative_slope: torch.where(self > 0, diff, diff * negative_slope))
rule("hardtanh", self=lambda diff, self, min_val, max_val: aten.hardtanh_backward(diff, self, min_val, max_val))
rule("hardsigmoid", self=lambda diff, self: aten.hardsigmoid_backward(diff, self))
rule("hardswish", self=lambda diff, self: aten.hardswish_backward(diff, self))
rule("hardshrink softshrink", self=lambda diff, self, lambd: _only(self.abs() > lambd, diff))
rule("gelu", self=_gelu)
rule("silu", self=_silu)
rule("elu", self=_elu)
rule("celu", self=lambda diff, self, alpha: _elu(diff, self, alpha, 1, 1 / alpha))
rule("mish", self=_mish)
rule(
    "softplus",
    self=lambda diff, self, beta, threshold: torch.where(self * beta > threshold, diff, diff * (self * beta).sigmoid()),
)
rule(
    "_prelu_kernel",
    self=lambda diff, self, weight: torch.where(self > 0, diff, diff * weight),
    weight=lambda diff, self: torch.where(self > 0, 0, diff * self),
)

# ATen's backward kernels, for the derivatives of derivatives

rule(
    "threshold_backward",
    self=None,
    grad_output=lambda diff, self, threshold: aten.threshold_backward(diff, self, threshold),
)
rule(
    "hardtanh_backward",
    self=None,
    grad_output=lambda diff, self, min_val, max_val: aten.hardtanh_backward(diff, self, min_val, max_val),
)
rule("hardsigmoid_backward", self=None, grad_output=lambda diff, self: aten.hardsigmoid_backward(diff, self))
rule(
    "hardswish_backward",
    grad_output=lambda diff, self: aten.hardswish_backward(diff, self),
    self=lambda diff, grad_output, self: _only(self.abs() < 3, diff * grad_output / 3),
)
rule(
    "sigmoid_backward",
    grad_output=lambda diff, output: aten.sigmoid_backward(diff, output),
    output=lambda diff, grad_output, output: diff * grad_output * (1 - 2 * output),
)
rule(
    "tanh_backward",
    grad_output=lambda diff, output: aten.tanh_backward(diff, output),
    output=lambda diff, grad_output, output: diff * grad_output * (-2 * output),
)
