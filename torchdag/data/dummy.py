"""DummyData: tops from fillers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from torchdag.data.sampling import BatchId, draw
from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.fillers import Filler
from torchdag.layers.options import as_tuple, check_repeated_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.wiring import Input

T = TypeVar("T")

_AXES = ("num", "channels", "height", "width")


@register_layer
class DummyData(Layer):
    """Each option has one value for each top, or one for them all. Without a filler, the tops are zeros."""

    shape: tuple[Shape, ...] = ()
    data_filler: tuple[Filler, ...] = ()
    num: tuple[int, ...] = ()
    channels: tuple[int, ...] = ()
    height: tuple[int, ...] = ()
    width: tuple[int, ...] = ()

    dynamic = True
    bottom_count, top_count = (0, 0), (1, None)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", Input(shape=self.shape).shape)
        object.__setattr__(self, "data_filler", as_tuple(self.data_filler))
        for filler in self.data_filler:
            require(
                isinstance(filler, Filler), f'data_filler takes a Filler such as Filler("uniform"), not {filler!r}.'
            )
        check_repeated_ints(self, *_AXES, least=0)
        require(
            bool(self.shape) != any(getattr(self, axis) for axis in _AXES),
            "it needs either a shape, or num, channels, height and width.",
        )

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        self.fillers(tops)
        if self.shape:
            return _for_each("shape", self.shape, tops)
        return list(zip(*(_for_each(axis, getattr(self, axis), tops) for axis in _AXES), strict=True))

    def fillers(self, tops: int) -> Sequence[Filler]:
        return _for_each("data_filler", self.data_filler or (Filler(),), tops)

    def forward(self, ctx: Context) -> list[Tensor]:
        batch_id, tops = BatchId.of(ctx.cursor), []
        (seed,) = draw(batch_id.seed, "fill", range(batch_id.calls, batch_id.calls + 1))
        generator = torch.Generator().manual_seed(int(seed))
        for shape, filler in zip(ctx.top_shapes, self.fillers(len(ctx.top_shapes)), strict=True):
            if shape:  # every rank draws the batch of all ranks, and keeps its part
                whole = filler.draw((shape[0] * batch_id.ranks, *shape[1:]), generator)
                tops.append(whole.narrow(0, shape[0] * batch_id.rank, shape[0]))
            else:
                tops.append(filler.draw(shape, generator))
        return tops


def _for_each(name: str, values: tuple[T, ...], tops: int) -> tuple[T, ...]:
    require(
        len(values) in (1, tops),
        f"it has {len(values)} values of {name} for {tops} top(s); give one for each top, or one for them all.",
    )
    return values * (tops // len(values))
