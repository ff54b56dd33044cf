"""Layers that combine blobs element by element, or sum one up."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Literal

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Param, Shape, canonical_axis, require
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.options import as_tuple, check_choice, check_floats, check_ints, real_number
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import as_terms, reshaped, scaled, summed_to, wide_dtype, widened

EltwiseOp = Literal["PROD", "SUM", "MAX"]
ReductionOp = Literal["SUM", "ASUM", "SUMSQ", "MEAN"]


def _is_gate(shape: Shape, images: Shape) -> bool:
    """Whether it is (N, C, 1, 1) for (N, C, H, W). OpenCV spreads that over each plane, where Caffe refuses it."""
    return len(shape) == len(images) >= 4 and all(size == 1 for size in shape[2:]) and shape[:2] == images[:2]


@register_layer
class Eltwise(Layer):
    """The sum, product or maximum of bottoms of one shape. A sum weighs them by `coeff`; a product also takes gates.

    A product's gradient never divides, so `stable_prod_grad` changes nothing.
    """

    operation: EltwiseOp = "SUM"
    coeff: tuple[float, ...] = ()
    stable_prod_grad: bool = True

    bottom_count = (2, None)

    def __post_init__(self) -> None:
        check_choice("operation", self.operation, EltwiseOp)
        object.__setattr__(self, "coeff", tuple(real_number("coeff", value) for value in as_tuple(self.coeff)))
        require(not (self.coeff and self.operation == "PROD"), "coeff applies to SUM, not to PROD.")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(
            len(self.coeff) in (0, len(bottoms)),
            f"it has {len(self.coeff)} coeff values for {len(bottoms)} bottoms; give one for each bottom.",
        )
        top, takes_gates = bottoms[0], self.operation == "PROD"  # in a sum, such a shape is likelier a mistake
        for shape in bottoms[1:]:
            if takes_gates and _is_gate(top, shape):
                top = shape
            require(
                shape == top or (takes_gates and _is_gate(shape, top)),
                f"the shapes {top} and {shape} differ; Scale can broadcast a product.",
            )
        return [top]

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tensor:
        if self.operation == "SUM":
            terms, coeffs = as_terms(bottoms), self.coeff or (1,) * len(bottoms)
            top = scaled(terms[0], coeffs[0])
            for term, coeff in zip(terms[1:], coeffs[1:], strict=True):
                top = torch.add(top, term, alpha=coeff)
            return top
        if self.operation == "PROD":
            ctx.save(*bottoms)
            return reduce(torch.mul, bottoms)
        # Caffe's ties: the second bottom beats the first, but a later one must be greater to win.
        top, takes_lead = torch.maximum(bottoms[0], bottoms[1]), [bottoms[1] >= bottoms[0]]
        for bottom in bottoms[2:]:
            takes_lead.append(bottom > top)
            top = torch.maximum(top, bottom)
        ctx.save(*takes_lead)
        return top

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor]:
        return [*map(summed_to, self._diffs(ctx, top_diff), ctx.bottom_shapes)]

    def _diffs(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor]:
        """Each bottom's diff, in the top's shape."""
        count = len(ctx.bottom_shapes)
        if self.operation == "SUM":
            return [scaled(top_diff, coeff) for coeff in self.coeff or (1,) * count]
        if self.operation == "PROD":
            return [reduce(torch.mul, ctx.saved[:i] + ctx.saved[i + 1 :], top_diff) for i in range(count)]
        unclaimed, diffs = top_diff, []
        for took_lead in reversed(ctx.saved):
            diffs.append(unclaimed * took_lead)
            unclaimed = unclaimed - diffs[-1]
        return [unclaimed, *reversed(diffs)]


class _Spanning(Layer):
    """Applies an operand that has the shape of some of the first bottom's axes, and is repeated along the others."""

    axis: int = 1
    num_axes: int = 1

    option_blocks = ()
    bottom_count = (1, 2)

    def __post_init__(self) -> None:
        check_ints(self, "axis")
        check_ints(self, "num_axes", least=-1)

    def operand_axes(self, bottoms: Sequence[Shape]) -> slice:
        """The axes of the first bottom that the operand covers."""
        shape = bottoms[0]
        if self._has_gate(bottoms):
            return slice(0, 2)
        count = len(bottoms[1]) if len(bottoms) == 2 else self.num_axes
        if count == 0:
            return slice(0, 0)
        start = canonical_axis(self.axis, shape)
        end = len(shape) if count == -1 else start + count
        require(end <= len(shape), f"a span of {count} axes from axis {start} does not fit {len(shape)} axes.")
        return slice(start, end)

    def _has_gate(self, bottoms: Sequence[Shape]) -> bool:
        if len(bottoms) == 1 or not _is_gate(bottoms[1], bottoms[0]):
            return False
        # Two equal shapes from axis 0 keep Caffe's meaning, in which the operand covers every axis.
        return self.axis == 1 or (self.axis == 0 and bottoms[0] != bottoms[1])

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        span = self.operand_axes(bottoms)
        require(
            len(bottoms) == 1 or self._has_gate(bottoms) or bottoms[1] == bottoms[0][span],
            f"the second bottom must match the first from axis {span.start}, which is {bottoms[0][span]}; check axis.",
        )
        return [bottoms[0]]

    def _aligned(self, ctx: Context, operand: Tensor) -> Tensor:
        """The operand with the trailing axes that make it broadcast over the bottom."""
        trailing = len(ctx.bottom_shapes[0]) - self.operand_axes(ctx.bottom_shapes).start - operand.dim()
        return reshaped(operand, (*operand.shape, *[1] * trailing))

    def _summed(self, ctx: Context, diff: Tensor) -> Tensor:
        """The diff summed down to the operand's shape."""
        span = self.operand_axes(ctx.bottom_shapes)
        others = [*range(span.start), *range(span.stop, diff.dim())]
        return diff.sum(others) if others else diff


