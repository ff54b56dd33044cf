"""Layers where a net's values begin, fan out and end."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from torchdag import kernels
from torchdag.layers.base import Context, Layer, Param, Shape, require
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.options import as_tuple, check_repeated_ints, whole_number
from torchdag.layers.registry import register_layer


@register_layer
class Input(Layer):
    """Tops that the caller feeds. `shape` holds one shape for each top, or one for them all."""

    shape: tuple[Shape, ...] = ()

    bottom_count = (0, 0)
    top_count = (1, None)

    def __post_init__(self) -> None:
        given = as_tuple(self.shape)
        require(
            all(isinstance(shape, Sequence) for shape in given),
            f"shape must be a sequence of shapes, such as [(64, 784)], not {self.shape!r}.",
        )
        shapes = tuple(tuple(whole_number("Each dim of shape", dim, least=0) for dim in shape) for shape in given)
        object.__setattr__(self, "shape", shapes)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(
            len(self.shape) in (1, tops),
            f"it has {len(self.shape)} shapes for {tops} tops; give one shape for each top, or one for them all.",
        )
        return self.shape * (tops // len(self.shape))


@register_layer
class Parameter(Layer):
    """Offers a learned blob as its top."""

    shape: Shape = ()
    filler: Filler = Filler()

    bottom_count = (0, 0)

    def __post_init__(self) -> None:
        check_repeated_ints(self, "shape", least=0)
        check_fillers(self, "filler")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [self.shape]

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        return [Param(self.shape, self.filler)]

    def forward(self, ctx: Context) -> Tensor:
        return ctx.params[0].clone()  # the top stays as it is when an update follows

    def backward(self, ctx: Context, top_diff: Tensor) -> None:
        if (diff := ctx.param_diffs[0]) is not None:
            diff.add_(top_diff)


@register_layer
class Split(Layer):
    """Shares one value among several readers, and sums their diffs."""

    option_blocks = ()
    top_count = (1, None)
    moves_data = True

    def forward(self, ctx: Context, bottom: Tensor) -> Sequence[Tensor]:
        return [bottom] * len(ctx.top_shapes)

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Tensor:
        # Unlike other layers, Split gets only the diffs that exist.
        return top_diffs[0] if len(top_diffs) == 1 else kernels.sum_diffs(list(top_diffs))


@register_layer
class Silence(Layer):
    """Reads its bottoms so that they are not outputs of the net."""

    option_blocks = ()
    bottom_count = (1, None)
    top_count = (0, 0)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return ()

    def forward(self, ctx: Context, *bottoms: Tensor) -> Sequence[Tensor]:
        return ()

    def backward(self, ctx: Context) -> Sequence[None]:
        return [None] * len(ctx.bottom_shapes)
