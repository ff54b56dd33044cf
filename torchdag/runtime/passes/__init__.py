"""The optimisations. Each can be switched off by name, and none changes a result by more than rounding."""

from __future__ import annotations

from torchdag.runtime.passes.copies import elide_copies
from torchdag.runtime.passes.dead_calls import drop_dead_calls
from torchdag.runtime.passes.gemm import small_gemm
from torchdag.runtime.passes.hoist import hoist_from_loops
from torchdag.runtime.trace import Trace

TRACE_PASSES = (drop_dead_calls, hoist_from_loops, elide_copies, small_gemm)
OPTIMIZATIONS = (*(function.__name__ for function in TRACE_PASSES), "reuse_memory", "native_replay")


def optimize(trace: Trace, disabled: frozenset[str]) -> None:
    for function in TRACE_PASSES:
        if function.__name__ not in disabled:
            function(trace)
