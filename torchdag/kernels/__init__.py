"""Native kernels, their loader, and a plain torch twin of each.

The ops live under ``torch.ops.torchdag`` and write into outputs that they are given. The functions here allocate.
"""

from torchdag.kernels.extension import load_extension
from torchdag.kernels.generated import compiles
from torchdag.kernels.ops import indices, masked_places, sum_diffs, uniform

__all__ = ["compiles", "indices", "load_extension", "masked_places", "sum_diffs", "uniform"]
