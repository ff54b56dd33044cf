"""The passes, in the order that they run.

Most are optimisations: each has a switch of its name, and none changes a result by more than rounding. Those in
`REQUIRED_PASSES` make results accurate or errors safe, so they always run.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from torchdag import kernels
from torchdag.kernels.extension import can_fuse
from torchdag.kernels.panels import has_vectors
from torchdag.runtime.passes.carries import carry_in_place
from torchdag.runtime.passes.checks import defer_checks
from torchdag.runtime.passes.copies import elide_copies
from torchdag.runtime.passes.dead_calls import drop_dead_calls
from torchdag.runtime.passes.epilogues import fuse_epilogues
from torchdag.runtime.passes.folding import fold_sums
from torchdag.runtime.passes.fusion.grouping import fuse_elementwise
from torchdag.runtime.passes.gemm import direct_gemm
from torchdag.runtime.passes.half_sums import round_half_products, sum_in_float32
from torchdag.runtime.passes.hoist import hoist_from_loops
from torchdag.runtime.passes.joins import join_in_place
from torchdag.runtime.passes.lowering.batch_norm import accurate_batch_norm, expand_batch_norm
from torchdag.runtime.passes.lowering.convolution import direct_convolution, direct_depthwise
from torchdag.runtime.passes.lowering.half_kernels import widen_half_kernels
from torchdag.runtime.passes.lowering.layer_norm import direct_layer_norm
from torchdag.runtime.passes.lowering.layout import channels_last
from torchdag.runtime.passes.lowering.pooling import direct_pooling
from torchdag.runtime.passes.lowering.winograd import winograd
from torchdag.runtime.passes.matrix_vector import expand_matrix_vector
from torchdag.runtime.passes.packing import pack_weights
from torchdag.runtime.passes.prepare import prepare_weights
from torchdag.runtime.passes.rows import split_rows
from torchdag.runtime.passes.zeroing import skip_zeroing
from torchdag.runtime.trace.ir import Trace

TRACE_PASSES = (
    widen_half_kernels,
    channels_last,
    direct_convolution,
    direct_depthwise,
    winograd,
    direct_pooling,
    direct_layer_norm,
    expand_batch_norm,
    accurate_batch_norm,
    expand_matrix_vector,
    drop_dead_calls,
    sum_in_float32,
    hoist_from_loops,
    round_half_products,
    fold_sums,
    elide_copies,
    carry_in_place,
    defer_checks,
    direct_gemm,
    skip_zeroing,
    join_in_place,
    fuse_epilogues,
    pack_weights,
    prepare_weights,
    fuse_elementwise,
    split_rows,
)
REQUIRED_PASSES = (widen_half_kernels, accurate_batch_norm, sum_in_float32, round_half_products, defer_checks)
_SWITCHES = [function.__name__ for function in TRACE_PASSES if function not in REQUIRED_PASSES]
OPTIMIZATIONS = (*_SWITCHES, "symbolic_sizes", "reuse_memory", "native_replay")
_NEED_VECTORS = {"channels_last", "direct_convolution", "direct_pooling", "direct_layer_norm", "direct_gemm"}


def usable(disabled: frozenset[str], device: torch.device) -> frozenset[str]:
    """The optimisations that are on, and whose kernels this machine has for the device."""
    if not can_fuse(device):
        disabled |= {"join_in_place", "fuse_elementwise"}
    if not (kernels.load_extension() and has_vectors()):
        disabled |= _NEED_VECTORS
    if "direct_convolution" in disabled:
        # The layout is there for our kernel, so torch's gets torch's own.
        disabled |= {"channels_last", "direct_depthwise"}
    if "prepare_weights" in disabled:
        disabled |= {"pack_weights"}
    if "fuse_elementwise" in disabled:
        # Unfused, the arithmetic is slower than torch's kernels.
        disabled |= {"expand_batch_norm", "expand_matrix_vector"}
    return frozenset(OPTIMIZATIONS) - disabled


def optimize(trace: Trace, optimizations: frozenset[str], show: Callable[[str, Trace], None]) -> None:
    """Run the passes that are on. `show` gets each one's name and the trace after it."""
    for function in TRACE_PASSES:
        if function in REQUIRED_PASSES or function.__name__ in optimizations:
            function(trace)
            show(function.__name__, trace)
