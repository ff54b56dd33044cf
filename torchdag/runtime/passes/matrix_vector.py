"""Write batched products of a matrix and a vector as a multiplication and a sum.

These fuse with the calls that make the matrix, which then passes through the cache once.
"""

from __future__ import annotations

import torch

from torchdag.runtime.passes.fusion.expressions import MOST_TERMS
from torchdag.runtime.trace.ir import Call, Trace, View, map_calls
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import moved_axis, new_view


def expand_matrix_vector(trace: Trace) -> None:
    trace.calls = map_calls(lambda call: _expanded(call) if call.op is aten.bmm.default else [call], trace.calls)


def _expanded(call: Call) -> list[Call]:
    left, right, (out,) = call.args["self"], call.args["mat2"], call.writes
    if (
        out.buffer.device.type != "cpu"
        or out.dtype not in (torch.float32, torch.float64)
        or 0 in (*left.shape, *out.shape)
    ):
        return [call]
    if out.shape[2] != 1:
        left, right, out = _swapped(right), _swapped(left), _swapped(out)
    if out.shape[2] != 1 or 1 in left.shape[1:] or 1 not in left.strides[1:] or left.shape[2] > MOST_TERMS:
        return [call]
    matrix, vector, axis = left, _swapped(right), 2
    if matrix.strides[2] != 1:  # the terms lie as the matrix does
        matrix, vector, out, axis = _swapped(matrix), right, _swapped(out), 1
    terms = new_view(matrix.shape, out.dtype, out.buffer.device)
    return [
        Call(aten.mul.Tensor, {"self": matrix, "other": vector}, (terms,), call.origin),
        Call(aten.sum.dim_IntList, {"self": terms, "dim": [axis], "keepdim": True}, (out,), call.origin),
    ]


def _swapped(matrices: View) -> View:
    return moved_axis(matrices, 1, 2)
