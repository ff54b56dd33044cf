"""Each native kernel in plain torch: what runs without a compiler, or on a device that has no kernel.

A twin takes the arguments of its op. Those that only the planner calls do not check them.
"""

from torchdag.kernels.twins.draws import uniform
from torchdag.kernels.twins.elementwise import fused, split_backward
from torchdag.kernels.twins.labels import flag_indices, indices, masked_places
from torchdag.kernels.twins.norms import normalize_rows, normalize_rows_backward
from torchdag.kernels.twins.pooling import max_pool, max_pool_backward
from torchdag.kernels.twins.products import gemm, mend_convolution_diff, winograd, winograd_filters
from torchdag.kernels.twins.updates import update

__all__ = [
    "flag_indices",
    "fused",
    "gemm",
    "indices",
    "masked_places",
    "max_pool",
    "max_pool_backward",
    "mend_convolution_diff",
    "normalize_rows",
    "normalize_rows_backward",
    "split_backward",
    "uniform",
    "update",
    "winograd",
    "winograd_filters",
]
