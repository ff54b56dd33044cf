"""Layers that join, cut, repeat, reshape and reorder blobs without changing their numbers."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, cycle, pairwise
from math import prod

import torch
from torch import Tensor

from torchdag.layers.base import Context, Layer, Shape, canonical_axis, require
from torchdag.layers.options import as_tuple, check_ints, check_optional_ints, check_repeated_ints
from torchdag.layers.registry import register_layer
from torchdag.layers.tensors import reshaped
from torchdag.layers.windows import padded


@register_layer
class Concat(Layer):
    """Joins the bottoms along an axis. `concat_dim` is the old name of `axis`."""

    axis: int = 1
    concat_dim: int | None = None

    bottom_count = (1, None)
    moves_data = True

    def __post_init__(self) -> None:
        check_ints(self, "axis")
        check_optional_ints(self, "concat_dim", least=0)
        require(self.concat_dim is None or self.axis == 1, "give axis or concat_dim, not both.")

    def resolved_axis(self, shape: Shape) -> int:
        return canonical_axis(self.axis if self.concat_dim is None else self.concat_dim, shape)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        first = bottoms[0]
        axis = self.resolved_axis(first)
        for shape in bottoms[1:]:
            require(
                len(shape) == len(first) and _resized(shape, axis, first[axis]) == first,
                f"the bottoms may differ only on axis {axis}, but {first} and {shape} differ elsewhere.",
            )
        return [_resized(first, axis, sum(shape[axis] for shape in bottoms))]

    def forward(self, ctx: Context, *bottoms: Tensor) -> Tensor:
        return _join(bottoms, self.resolved_axis(ctx.bottom_shapes[0]))

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor]:
        return _cut(top_diff, self.resolved_axis(ctx.bottom_shapes[0]), ctx.bottom_shapes)


@register_layer
class Slice(Layer):
    """Cuts the bottom along an axis at each `slice_point`, or evenly. `slice_dim` is the old name of `axis`."""

    axis: int = 1
    slice_point: int | tuple[int, ...] = ()
    slice_dim: int | None = None

    top_count = (1, None)
    moves_data = True

    def __post_init__(self) -> None:
        check_ints(self, "axis")
        check_optional_ints(self, "slice_dim", least=0)
        check_repeated_ints(self, "slice_point", least=1)
        require(self.slice_dim is None or self.axis == 1, "give axis or slice_dim, not both.")
        points = as_tuple(self.slice_point)
        require(all(a < b for a, b in pairwise(points)), f"slice_point must increase, but is {points}.")

    def resolved_axis(self, shape: Shape) -> int:
        return canonical_axis(self.axis if self.slice_dim is None else self.slice_dim, shape)

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shape, points = bottoms[0], as_tuple(self.slice_point)
        axis = self.resolved_axis(shape)
        size = shape[axis]
        if not points:
            require(size % tops == 0, f"{tops} tops do not divide the {size} entries of axis {axis}; give slice_point.")
            return [_resized(shape, axis, size // tops)] * tops
        require(len(points) == tops - 1, f"{tops} tops need {tops - 1} slice_point values, not {len(points)}.")
        require(points[-1] <= size, f"slice_point {points[-1]} is beyond the {size} entries of axis {axis}.")
        return [_resized(shape, axis, end - start) for start, end in pairwise((0, *points, size))]

    def forward(self, ctx: Context, bottom: Tensor) -> Sequence[Tensor]:
        return _cut(bottom, self.resolved_axis(ctx.bottom_shapes[0]), ctx.top_shapes)

    def backward(self, ctx: Context, *top_diffs: Tensor) -> Tensor:
        return _join(top_diffs, self.resolved_axis(ctx.bottom_shapes[0]))


@register_layer
class Crop(Layer):
    """Cuts the first bottom down to the second's sizes on the axes from `axis` on, starting at `offset`.

    `offset` takes one value, or one for each of those axes. The second bottom's values play no part.
    """

    axis: int = 2
    offset: int | tuple[int, ...] = ()

    bottom_count = (2, 2)
    moves_data = True

    def __post_init__(self) -> None:
        check_ints(self, "axis")
        check_repeated_ints(self, "offset", least=0)

    def crop_offsets(self, shape: Shape) -> dict[int, int]:
        """The offset on each axis that is cropped."""
        axes, offsets = range(canonical_axis(self.axis, shape), len(shape)), as_tuple(self.offset) or (0,)
        require(
            len(offsets) in (1, len(axes)),
            f"offset has {len(offsets)} values for the {len(axes)} axes from axis {axes[0]} on; give one, or one each.",
        )
        return dict(zip(axes, cycle(offsets)))

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shape, like = bottoms
        require(len(like) >= len(shape), f"the second bottom needs the first's {len(shape)} axes, not {len(like)}.")
        for axis, offset in self.crop_offsets(shape).items():
            require(
                offset + like[axis] <= shape[axis],
                f"{like[axis]} entries from offset {offset} do not fit the {shape[axis]} of axis {axis}; "
                "check offset and the order of the bottoms.",
            )
            shape = _resized(shape, axis, like[axis])
        return [shape]

    def differentiable(self, bottom: int) -> bool:
        return bottom == 0

    def forward(self, ctx: Context, bottom: Tensor, like: Tensor) -> Tensor:
        for axis, offset in self.crop_offsets(ctx.bottom_shapes[0]).items():
            bottom = bottom.narrow(axis, offset, like.shape[axis])
        return bottom

    def backward(self, ctx: Context, top_diff: Tensor) -> Sequence[Tensor | None]:
        shape = ctx.bottom_shapes[0]
        offsets = self.crop_offsets(shape)
        after = [shape[axis] - offset - top_diff.shape[axis] for axis, offset in offsets.items()]
        return padded(top_diff, list(offsets.values()), after), None


@register_layer
class Tile(Layer):
    """Joins `tiles` copies of the bottom along an axis."""

    tiles: int
    axis: int = 1

    moves_data = True

    def __post_init__(self) -> None:
        check_ints(self, "tiles", least=1)
        check_ints(self, "axis")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        axis = canonical_axis(self.axis, bottoms[0])
        return [_resized(bottoms[0], axis, bottoms[0][axis] * self.tiles)]

    def _stacked(self, shape: Shape) -> tuple[Shape, int]:
        """The top's shape with an axis of their own for the copies, and that axis."""
        axis = canonical_axis(self.axis, shape)
        return (*shape[:axis], self.tiles, *shape[axis:]), axis

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        stacked, axis = self._stacked(ctx.bottom_shapes[0])
        return bottom.unsqueeze(axis).expand(stacked).reshape(ctx.top_shapes[0])

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        stacked, axis = self._stacked(ctx.bottom_shapes[0])
        return top_diff.reshape(stacked).sum(axis)


