"""Lower convolutions and their gradients to our matrix product."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchdag.runtime.passes.lowering import products
from torchdag.runtime.passes.lowering.products import Sizes, as_source, channels_last
from torchdag.runtime.passes.lowering.rules import Results, expand, record, suits_kernels
from torchdag.runtime.trace.ir import Buffer, Call, Item, Loop, Trace, View
from torchdag.runtime.trace.placeholders import as_size, map_numbers
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import narrowed, per_axis

FORWARD, BACKWARD = aten.convolution.default, aten.convolution_backward.default

PaddedCopies = dict[tuple[View, Sizes], View]  # by the bottom and its padding


def direct_convolution(trace: Trace) -> None:
    trace.calls = _lower_all(trace.calls, depthwise=False)


def direct_depthwise(trace: Trace) -> None:
    trace.calls = _lower_all(trace.calls, depthwise=True)


def is_convolution(call: Call) -> bool:
    """Whether the call is a convolution that our kernel can make, or the backward of one."""
    return call.op in (FORWARD, BACKWARD) and not call.args["transposed"] and suits_kernels(call.reads)


def _is_depthwise(call: Call) -> bool:
    return products.is_depthwise(call.args["weight"].shape, call.args["input"].shape[1])


def _lower_all(items: list[Item], depthwise: bool) -> list[Item]:
    """Calls share a bottom's padded copy until the bottom is written, so the backward uses the forward's."""
    copies: dict[Buffer, PaddedCopies] = defaultdict(dict)
    result: list[Item] = []
    for item in items:
        if isinstance(item, Loop):
            result.append(replace(item, calls=_lower_all(item.calls, depthwise)))
        elif is_convolution(item) and _is_depthwise(item) == depthwise:
            result += _lower(item, copies[item.args["input"].buffer])
        else:
            result.append(item)
        for view in item.writes:
            copies.pop(view.buffer, None)
    return result


def _lower(call: Call, copies: PaddedCopies) -> list[Call]:
    bottom, kernel = call.args["input"], call.args["weight"].shape[2:]
    stride, pad, dilation = (per_axis(call.args[name], len(kernel)) for name in ("stride", "padding", "dilation"))

    def forward(source: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Results:
        convolve = products.depthwise if _is_depthwise(call) else products.forward
        bias = None if bias is None else bias.contiguous()
        return [
            convolve(source, weight.contiguous(), bias, map_numbers(as_size, call.writes[0].shape), stride, dilation)
        ]

    def backward(top_diff: Tensor, source: Tensor, weight: Tensor, *_: Any) -> Results:
        top_diff, wanted = channels_last(top_diff), call.args["output_mask"]
        diff = weight_gradient = bias_gradient = None
        if wanted[2]:
            bias_gradient = top_diff.sum([0, *range(2, top_diff.dim())])
        if wanted[1]:
            weight_gradient = products.weight_gradient(source, top_diff, weight.shape, stride, dilation)
        if wanted[0]:
            weight = weight.contiguous()
            diff = products.bottom_diff(top_diff, weight, map_numbers(as_size, bottom.shape), stride, pad, dilation)
            if any(size != 1 for size in kernel):  # only then does a weight meet zeros around the top's diff
                torch.ops.torchdag.mend_convolution_diff(top_diff, weight, stride, pad, dilation, diff)
        return diff, weight_gradient, bias_gradient

    if call.op is BACKWARD and any(min(pair) > 1 for pair in zip(stride, dilation, strict=True)):
        # Reading the inside of the copy lets the bottom itself go.
        source = _inside(copies[bottom, pad], pad) if (bottom, pad) in copies else bottom
        return expand(replace(call, args={**call.args, "input": source}), _backward_by_torch)
    calls: list[Call] = []
    if (bottom, pad) not in copies:
        calls, copies[bottom, pad] = record(
            partial(as_source, pad=pad, depthwise=_is_depthwise(call)), [bottom], call.origin
        )
    call = replace(call, args={**call.args, "input": copies[bottom, pad]})
    return calls + expand(call, forward if call.op is FORWARD else backward)


def _inside(copy: View, pad: Sizes) -> View:
    for axis, margin in enumerate(pad, 2):
        copy = narrowed(copy, axis, margin, copy.shape[axis] - 2 * margin)
    return copy


def _backward_by_torch(top_diff: Tensor, bottom: Tensor, *rest: Any) -> Results:
    if not bottom.movedim(1, -1).is_contiguous():
        bottom = products.new_channels_last(bottom, bottom.shape).copy_(bottom)
    return BACKWARD(channels_last(top_diff), bottom, *rest)
