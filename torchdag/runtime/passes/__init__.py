"""The optimisations. Each can be switched off by name, and none changes a result by more than rounding."""

from __future__ import annotations

import torch

from torchdag import kernels
from torchdag.runtime.passes.copies import elide_copies
from torchdag.runtime.passes.dead_calls import drop_dead_calls
from torchdag.runtime.passes.folding import fold_sums
from torchdag.runtime.passes.fusion.grouping import fuse_elementwise
from torchdag.runtime.passes.gemm import direct_gemm
from torchdag.runtime.passes.hoist import hoist_from_loops
from torchdag.runtime.passes.joins import join_in_place
from torchdag.runtime.trace.ir import Trace

TRACE_PASSES = (
    drop_dead_calls,
    hoist_from_loops,
    fold_sums,
    elide_copies,
    direct_gemm,
    join_in_place,
    fuse_elementwise,
)
_IN_LAYERS = ("direct_convolution", "direct_pooling", "direct_layer_norm")
OPTIMIZATIONS = (*_IN_LAYERS, *(function.__name__ for function in TRACE_PASSES), "reuse_memory", "native_replay")


def usable(disabled: frozenset[str]) -> frozenset[str]:
    """Those that are on and whose kernels this machine has."""
    if not kernels.load_extension():
        disabled |= {*_IN_LAYERS, "direct_gemm", "join_in_place", "fuse_elementwise"}
    elif torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        disabled |= {*_IN_LAYERS, "direct_gemm"}
    return frozenset(OPTIMIZATIONS) - disabled


def optimize(trace: Trace, optimizations: frozenset[str]) -> None:
    for function in TRACE_PASSES:
        if function.__name__ in optimizations:
            function(trace)
