"""The layers that the graph adds to a step for `reset` and `mask`. No definition names them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.tensors import along


class PickRows(Layer):
    """Chooses rows by flags. Its bottoms are one flag for each row, a blob, and perhaps another.

    It takes the blob's rows whose flag is `flag`, or none for None. The rest come from the other blob, or are `fill`.
    The rows lie along `axis`. With None the blob has no rows, and is taken if any flag is `flag`.
    """

    flag: bool | None = True
    fill: int = 0
    axis: int | None = 0

    bottom_count = (2, 3)
    index_bottoms = (0,)
    moves_data = True

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        flags, blob = bottoms[:2]
        require(
            self.axis is None or flags == blob[self.axis : self.axis + 1],
            "a reset or a mask has the shape (T, batch), with the batch of the blobs' first axis.",
        )
        return [blob]

    def forward(self, ctx: Context, flags: Tensor, blob: Tensor, other: Tensor | None = None) -> Tensor:
        if self.flag is None:
            return _filled(blob, self.fill)
        # Choosing, unlike multiplying, also stops a NaN in the padding.
        taken = flags != 0 if self.flag else flags == 0
        taken = taken.any() if self.axis is None else along(taken, self.axis, blob)
        ctx.save(taken)
        if self.fill and not blob.is_floating_point():
            blob = blob.long()  # an unsigned type cannot hold ignore_label
        return torch.where(taken, blob, _filled(blob, self.fill) if other is None else other)

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        (taken,) = ctx.saved
        zeros = _filled(top_diff, 0)
        diffs = None, torch.where(taken, top_diff, zeros), torch.where(taken, zeros, top_diff)
        return diffs[: len(ctx.bottom_shapes)]

    def differentiable(self, bottom: int) -> bool:
        return bottom > 0 and self.flag is not None


def _filled(like: Tensor, value: int) -> Tensor:
    dtype = torch.int64 if value and not like.is_floating_point() else like.dtype
    return torch.full((), value, dtype=dtype, device=like.device).expand(like.shape)


class DiscountMasked(Layer):
    """Takes what the masked rows added out of a number that sums or averages over rows.

    Its bottoms are the mask, that number with the masked rows blanked, and that number with all rows blanked.
    """

    bottom_count = (3, 3)
    index_bottoms = (0,)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [bottoms[1]]

    def forward(self, ctx: Context, mask: Tensor, total: Tensor, blank: Tensor) -> Tensor:
        return total - (mask == 0).to(ctx.dtype).sum() / max(mask.shape[0], 1) * blank

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        return None, top_diff, None

    def differentiable(self, bottom: int) -> bool:
        return bottom == 1
