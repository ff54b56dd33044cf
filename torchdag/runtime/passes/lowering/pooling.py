"""Lower max pooling and its backward to our kernels."""

from __future__ import annotations

from collections import defaultdict
from math import prod
from typing import Any

import torch
from torch import Tensor

from torchdag.runtime.passes.lowering.products import channels_last, new_channels_last
from torchdag.runtime.passes.lowering.rules import Results, arguments, expand, suits_kernels
from torchdag.runtime.trace.ir import Buffer, Call, Trace, View, all_calls, map_calls
from torchdag.runtime.trace.placeholders import as_size, map_numbers
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import per_axis

FORWARD, BACKWARD = aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default
MOST_PLACES, LARGEST_PLANE = 1 << 24, (1 << 31) - 1  # the kernel counts them in float32 and in int32


def direct_pooling(trace: Trace) -> None:
    places = _as_places(trace)

    def lower(call: Call) -> list[Call]:
        if not is_max_pooling(call):
            return [call]
        return _lower(call.with_views(lambda view: places.get(view, view)))

    trace.calls = map_calls(lower, trace.calls)


def is_max_pooling(call: Call) -> bool:
    """Whether the call is a max pooling that our kernel can make, or the backward of one."""
    if call.op not in (FORWARD, BACKWARD):
        return False
    bottom = call.args["self"]
    return (
        suits_kernels([bottom, call.args.get("grad_output", bottom)])
        and _winners(call).dtype == torch.int64
        and len(bottom.shape) == 4
        and set(arguments(call)["dilation"]) == {1}
        and prod(_window(call)[:2]) <= MOST_PLACES
        and prod(bottom.shape[2:]) <= LARGEST_PLANE
    )


def _window(call: Call) -> list[int]:
    """The height and width of the kernel, the stride and the pad."""
    args = arguments(call)
    kernel = args["kernel_size"]
    return [*per_axis(kernel, 2), *per_axis(args["stride"] or kernel, 2), *per_axis(args["padding"], 2)]


def _winners(call: Call) -> View:
    return call.writes[1] if call.op is FORWARD else call.args["indices"]


def _as_places(trace: Trace) -> dict[View, View]:
    """A float32 view for the indices that only their own backward reads. It holds places in the window instead."""
    users: dict[Buffer, list[Call]] = defaultdict(list)
    for call in all_calls(trace.calls):
        for view in (*call.reads, *call.writes):
            if view.dtype == torch.int64 or view.buffer in users:
                users[view.buffer].append(call)

    def describe(call: Call) -> tuple[Any, ...] | None:
        return (_winners(call), _window(call), call.args["self"].shape) if is_max_pooling(call) else None

    places, lasting = {}, trace.lasting_buffers()
    for buffer, (maker, *readers) in users.items():
        pooling = describe(maker) if maker.op is FORWARD and buffer not in lasting else None
        if pooling and all(describe(reader) == pooling for reader in readers):
            indices = _winners(maker)
            places[indices] = indices._replace(buffer=Buffer(buffer.size // 2, buffer.device), dtype=torch.float32)
    return places


def _lower(call: Call) -> list[Call]:
    window, shape = map_numbers(as_size, (_window(call), call.writes[0].shape))

    def forward(bottom: Tensor, *_: Any) -> Results:
        top, winners = new_channels_last(bottom, shape), new_channels_last(bottom, shape, _winners(call).dtype)
        torch.ops.torchdag.max_pool(channels_last(bottom), window, top, winners)
        return top, winners

    def backward(top_diff: Tensor, *rest: Any) -> Results:
        diff, winners = new_channels_last(top_diff, shape), rest[-1]
        torch.ops.torchdag.max_pool_backward(channels_last(top_diff), channels_last(winners), window, diff)
        return [diff]

    return expand(call, forward if call.op is FORWARD else backward)