@register_layer
class Scale(_Spanning):
    """Multiplies by a factor that spans `num_axes` axes from `axis`, and may add a bias of the same shape.

    The factor is the second bottom if there is one, and otherwise a parameter, which starts at 1 without a `filler`.
    """

    filler: Filler | None = None
    bias_term: bool = False
    bias_filler: Filler = Filler()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fillers(self, "bias_filler")
        if self.filler is not None:
            check_fillers(self, "filler")

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        shape = bottoms[0][self.operand_axes(bottoms)]
        factor = [Param(shape, self.filler or Filler(value=1))] if len(bottoms) == 1 else []
        return [*factor, Param(shape, self.bias_filler)] if self.bias_term else factor

    def forward(self, ctx: Context, bottom: Tensor, factor: Tensor | None = None) -> Tensor:
        ctx.save(bottom, factor)
        aligned = self._aligned(ctx, ctx.params[0] if factor is None else factor)
        if self.bias_term:
            return torch.addcmul(self._aligned(ctx, ctx.params[-1]), bottom, aligned)
        return bottom * aligned

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        bottom, factor = ctx.saved
        if self.bias_term and (bias_diff := ctx.param_diffs[-1]) is not None:
            bias_diff.add_(self._summed(ctx, top_diff))
        if factor is not None:
            factor_diff = reshaped(self._summed(ctx, top_diff * bottom), factor.shape) if ctx.needs_diff[1] else None
            return top_diff * self._aligned(ctx, factor), factor_diff
        if (factor_diff := ctx.param_diffs[0]) is not None:
            factor_diff.add_(self._summed(ctx, top_diff * bottom))
        return [top_diff * self._aligned(ctx, ctx.params[0])]


@register_layer
class Bias(_Spanning):
    """Adds a bias that spans `num_axes` axes from `axis`: the second bottom if there is one, or else a parameter."""

    filler: Filler = Filler()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fillers(self, "filler")

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        return [Param(bottoms[0][self.operand_axes(bottoms)], self.filler)] if len(bottoms) == 1 else []

    def forward(self, ctx: Context, bottom: Tensor, bias: Tensor | None = None) -> Tensor:
        return bottom + self._aligned(ctx, ctx.params[0] if bias is None else bias)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        if not ctx.params:
            return top_diff, reshaped(self._summed(ctx, top_diff), ctx.bottom_shapes[1]) if ctx.needs_diff[1] else None
        if (bias_diff := ctx.param_diffs[0]) is not None:
            bias_diff.add_(self._summed(ctx, top_diff))
        return [top_diff]


@register_layer
class Reduction(Layer):
    """`coeff` times the sum, absolute sum, sum of squares or mean over all axes from `axis` on."""

    operation: ReductionOp = "SUM"
    axis: int = 0
    coeff: float = 1.0

    def __post_init__(self) -> None:
        check_choice("operation", self.operation, ReductionOp)
        check_ints(self, "axis")
        check_floats(self, "coeff")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [bottoms[0][: canonical_axis(self.axis, bottoms[0])]]

    def _factor(self, shape: Shape) -> float:
        return self.coeff / max(prod(shape[self.axis :]), 1) if self.operation == "MEAN" else self.coeff

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        terms = bottom
        if self.operation in ("ASUM", "SUMSQ"):
            ctx.save(bottom)
            terms = bottom.abs() if self.operation == "ASUM" else widened(bottom).square()
        total = terms.sum(list(range(len(ctx.top_shapes[0]), bottom.dim())), dtype=wide_dtype(ctx.dtype))
        return scaled(total, self._factor(ctx.bottom_shapes[0])).to(ctx.dtype)

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        shape = ctx.bottom_shapes[0]
        factor = self._factor(shape) * (2 if self.operation == "SUMSQ" else 1)
        spread = scaled(top_diff, factor).reshape(*top_diff.shape, *[1] * (len(shape) - top_diff.dim()))
        if self.operation in ("SUM", "MEAN"):
            return spread.expand(shape)
        (bottom,) = ctx.saved
        return (bottom.sign() if self.operation == "ASUM" else bottom) * spread
