"""The activation and the dropout of self-normalising nets."""

from __future__ import annotations

import torch
from torch import Tensor

from torchdag.layers.activations import ELU
from torchdag.layers.base import Context, Layer, require
from torchdag.layers.options import check_floats
from torchdag.layers.registry import register_layer

LAMBDA = 1.050700987


@register_layer
class SeLu(ELU):
    """An ELU times 1.0507."""

    alpha: float = 1.67326324

    option_blocks = ("selu_param",)

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        return super().forward(ctx, bottom) * LAMBDA

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        return super().backward(ctx, top_diff) * LAMBDA


@register_layer
class SeLuDropout(Layer):
    """In training, sets elements to `alpha` with probability `dropout_ratio`, and restores the mean and variance."""

    dropout_ratio: float = 0.1
    alpha: float = -1.75809934

    option_blocks = ("selu_dropout_param",)
    random = True

    def __post_init__(self) -> None:
        check_floats(self, "dropout_ratio", "alpha")
        require(0 <= self.dropout_ratio < 1, f"dropout_ratio must be at least 0 and below 1, not {self.dropout_ratio}.")

    @property
    def _gain(self) -> float:
        return float(((1 - self.dropout_ratio) * (1 + self.alpha**2 * self.dropout_ratio)) ** -0.5)

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        if not ctx.training:
            return bottom
        ctx.save(kept := ctx.uniform(ctx.bottom_shapes[0]) >= self.dropout_ratio)
        return (torch.where(kept, bottom, self.alpha) - self.dropout_ratio * self.alpha) * self._gain

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        return top_diff * ctx.saved[0] * self._gain if ctx.training else top_diff
