"""Elementary functions of each element."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, require
from torchdag.layers.options import check_floats
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import scaled, widened


@register_layer
class AbsVal(Layer):
    """|x|."""

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        ctx.save(bottom)
        return bottom.abs()

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (bottom,) = ctx.saved
        return top_diff * bottom.sign()


@register_layer
class Power(Layer):
    """(scale * x + shift) ** power."""

    power: float = 1.0
    scale: float = 1.0
    shift: float = 0.0

    def __post_init__(self) -> None:
        check_floats(self, "power", "scale", "shift")

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        if self.power * self.scale == 0:
            return torch.full_like(widened(bottom), self.shift).pow(self.power)
        inner = _affine(bottom, self.scale, self.shift)
        if self.power == 1:
            return inner
        ctx.save(bottom)
        return inner.pow(self.power)

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        if self.power * self.scale == 0:
            return torch.zeros_like(top_diff)
        diff = scaled(widened(top_diff), self.power * self.scale)
        if self.power == 1:
            return diff
        (bottom,) = ctx.saved
        # Not the top divided by its base, which is NaN where the base is 0.
        return diff * _affine(bottom, self.scale, self.shift).pow(self.power - 1)


@register_layer
class Exp(Layer):
    """base ** (scale * x + shift), where a base of -1 stands for e."""

    base: float = -1.0
    scale: float = 1.0
    shift: float = 0.0

    def __post_init__(self) -> None:
        check_floats(self, "base", "scale", "shift")
        ln(self.base)

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        top = _affine(bottom, self.scale * ln(self.base), self.shift * ln(self.base)).exp().to(ctx.dtype)
        ctx.save(top)
        return top

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (top,) = ctx.saved
        return scaled(top_diff * top, self.scale * ln(self.base))


@register_layer
class Log(Layer):
    """The logarithm of scale * x + shift, where a base of -1 stands for e."""

    base: float = -1.0
    scale: float = 1.0
    shift: float = 0.0

    def __post_init__(self) -> None:
        check_floats(self, "base", "scale", "shift")
        require(ln(self.base) != 0, "there is no logarithm to base 1; give another base, or -1 for e.")

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        ctx.save(bottom)
        if self.shift == 1:  # adding it would round a small bottom away
            return scaled(_affine(bottom, self.scale, 0).log1p(), 1 / ln(self.base))
        return scaled(_affine(bottom, self.scale, self.shift).log(), 1 / ln(self.base))

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        (bottom,) = ctx.saved
        return scaled(top_diff / _affine(bottom, self.scale, self.shift), self.scale / ln(self.base))


def _affine(blob: Tensor, scale: float, shift: float) -> Tensor:
    """scale * blob + shift, widened, since the function that follows would magnify a half type's rounding."""
    product = scaled(widened(blob), scale)
    return product + shift if shift else product


def ln(base: float) -> float:
    require(base == -1 or 0 < base < math.inf, f"base must be positive, or -1 for e, not {base}.")
    return 1 if base == -1 else math.log(base)
