"""Lower layer normalisation to our kernels for rows. Its gain and bias become arithmetic, which fuses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor

from torchdag.runtime.passes.lowering.rules import Results, expand, suits_kernels
from torchdag.runtime.trace.ir import Call, Trace, map_calls
from torchdag.runtime.trace.schemas import aten


def direct_layer_norm(trace: Trace) -> None:
    def lower(call: Call) -> list[Call]:
        rule = _RULES.get(call.op)
        return expand(call, rule) if rule and suits_kernels(call.reads) else [call]

    trace.calls = map_calls(lower, trace.calls)


def _forward(bottom: Tensor, features: Sequence[int], gain: Tensor | None, bias: Tensor | None, eps: float) -> Results:
    rows = _rows(bottom, features)
    top, mean, inverse_std = (
        rows.new_empty(bottom.shape),
        rows.new_empty(rows.shape[0], 1),
        rows.new_empty(rows.shape[0], 1),
    )
    torch.ops.torchdag.normalize_rows(rows, eps, top.view(rows.shape), inverse_std, mean)
    if gain is not None:
        top = top * gain
    if bias is not None:
        top = top + bias
    shape = (*bottom.shape[: -len(features)], *[1] * len(features))
    return top, mean.view(shape), inverse_std.view(shape)


def _backward(
    top_diff: Tensor,
    bottom: Tensor,
    features: Sequence[int],
    mean: Tensor,
    inverse_std: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> Results:
    rows, diff_rows = _rows(bottom, features), top_diff.reshape(-1, prod(features))
    mean, inverse_std = mean.reshape(rows.shape[0], 1), inverse_std.reshape(rows.shape[0], 1)
    diff = gain_gradient = bias_gradient = None
    if wanted[1]:
        # The mean is subtracted first: products of rows that lie far from 0 would round their differences away.
        gain_gradient = ((rows - mean) * inverse_std * diff_rows).sum(0).view(features)
    if wanted[2]:
        bias_gradient = diff_rows.sum(0).view(features)
    if wanted[0]:
        diff = rows.new_empty(bottom.shape)
        scaled = _rows(diff_rows if gain is None else diff_rows * gain.flatten(), features)
        torch.ops.torchdag.normalize_rows_backward(scaled, rows, inverse_std, diff.view(rows.shape), mean)
    return diff, gain_gradient, bias_gradient


def _rows(blob: Tensor, features: Sequence[int]) -> Tensor:
    """(rows, features), with each row contiguous."""
    rows = blob.reshape(-1, prod(features))
    return rows if rows.stride(1) == 1 else rows.contiguous()


_RULES: dict[object, Callable[..., Results]] = {
    aten.native_layer_norm.default: _forward,
    aten.native_layer_norm_backward.default: _backward,
}
