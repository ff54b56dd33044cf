"""Send matrix products to our own kernel, which has no set-up cost and keeps small ones on one thread."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from torchdag.runtime.trace.ir import Call, Item, Loop, Trace, View, copy_call
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.sizes import varies
from torchdag.runtime.trace.views import broadcast, new_view, step_of

GEMM = torch.ops.torchdag.gemm.default
LARGE = 1 << 26  # products, beyond which set-up is nothing
PANEL = 64  # columns that the kernel works on at a time


def direct_gemm(trace: Trace) -> None:
    trace.calls = _convert(trace.calls, None, [])


def _convert(items: list[Item], loop: Loop | None, before_loop: list[Item]) -> list[Item]:
    result: list[Item] = []
    for item in items:
        if isinstance(item, Loop):
            calls = _convert(item.calls, item, result)
            result.append(replace(item, calls=calls))
        else:
            result.append(_as_gemm(item, loop, before_loop) or item)
    return result


def _as_gemm(call: Call, loop: Loop | None, before_loop: list[Item]) -> Call | None:
    args = call.args
    start: View | None
    if call.op is aten.mm.default:
        left, start = args["self"], None
    elif call.op in (aten.addmm.default, aten.addmm_.default) and args.get("alpha", 1) == args.get("beta", 1) == 1:
        left, start = args["mat1"], args["self"]
    else:
        return None
    right, (out,) = args["mat2"], call.writes
    if start is not None:
        start = broadcast(start, out.shape)
    (rows, columns), depth = out.shape, left.shape[1]
    is_reused = (
        loop is not None
        and (varies(loop.clock.count) or loop.clock.count >= 8)
        and not step_of(right, loop.clock)
        and all(view.buffer is not right.buffer for view in loop.writes)
    )
    # The kernel takes a few rows as dot products, if both factors are contiguous along the depth.
    must_transpose = right.strides[1] != 1 and not (left.strides[1] == 1 and right.strides[0] == 1)
    if (
        out.dtype != torch.float32
        or out.buffer.device.type != "cpu"
        or 0 in (rows, columns, depth)
        or (_has_tuned_blas() and rows * columns * depth > LARGE)
        or (must_transpose and not is_reused and columns * depth > 1 << 14 and rows < 4)  # all transposing
        or (columns > 1 and any(view.strides[1] != 1 for view in (out, start or out)))
    ):
        return None

    groups = columns // PANEL if is_reused and columns % PANEL == 0 else 1
    a, b = broadcast(left, (groups, rows, depth)), _in_groups(right, groups)
    if is_reused and (groups > 1 or right.strides[1] != 1):  # laid out once, as the kernel would in every frame
        packed = new_view(b.shape, b.dtype, b.buffer.device)
        before_loop.append(copy_call(packed, b, call.origin))
        b = packed
    if start is not None:
        start = _in_groups(start, groups)
    return Call(GEMM, {"a": a, "b": b, "start": start, "flipped": 0, "out": _in_groups(out, groups)}, (), call.origin)


@cache
def _has_tuned_blas() -> bool:
    """torch's BLAS library for x86 is Intel's, which runs at half of our kernel's speed on AMD's processors."""
    processors = Path("/proc/cpuinfo")
    return not (processors.exists() and "AuthenticAMD" in processors.read_text())


def _in_groups(matrix: View, groups: int) -> View:
    rows, width = matrix.shape[0], matrix.shape[1] // groups
    return matrix._replace(shape=(groups, rows, width), strides=(width * matrix.strides[1], *matrix.strides))
