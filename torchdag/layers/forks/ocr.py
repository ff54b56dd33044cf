"""How the text nets turn an image into a sequence, and a sequence into labels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, canonical_axis, require
from torchdag.layers.options import check_ints, check_optional_ints, check_repeated_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.shaping import Reordering
from torchdag.layers.tensors import holds_indices
from torchdag.layers.windows import padded


@register_layer
class Transpose(Reordering):
    """Reorders the axes. `dim` lists the bottom's axis for each of the top's."""

    dim: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_repeated_ints(self, "dim", least=0)

    def axis_order(self, shape: Shape) -> list[int]:
        require(sorted(self.dim) == [*range(len(shape))], f"dim {self.dim} must name each of {len(shape)} axes once.")
        return list(self.dim)


@register_layer
class Reverse(Layer):
    """Reverses the order of the entries along an axis."""

    axis: int = 0

    moves_data = True

    def __post_init__(self) -> None:
        check_ints(self, "axis")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        canonical_axis(self.axis, bottoms[0])
        return [bottoms[0]]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        return bottom.flip(self.axis)

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        return top_diff.flip(self.axis)


@register_layer
class CTCGreedyDecoder(Layer):
    """Scores (T, N, C) -> labels (N, T, 1, 1): each frame's best class, without repeats and blanks, and then -1s.

    A second bottom (T, N) ends a sequence before its first 0 after frame 0. The fork that has this bottom takes the
    last class for the blank by default, and the fork without it class 0. A negative `blank_index` is the last.
    """

    blank_index: int | None = None
    ctc_merge_repeated: bool = True

    option_blocks = ("ctc_decoder_param",)
    bottom_count = (1, 2)
    index_bottoms = (1,)

    def __post_init__(self) -> None:
        check_optional_ints(self, "blank_index")

    def differentiable(self, bottom: int) -> bool:
        return False

    def blank(self, bottoms: Sequence[Shape]) -> int:
        default = 0 if len(bottoms) == 1 else -1
        index = default if self.blank_index is None else self.blank_index
        return index if index >= 0 else bottoms[0][2] - 1

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shape = bottoms[0]
        require(len(shape) >= 3 and all(size == 1 for size in shape[3:]), "the scores need the axes (T, N, C).")
        require(0 <= self.blank(bottoms) < shape[2], f"the blank is not among the {shape[2]} classes.")
        require(
            len(bottoms) == 1 or bottoms[1] == shape[:2],
            f"the second bottom must be {shape[:2]}, with a 0 where a sequence has ended. It cannot be labels.",
        )
        return [(shape[1], shape[0], 1, 1)]

    def forward(self, ctx: Context, scores: Tensor, goes_on: Tensor | None = None) -> Tensor:
        frames, batch, classes = scores.shape[:3]
        require(holds_indices(ctx.dtype, classes), f"{ctx.dtype} cannot hold all the classes; use a wider dtype.")
        best = scores.flatten(2).argmax(2).T
        kept = best != self.blank(ctx.bottom_shapes)
        if self.ctc_merge_repeated:
            kept = kept & (best != padded(best, [1], [0], -1)[:, :frames])
        if goes_on is not None:
            stops = (goes_on.T == 0) & (torch.arange(frames, device=ctx.device) > 0)
            kept = kept & (stops.cumsum(1) == 0)
        # A label that is kept goes to its rank, counted from 1. The others go to column 0, which is cut off.
        labels = best.new_full((batch, frames + 1), -1).scatter(1, kept.cumsum(1) * kept, best)
        return labels[:, 1:, None, None].to(ctx.dtype)
