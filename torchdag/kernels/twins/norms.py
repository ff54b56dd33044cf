"""The twins that normalise rows."""

from __future__ import annotations

from torch import Tensor


def normalize_rows(bottom: Tensor, eps: float, out: Tensor, inverse_std: Tensor, mean: Tensor | None = None) -> None:
    """Gives the last axis a mean of 0 and a variance of 1. ``inverse_std`` and ``mean`` have one column."""
    bottom = bottom.double()  # squares leave float32's range
    centre = bottom[..., :1] + (bottom - bottom[..., :1]).mean(-1, keepdim=True)
    if mean is not None:
        mean.copy_(centre)
    inverse_std.copy_(((bottom - centre).square().mean(-1, keepdim=True) + eps).rsqrt())
    out.copy_((bottom - centre) * inverse_std)


def normalize_rows_backward(
    top_diff: Tensor, rows: Tensor, inverse_std: Tensor, out: Tensor, mean: Tensor | None = None
) -> None:
    """With ``mean``, ``rows`` is the bottom. Without it, it is the top."""
    top = rows if mean is None else (rows - mean) * inverse_std
    shift, slope = top_diff.mean(-1, keepdim=True), (top_diff * top).mean(-1, keepdim=True)
    out.copy_((top_diff - shift - top * slope) * inverse_std)
