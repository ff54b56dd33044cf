"""Spatial pyramid pooling."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from math import prod

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, require
from torchdag.layers.options import check_choice, check_ints
from torchdag.layers.pooling import Pooling, PoolMethod
from torchdag.layers.registry import register_layer


@register_layer
class SPP(Layer):
    """Pools each plane of (N, C, H, W) into 1, 2 by 2, 4 by 4... bins, and joins all of them in a row for each item.

    A pyramid of one level keeps its axes, as (N, C, 1, 1).
    """

    pyramid_height: int
    pool: PoolMethod = "MAX"

    def __post_init__(self) -> None:
        check_ints(self, "pyramid_height", least=1)
        check_choice("pool", self.pool, PoolMethod)
        if self.pool == "STOCHASTIC":
            object.__setattr__(self, "random", True)

    def levels(self, shape: Shape) -> Iterator[tuple[Pooling, Shape]]:
        """Each level's pooling, and the shape of its top."""
        pooling = Pooling(pool=self.pool, global_pooling=True)
        yield pooling, pooling.top_shapes([shape], 1)[0]
        for level in range(1, self.pyramid_height):
            (height, pad_h), (width, pad_w) = (_bin(size, 2**level) for size in shape[2:])
            pooling = Pooling(
                pool=self.pool,
                kernel_h=height,
                kernel_w=width,
                stride_h=height,
                stride_w=width,
                pad_h=pad_h,
                pad_w=pad_w,
            )
            yield pooling, pooling.top_shapes([shape], 1)[0]

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shapes = [shape for _, shape in self.levels(bottoms[0])]
        return shapes if len(shapes) == 1 else [(bottoms[0][0], sum(prod(shape[1:]) for shape in shapes))]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        rows = []
        for pooling, shape in self.levels(ctx.bottom_shapes[0]):
            level = replace(ctx, top_shapes=[shape], saved=())
            top = pooling.forward(level, bottom)
            assert isinstance(top, Tensor)
            rows.append(top.flatten(1))
            ctx.save(*ctx.saved, *level.saved)
        return torch.cat(rows, 1).reshape(ctx.top_shapes[0])

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        share, start, diffs = len(ctx.saved) // self.pyramid_height, 0, []
        for index, (pooling, shape) in enumerate(self.levels(ctx.bottom_shapes[0])):
            level = replace(ctx, top_shapes=[shape], saved=ctx.saved[index * share : (index + 1) * share])
            diffs.append(pooling.backward(level, top_diff.narrow(1, start, prod(shape[1:])).reshape(shape)))
            start += prod(shape[1:])
        return reduce(torch.add, diffs)


def _bin(size: int, count: int) -> tuple[int, int]:
    """The size of each of `count` bins along an axis, and the padding on each side that makes them fit."""
    kernel = -(-size // count)
    pad = (kernel * count - size + 1) // 2
    require(
        pad < kernel,
        f"an axis of size {size} cannot fill {count} equal bins; lower pyramid_height or enlarge the bottom.",
    )
    return kernel, pad
