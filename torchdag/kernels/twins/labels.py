"""The twins that check labels and masks, and the words of their errors."""

from __future__ import annotations

import torch
from torch import Tensor

from torchdag.kernels.twins.arguments import check, check_contiguous, require

ADDITIVE = -10  # a mask with a value this low is meant to be added to scores; csrc/cpu/indices.cpp has it too
ADDITIVE_MASK = (
    f"the mask has values of {ADDITIVE} or less, like torch's additive masks, but here 0 hides a place and any "
    "other value keeps it. Feed mask == 0, or add the mask to the scores instead."
)


def indices(labels: Tensor, count: int, ignore_label: int | None, out: Tensor) -> None:
    """Writes range-checked labels to ``out``, with -1 for ``ignore_label``."""
    result, valid = _as_indices("indices", labels, 0, count, ignore_label, -1, out)
    if not labels.is_meta and not valid.all():
        value = labels.flatten()[valid.flatten().byte().argmin()].item()
        raise bad_index(value, labels.dtype, 0, count)
    out.copy_(result)


def bad_index(value: float, dtype: torch.dtype, least: int, count: int) -> IndexError:
    digits = 8 if dtype == torch.float32 else 15
    shown = f"{value:.{digits}g}" if dtype.is_floating_point else int(value)
    return IndexError(f"index {shown} is not a whole number from {least} to {count - 1}")


def flag_indices(
    labels: Tensor,
    count: int,
    wraps: bool,
    ignore_label: int | None,
    ignored_as: int,
    site: int,
    out: Tensor,
    record: Tensor,
    notice: Tensor,
) -> None:
    """``indices`` for a device that must not be waited for. A bad label becomes 0, and is put on record.

    With ``wraps``, labels from ``-count`` on are good. ``record`` is four int64 zeros until a label is bad. From then
    on it holds 1, the ``site``, the ``count`` and that label, as the bits of a float64 unless it is an integer.
    ``notice`` is one int64 in pinned memory, which then becomes 1 too.
    """
    result, valid = _as_indices("flag_indices", labels, -count if wraps else 0, count, ignore_label, ignored_as, out)
    check_contiguous("flag_indices: record", record, torch.int64, labels.device, torch.Size([4]))
    check("flag_indices: notice", notice, torch.int64, torch.device("cpu"))
    if labels.numel() == 0:
        return
    bits = labels.double().view(torch.int64) if labels.is_floating_point() else labels.long()
    first_bad = bits.flatten().index_select(0, valid.flatten().byte().argmin().view(1))
    found = torch.cat([*(record.new_full((1,), number) for number in (1, site, count)), first_bad])
    torch.where(valid.all() | (record[0] != 0), record, found, out=record)
    out.copy_(result.where(valid, 0))
    if not labels.is_meta:
        notice.copy_(record[:1].view_as(notice), non_blocking=True)


def _as_indices(
    name: str, labels: Tensor, least: int, count: int, ignore_label: int | None, ignored_as: int, out: Tensor
) -> tuple[Tensor, Tensor]:
    """The labels as int64, and which of them are good."""
    require(not labels.is_complex(), f"{name}: labels have dtype {labels.dtype}, expected a real one")
    require(count >= 0, f"{name}: count is {count}, expected 0 or more")
    check_contiguous(f"{name}: out", out, torch.int64, labels.device, labels.shape)
    whole = labels.long()
    valid = (whole >= least) & (whole < count)
    result = whole
    if ignore_label is not None:
        ignored = whole == ignore_label
        valid |= ignored
        result = whole.masked_fill(ignored, ignored_as)
    if labels.is_floating_point():
        valid &= whole.to(labels.dtype) == labels
    return result, valid


def masked_places(mask: Tensor, out: Tensor) -> None:
    """Writes where the mask is 0. An additive mask is refused, since its zeros mean the opposite."""
    require(not mask.is_complex(), f"masked_places: mask has dtype {mask.dtype}, expected a real one")
    check_contiguous("masked_places: out", out, torch.bool, mask.device, mask.shape)
    if not mask.is_meta and (mask.float() <= ADDITIVE).any():
        raise ValueError(ADDITIVE_MASK)
    out.copy_(mask == 0)
