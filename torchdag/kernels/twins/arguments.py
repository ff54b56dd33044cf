"""The argument checks that the twins share, as csrc/common/checks.h has them."""

from __future__ import annotations

import torch
from torch import Tensor

_MATH_DTYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}


def require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def math_dtype_of(name: str, tensor: Tensor) -> torch.dtype:
    if tensor.dtype not in _MATH_DTYPES:
        raise RuntimeError(f"{name} has dtype {tensor.dtype}, expected float32, float64, bfloat16 or float16")
    return _MATH_DTYPES[tensor.dtype]


def check(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device, shape: torch.Size | None = None) -> None:
    """With no shape, the tensor is to hold one element."""
    if tensor.dtype != dtype:
        raise RuntimeError(f"{name} has dtype {tensor.dtype}, expected {dtype}")
    if tensor.device != device:
        raise RuntimeError(f"{name} is on device {tensor.device}, expected {device}")
    if shape is None and tensor.numel() != 1:
        raise RuntimeError(f"{name} has {tensor.numel()} elements, expected one")
    if shape is not None and tensor.shape != shape:
        raise RuntimeError(f"{name} has shape {list(tensor.shape)}, expected {list(shape)}")


def check_contiguous(name: str, tensor: Tensor, dtype: torch.dtype, device: torch.device, shape: torch.Size) -> None:
    check(name, tensor, dtype, device, shape)
    require(tensor.is_contiguous(), f"{name} must be contiguous")
