"""The windows that a kernel covers as it slides over (N, C, any number of spatial axes)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchdag import limits
from torchdag.layers.base import Shape
from torchdag.layers.tensors import aten


class Geometry(NamedTuple):
    """One value for each spatial axis."""

    kernel: Shape
    stride: Shape
    pad: Shape
    dilation: Shape

    @property
    def extent(self) -> Shape:
        """What the dilated kernel spans."""
        return tuple(step * (size - 1) + 1 for size, step in zip(self.kernel, self.dilation, strict=True))

    def check_size(self, bottom: Shape) -> None:
        """A long stride keeps the top small, however far the padding and the kernel reach."""
        first = len(bottom) - len(self.pad)
        plane = (
            max(size + 2 * pad, span) for size, pad, span in zip(bottom[first:], self.pad, self.extent, strict=True)
        )
        limits.check_shape((*bottom[:first], *plane), "the bottom with its padding and kernel")


def padded(blob: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """The blob with entries added to its last axes; a negative number removes them."""
    amounts = [amount for pair in zip(reversed(before), reversed(after), strict=True) for amount in pair]
    return torch.constant_pad_nd(blob, amounts, value) if any(amounts) else blob


def unfolded(blob: Tensor, geometry: Geometry) -> Tensor:
    """(N, C, the windows' positions..., the places in a window...)."""
    windows = padded(blob, geometry.pad, geometry.pad)
    for axis, extent in enumerate(geometry.extent):
        windows = windows.unfold(2 + axis, extent, geometry.stride[axis])[..., :: geometry.dilation[axis]]
    return windows


def folded(windows: Tensor, geometry: Geometry, plane: Shape) -> Tensor:
    """The transpose of `unfolded`: each element of the plane gets the sum of its places in all windows."""
    for axis, extent in reversed(list(enumerate(geometry.extent))):
        if extent != geometry.kernel[axis]:
            spread = windows.new_zeros(*windows.shape[:-1], extent)
            spread[..., :: geometry.dilation[axis]] = windows
            windows = spread
        shape = list(windows.shape[:-1])
        shape[2 + axis] = plane[axis] + 2 * geometry.pad[axis]
        windows = aten.unfold_backward(windows, shape, 2 + axis, extent, geometry.stride[axis])
    crop = [-margin for margin in geometry.pad]
    return padded(windows, crop, crop)


def to_columns(blob: Tensor, geometry: Geometry) -> Tensor:
    """(N, C times the places in a window, the windows' positions...)."""
    axes = len(geometry.kernel)
    return _swapped(unfolded(blob, geometry), axes).flatten(1, 1 + axes)


def from_columns(columns: Tensor, geometry: Geometry, shape: Shape) -> Tensor:
    """The transpose of `to_columns`, where the blob has this shape."""
    windows = _swapped(columns.unflatten(1, (shape[1], *geometry.kernel)), len(geometry.kernel))
    return folded(windows, geometry, shape[2:])


def _swapped(windows: Tensor, axes: int) -> Tensor:
    return windows.permute(0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes))
