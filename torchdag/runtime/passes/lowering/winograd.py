"""Send 3x3 convolutions, and their bottoms' diffs, to a kernel that makes a quarter of the multiplications."""

from __future__ import annotations

import torch

from torchdag.kernels.panels import panel_width
from torchdag.runtime.passes.gemm import GEMM
from torchdag.runtime.trace.ir import Call, Trace, map_calls
from torchdag.runtime.trace.sizes import varies
from torchdag.runtime.trace.views import new_view

WINOGRAD, FILTERS = torch.ops.torchdag.winograd.default, torch.ops.torchdag.winograd_filters.default
LEAST_CHANNELS = 16  # with fewer, the transforms take longer than the multiplications that they save
SMALL_FILTERS = 1024  # inputs times outputs
LEAST_AREA = 36  # of an image; most of a smaller one's patches lie beyond its edge
# The transformed filters are four times as large. So many pixels pay for reading them, and for making them as well.
PIXELS_TO_READ, PIXELS_TO_MAKE = 100, 700


def winograd(trace: Trace) -> None:
    def lower(call: Call) -> list[Call]:
        if call.op is not GEMM or not _has_3x3_windows(call):
            return [call]
        b, (_, batch, height, width, _) = call.args["b"], call.args["out"].shape
        inputs, columns = b.shape[1], b.shape[-1]
        if varies(inputs) or varies(columns) or min(inputs, columns) < LEAST_CHANNELS:
            return [call]
        if b.buffer in trace.steady:
            # Each comparison of sizes may cost a plan. So the batch does not count, nor the area for small filters.
            is_small = inputs * columns <= SMALL_FILTERS and 1 not in (height, width)
            pays = is_small or height * width >= PIXELS_TO_READ
        else:
            pays = height * width >= LEAST_AREA and batch * height * width >= PIXELS_TO_MAKE
        if not pays:
            return [call]
        panel = panel_width(columns)
        filters = new_view((-(-columns // panel), 36, inputs, panel), b.dtype, b.buffer.device)
        args = {name: value for name, value in call.args.items() if name != "depthwise"}
        return [
            Call(FILTERS, {"b": b, "flipped": bool(args["flipped"]), "out": filters}, (), call.origin),
            Call(WINOGRAD, {"filters": filters, **args}, (), call.origin),
        ]

    trace.calls = map_calls(lower, trace.calls)


def _has_3x3_windows(product: Call) -> bool:
    """Whether a is (1, N, H, W, channels, 3, 3), with windows one pixel apart and no gaps within them."""
    a, b, out = (product.args[name] for name in ("a", "b", "out"))
    return (
        (len(a.shape), len(b.shape), len(out.shape)) == (7, 5, 5)
        and (a.shape[0], *a.shape[5:]) == (1, 3, 3)
        and a.strides[4:] == (1, *a.strides[2:4])
        and product.args["start"] is None
    )
