"""Send small matrix products to our own kernel, which has no set-up cost and keeps them on one thread."""

from __future__ import annotations

import torch

from torchdag import kernels
from torchdag.kernels.tape import View
from torchdag.runtime.trace import Call, Trace, aten, map_calls
from torchdag.runtime.views import broadcast

GEMM = torch.ops.torchdag.gemm.default
MOST_PRODUCTS = 1 << 26  # beyond this, set-up is nothing and a BLAS library's blocking pays


def small_gemm(trace: Trace) -> None:
    if kernels.load_extension() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        trace.calls = map_calls(lambda call: [_as_gemm(call) or call], trace.calls)


def _as_gemm(call: Call) -> Call | None:
    args = call.args
    start: View | None
    if call.op is aten.mm.default:
        left, start = args["self"], None
    elif call.op in (aten.addmm.default, aten.addmm_.default) and args.get("alpha", 1) == args.get("beta", 1) == 1:
        left, start = args["mat1"], args["self"]
    else:
        return None
    (out,) = call.writes
    start = start and broadcast(start, out.shape)
    (rows, columns), depth = out.shape, left.shape[1]
    if (
        out.dtype != torch.float32
        or out.buffer.device.type != "cpu"
        or not 0 < rows * columns * depth <= MOST_PRODUCTS
        or (rows < 4 and args["mat2"].strides[1] != 1 and columns * depth > 1 << 14)  # transposing would dominate
        or (columns > 1 and any(view.strides[1] != 1 for view in (out, start or out)))
    ):
        return None
    return Call(GEMM, {"a": left, "b": args["mat2"], "start": start, "out": out}, (), call.origin)