@register_layer
class Flatten(Layer):
    """Merges the axes from `axis` to `end_axis`, both included."""

    axis: int = 1
    end_axis: int = -1

    moves_data = True

    def __post_init__(self) -> None:
        check_ints(self, "axis", "end_axis")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        shape = bottoms[0]
        start, end = canonical_axis(self.axis, shape), canonical_axis(self.end_axis, shape) + 1
        require(start <= end, f"end_axis {self.end_axis} comes before axis {self.axis}.")
        return [(*shape[:start], prod(shape[start:end]), *shape[end:])]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        return reshaped(bottom, ctx.top_shapes[0])

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        return reshaped(top_diff, ctx.bottom_shapes[0])


@register_layer
class Reshape(Layer):
    """Replaces `num_axes` axes from `axis` by `shape`, in which 0 copies the bottom's size and -1 takes the rest."""

    shape: Shape = ()
    axis: int = 0
    num_axes: int = -1

    moves_data = True

    def __post_init__(self) -> None:
        check_repeated_ints(self, "shape", least=-1)
        check_ints(self, "axis")
        check_ints(self, "num_axes", least=-1)
        require(self.shape.count(-1) <= 1, f"shape may hold only one -1, but is {self.shape}.")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        old = bottoms[0]
        # The axis names a gap between axes, so -1 is the one after the last.
        start = self.axis if self.axis >= 0 else len(old) + 1 + self.axis
        end = len(old) if self.num_axes == -1 else start + self.num_axes
        require(
            0 <= start <= end <= len(old),
            f"axis {self.axis} with num_axes {self.num_axes} is outside a bottom with {len(old)} axes.",
        )
        require(0 not in self.shape[len(old) - start :], f"a 0 in shape {self.shape} has no bottom axis to copy.")
        new = [*old[:start], *(dim or old[axis] for axis, dim in enumerate(self.shape, start)), *old[end:]]
        if -1 in new:
            known = [dim for dim in new if dim != -1]
            # Leave out an empty batch axis that both sides have, or the rest could be anything.
            count = prod(filter(None, old)) if 0 in known else prod(old)
            new[new.index(-1)] = count // prod(filter(None, known))
        require(prod(new) == prod(old), f"shape {self.shape} cannot hold the bottom's {prod(old)} elements.")
        return [tuple(new)]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        return reshaped(bottom, ctx.top_shapes[0])

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        return reshaped(top_diff, ctx.bottom_shapes[0])


class Reordering(Layer):
    """Reorders the axes. Subclasses differ in how their options give the order."""

    option_blocks = ()
    moves_data = True

    def axis_order(self, shape: Shape) -> list[int]:
        """The bottom's axis for each of the top's."""
        raise NotImplementedError

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        return [tuple(bottoms[0][axis] for axis in self.axis_order(bottoms[0]))]

    def forward(self, ctx: Context, bottom: Tensor) -> Tensor:
        return bottom.permute(self.axis_order(ctx.bottom_shapes[0]))

    def backward(self, ctx: Context, top_diff: Tensor) -> Tensor:
        axes = self.axis_order(ctx.bottom_shapes[0])
        return top_diff.permute([axes.index(axis) for axis in range(len(axes))])


@register_layer
class Permute(Reordering):
    """Reorders the axes: first those that `order` lists, then the others as they stand."""

    order: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_repeated_ints(self, "order", least=0)
        require(len(set(self.order)) == len(self.order), f"order may name each axis only once, but is {self.order}.")

    def axis_order(self, shape: Shape) -> list[int]:
        listed = [canonical_axis(axis, shape) for axis in self.order]
        return listed + [axis for axis in range(len(shape)) if axis not in listed]


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _join(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def _cut(whole: Tensor, axis: int, shapes: Sequence[Shape]) -> Sequence[Tensor]:
    bounds = accumulate((shape[axis] for shape in shapes), initial=0)
    return [whole.narrow(axis, start, end - start) for start, end in pairwise(bounds)]
