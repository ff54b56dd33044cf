"""Lower batch normalisation to plain arithmetic, which shares its passes over memory with the calls around it."""

from __future__ import annotations

from collections import Counter
from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor

from torchdag.layers.tensors import widened
from torchdag.runtime.passes.lowering.rules import Results, expand
from torchdag.runtime.trace.ir import Call, Trace, View, all_calls, map_calls
from torchdag.runtime.trace.schemas import aten

FORWARD, BACKWARD = aten.native_batch_norm.default, aten.native_batch_norm_backward.default


def expand_batch_norm(trace: Trace) -> None:
    """Expand the calls that use stored statistics, in the dtypes that fusion takes."""

    def lower(call: Call) -> list[Call]:
        if call.op is not FORWARD or call.args["training"]:
            return [call]
        return expand(call, _forward) if call.args["input"].dtype in (torch.float32, torch.float64) else [call]

    trace.calls = map_calls(lower, trace.calls)


def accurate_batch_norm(trace: Trace) -> None:
    """Expand training on the CPU where the channels lie side by side.

    In that layout torch's kernel adds the rows one by one in float32, which loses a tall blob's mean. It also scales
    before it subtracts, so a single row does not come out as zeros.
    """
    calls = list(all_calls(trace.calls))
    writes = Counter(view.buffer for call in calls for view in call.writes)
    fills = {call.args["self"]: call.args["value"] for call in calls if call.op is aten.fill_.Scalar}

    def holds(view: View, value: float) -> bool:
        return fills.get(view) == value and writes[view.buffer] == 1 and not view.buffer.given

    def lower(call: Call) -> list[Call]:
        args = call.args
        if call.op is FORWARD and args["training"] and _has_rows(args["input"]):
            return expand(call, _forward)
        if call.op is BACKWARD and args["train"] and (_has_rows(args["input"]) or _has_rows(args["grad_out"])):
            is_normalised = holds(args["save_mean"], 0) and holds(args["save_invstd"], 1)
            return expand(call, partial(_backward, is_normalised))
        return [call]

    trace.calls = map_calls(lower, trace.calls)


def _has_rows(batch: View) -> bool:
    return batch.buffer.device.type == "cpu" and batch.strides[1] == 1 and 0 not in batch.shape


def _forward(batch: Tensor, gain: Tensor | None, bias: Tensor | None, *rest: Any) -> Results:
    running_mean, running_variance, training, momentum, eps = rest
    batch, mean, variance = widened(batch), running_mean, running_variance
    if training:
        mean = batch.mean(_other_axes(batch))
        variance = (batch - _spread(mean, batch)).square().mean(_other_axes(batch))
    inverse_std = torch.rsqrt(variance + eps)
    if training and eps == 0:
        inverse_std = inverse_std.masked_fill(variance == 0, 0)  # as in torch, a constant channel gives zeros
    top = (batch - _spread(mean, batch)) * _spread(inverse_std, batch)  # subtracting again beats storing
    if gain is not None:
        top = top * _spread(gain, batch)
    if bias is not None:
        top = top + _spread(bias, batch)
    if training and running_mean is not None:
        running_mean.mul_(1 - momentum).add_(mean, alpha=momentum)
    if training and running_variance is not None:
        samples = batch.numel() // batch.shape[1]
        correction = samples / (samples - 1) if samples > 1 else nan  # as in torch
        running_variance.mul_(1 - momentum).add_(variance, alpha=momentum * correction)
    return top, mean, inverse_std


def _backward(is_normalised: bool, diff: Tensor, batch: Tensor, gain: Tensor | None, *rest: Any) -> Results:
    """`is_normalised` says that the saved mean is 0 and the saved inverse deviation 1."""
    _, _, mean, inverse_std, _, _, wanted = rest
    diff, top, samples = widened(diff), widened(batch), batch.numel() // batch.shape[1]
    factor = inverse_std if gain is None else gain
    if not is_normalised:
        top = (top - _spread(mean, top)) * _spread(inverse_std, top)
        factor = inverse_std if gain is None else inverse_std * gain
    shift, slope = diff.mean(_other_axes(top)), (top * diff).mean(_other_axes(top))
    diff = (top * _spread(-slope, top) + diff - _spread(shift, top)) * _spread(factor, top)
    return diff, slope * samples if wanted[1] else None, shift * samples if wanted[2] else None


def _other_axes(blob: Tensor) -> list[int]:
    return [0, *range(2, blob.dim())]


def _spread(per_channel: Tensor, blob: Tensor) -> Tensor:
    return per_channel.reshape(blob.shape[1], *[1] * (blob.dim() - 2))
