"""Run in float32 those of torch's kernels that would add up a half type's diffs term by term.

A convolution's backward on the CPU, for one, adds each image's share to a half total, which soon stops growing.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchdag.blobs import is_half
from torchdag.layers.tensors import widened
from torchdag.runtime.passes.lowering.rules import Results, arguments, expand
from torchdag.runtime.trace.ir import Call, Trace, map_calls
from torchdag.runtime.trace.schemas import takes_a_shape

_ON_THE_CPU = {
    "convolution_backward",
    "native_layer_norm_backward",
    "native_group_norm_backward",
    "avg_pool2d_backward",
    "max_pool2d_with_indices_backward",
    "col2im",
}
_ON_ANY_DEVICE = {
    "avg_pool3d_backward",
    "max_pool3d_with_indices_backward",
    "unfold_backward",
    *(f"{pool}{axes}d_backward" for pool in ("adaptive_max_pool", "_adaptive_avg_pool") for axes in (2, 3)),
    *(f"grid_sampler_{axes}d_backward" for axes in (2, 3)),
    *(f"replication_pad{axes}d_backward" for axes in (1, 2, 3)),
    *(f"{kind}{axes}d_backward" for kind in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)),
    *(f"upsample_{kind}_backward" for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{kind}_aa_backward" for kind in ("bilinear2d", "bicubic2d")),
}


def widen_half_kernels(trace: Trace) -> None:
    trace.calls = map_calls(
        lambda call: expand(call, partial(_in_float32, call)) if _stalls(call) else [call], trace.calls
    )


def _stalls(call: Call) -> bool:
    name = call.op.overloadpacket.__name__
    if call.updated or not (name in _ON_ANY_DEVICE or name in _ON_THE_CPU):
        return False
    diff = call.reads[0]
    is_affected = name in _ON_ANY_DEVICE or diff.buffer.device.type == "cpu"
    return is_affected and diff.dtype.is_floating_point and is_half(diff.dtype)


def _in_float32(call: Call, *values: Any) -> Results:
    args = dict(zip(arguments(call), values, strict=True))
    if takes_a_shape(call.op):
        args["self"] = torch.empty_like(args["self"], dtype=torch.float32)
    results = call.op(
        *(widened(it) if isinstance(it, Tensor) and it.is_floating_point() else it for it in args.values())
    )
    return [results] if isinstance(results, Tensor) else results
