"""Tensor helpers that several families of layers share. A helper makes no torch call when it has nothing to do."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

aten = torch.ops.aten


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if tensor.shape == tuple(shape) else tensor.reshape(shape)


def along(flags: Tensor, axis: int, like: Tensor) -> Tensor:
    """A flag for each row, shaped to broadcast over a tensor whose rows lie along `axis`."""
    return reshaped(flags, (flags.shape[0], *[1] * (like.dim() - 1 - axis)))


def scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums and statistics: float32 in place of a half type."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype))


def as_terms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The tensors in a dtype in which their sum is rounded only once."""
    return [*map(widened, tensors)] if len(tensors) > 2 else tensors


def summed_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The tensor summed over the axes along which `shape` was broadcast to it."""
    added = tensor.dim() - len(shape)
    axes = [axis for axis, size in enumerate(tensor.shape) if size != (1 if axis < added else shape[axis - added])]
    return reshaped(tensor.sum(axes) if axes else tensor, shape)


def holds_indices(dtype: torch.dtype, count: int) -> bool:
    """Whether a float type holds each whole number below `count` exactly."""
    return count <= 2 / torch.finfo(dtype).eps
