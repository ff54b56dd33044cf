"""The twins of Split's backward and of fused programs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag.kernels.formulas import FORMULAS, SUM, instructions
from torchdag.kernels.twins.arguments import check, math_dtype_of


def split_backward(top_diffs: Sequence[Tensor], bottom_diff: Tensor) -> None:
    """Overwrites ``bottom_diff``, which may be one of the tops, with their sum. Half types are rounded once."""
    math_dtype = math_dtype_of("split_backward: bottom_diff", bottom_diff)
    for top_diff in top_diffs:
        check("split_backward: a top diff", top_diff, bottom_diff.dtype, bottom_diff.device, bottom_diff.shape)
    total = torch.zeros_like(bottom_diff, dtype=math_dtype)
    for top_diff in top_diffs:
        total += top_diff
    bottom_diff.copy_(total)


def fused(
    code: Sequence[int],
    constants: Sequence[float],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    sums: Sequence[Tensor],
) -> None:
    """Runs element-wise instructions on tensors of one shape.

    Each of ``sums`` keeps only the last axis, or else has that shape with a 1 for one of the last two axes.
    """
    operands, formulas = [*inputs, *outputs], list(FORMULAS.values())
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in (*operands, *sums)) else torch.float32
    slots = {slot: tensor.to(dtype, copy=True) for slot, tensor in enumerate(inputs)}
    for slot, value in enumerate(constants, len(operands)):
        slots[slot] = torch.full((), value, dtype=dtype, device=operands[0].device).expand(operands[0].shape)
    for formula, result, *arguments in instructions(code):
        if formula == SUM:
            sums[result].copy_(slots[arguments[0]].sum_to_size(sums[result].shape))
        else:
            slots[result] = formulas[formula](*(slots[slot] for slot in arguments)).to(dtype)
    for slot, output in enumerate(outputs, len(inputs)):
        output.copy_(slots[slot])
