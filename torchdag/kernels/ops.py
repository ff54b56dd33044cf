"""The schemas of the ``torch.ops.torchdag`` ops, and wrappers that allocate their results.

Each op starts out as its twin, on every device. The extension adds CPU and CUDA kernels, which the dispatcher
prefers, so no caller needs to know whether it was built. To add an op, write its twin and define it below.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchdag.kernels import twins

_library = torch.library.Library("torchdag", "FRAGMENT")


def _refuse_negated(*arguments: object) -> None:
    raise RuntimeError("torchdag's ops take no lazily negated tensor; call resolve_neg() on it")


def _define(twin: Callable[..., None], arguments: str) -> None:
    name = twin.__name__
    _library.define(f"{name}({arguments}) -> ()")
    _library.impl(name, twin, "CompositeExplicitAutograd")
    # Otherwise every call first passes through torch's handler for ops that have no derivative.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    # torch's handler for lazily negated tensors aborts the process after an op that writes to one and returns nothing.
    _library.impl(name, _refuse_negated, "Negative")


_define(twins.split_backward, "Tensor[] top_diffs, Tensor(a!) bottom_diff")
_define(
    twins.update,
    "str rule, Tensor(a!)[] data, Tensor(b!)[] diffs, Tensor(c!)[] history, float[] lr_mults, float[] decays, "
    "Tensor rate, Tensor? diff_scale, float momentum, float momentum2, float delta, bool l1, Tensor(d!)[] masters, "
    "Tensor? failed=None",
)
_define(twins.indices, "Tensor labels, SymInt count, int? ignore_label, Tensor(a!) out")
_define(
    twins.flag_indices,
    "Tensor labels, SymInt count, bool wraps, int? ignore_label, int ignored_as, int site, Tensor(a!) out, "
    "Tensor(b!) record, Tensor(c!) notice",
)
_define(twins.masked_places, "Tensor mask, Tensor(a!) out")
_PRODUCT = (
    "Tensor a, Tensor b, Tensor? start, int flipped, Tensor(a!) out, Tensor? scale=None, Tensor? shift=None, "
    "Tensor? slope=None, float? low=None, float? high=None"
)
_define(twins.gemm, f"{_PRODUCT}, bool depthwise=False")
_define(twins.winograd, f"Tensor filters, {_PRODUCT}")
_define(twins.winograd_filters, "Tensor b, bool flipped, Tensor(a!) out")
_define(twins.fused, "int[] code, float[] constants, Tensor[] inputs, Tensor(a!)[] outputs, Tensor(b!)[] sums")
_define(twins.max_pool, "Tensor bottom, SymInt[] window, Tensor(a!) out, Tensor(b!)? winners")
_define(twins.max_pool_backward, "Tensor top_diff, Tensor winners, SymInt[] window, Tensor(a!) out")
_define(twins.normalize_rows, "Tensor bottom, float eps, Tensor(a!) out, Tensor(b!) inverse_std, Tensor(c!)? mean=None")
_define(
    twins.normalize_rows_backward, "Tensor top_diff, Tensor rows, Tensor inverse_std, Tensor(a!) out, Tensor? mean=None"
)
_define(
    twins.mend_convolution_diff,
    "Tensor top_diff, Tensor weight, int[] stride, int[] pad, int[] dilation, Tensor(a!) diff",
)
_define(twins.uniform, "Tensor key, int stream, Tensor(a!) out")


def sum_diffs(diffs: Sequence[Tensor]) -> Tensor:
    """The sum of one or more tensors of one shape and dtype, in one pass, densely laid out like the first."""
    total = torch.empty_like(diffs[0])
    torch.ops.torchdag.split_backward(list(diffs), total)
    return total


def indices(labels: Tensor, count: int, ignore_label: int | None = None) -> Tensor:
    """Labels as contiguous int64, with -1 for ``ignore_label``.

    Raises IndexError for any other value that is not a whole number from 0 to ``count - 1``.
    """
    out = torch.empty(labels.shape, dtype=torch.int64, device=labels.device)
    torch.ops.torchdag.indices(labels, count, ignore_label, out)
    return out


def masked_places(mask: Tensor) -> Tensor:
    """Where the mask is 0. Raises ValueError for one of torch's additive masks, whose zeros mean the opposite."""
    if not mask.dtype.is_signed:
        return mask == 0
    out = torch.empty(mask.shape, dtype=torch.bool, device=mask.device)
    torch.ops.torchdag.masked_places(mask, out)
    return out


def uniform(key: Tensor, stream: int, shape: Sequence[int]) -> Tensor:
    """float32 draws in [0, 1) that depend only on ``key`` (one int64), ``stream`` and their position."""
    out = torch.empty(tuple(shape), dtype=torch.float32, device=key.device)
    torch.ops.torchdag.uniform(key, stream, out)
    return out
