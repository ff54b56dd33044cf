"""Ordinary tensors: made without autograd, and from whatever a caller offers, so that kernels can safely read them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, _validate_sparse_compressed_tensor_args, _validate_sparse_coo_tensor_args
from torch._C import _DisableAutocast, _DisableFuncTorch

from torchdag import limits
from torchdag.errors import RunError


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Run torch calls with grad, inference mode, autocast and torch.func off. Running out of memory is a RunError."""
    try:
        with torch.inference_mode(False), torch.no_grad(), _DisableAutocast(), _DisableFuncTorch():
            yield
    except (MemoryError, RuntimeError) as error:
        if limits.is_out_of_memory(error):
            raise RunError(limits.out_of_memory(error)) from error
        raise


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def count_holders(storage: torch.UntypedStorage) -> int:
    """A number that grows with each tensor, array and variable that holds the storage. torch has no public one."""
    return torch._C._storage_Use_Count(storage._cdata) + sys.getrefcount(storage)  # noqa: SLF001


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """The tensor on a device. From ordinary memory to a GPU this need not wait, since CUDA takes a copy at once."""
    may_go_on = device.type == "cuda" and tensor.is_cpu and not tensor.is_pinned()
    return tensor.to(device, non_blocking=may_go_on)


def dense(what: str, value: Any) -> Tensor:
    """A contiguous tensor of real numbers. `what` names the value in errors. Call this under `plain_tensors`."""
    try:
        if not isinstance(value, Tensor):
            array = np.asarray(value)
            limits.check_shape(array.shape, what, RunError)
            value = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"]))
        elif value.layout is not torch.strided and not value.is_nested:
            limits.check_shape(value.shape, what, RunError)
            value = _from_sparse(value.detach())
        check_values(what, value)
        return value.detach().resolve_neg().contiguous().as_subclass(Tensor)
    except (TypeError, ValueError, RuntimeError, MemoryError) as error:
        if limits.is_out_of_memory(error):
            raise RunError(limits.out_of_memory(error)) from error
        reason = str(error).partition("\n")[0]
        raise RunError(
            f"{what} must be a tensor or an array of numbers, not this {type(value).__name__}: {reason}"
        ) from None


def check_values(what: str, tensor: Tensor) -> None:
    if tensor.is_complex() or tensor.is_meta or tensor.is_quantized:
        raise RunError(f"{what} must hold real numbers, but is a {tensor.dtype} tensor on {tensor.device}.")
    check_memory(what, tensor)
    limits.check_shape(tensor.shape, what, RunError)  # an expanded one may be of any size


def check_memory(what: str, tensor: Tensor) -> None:
    """torch's own kernels crash on a tensor whose storage is too small for it."""
    if tensor.is_nested or tensor.layout is not torch.strided:
        raise RunError(f"{what} is nested or sparse. Make it a dense tensor of one shape.")
    if tensor.is_meta or not tensor.numel():
        return
    try:
        storage = tensor.untyped_storage()
        held = storage.nbytes() if storage.device == tensor.device and storage.data_ptr() else 0
    except RuntimeError:  # it only wraps another tensor, as under torch.vmap
        held = 0
    needed = (tensor.storage_offset() + extent(tensor.shape, tensor.stride())) * tensor.element_size()
    if held < needed:
        raise RunError(
            f"{what} of shape {tuple(tensor.shape)} needs {needed} bytes, but its storage has {held}. "
            "Use a plain tensor: not one that wraps another, or whose storage was resized."
        )


def _from_sparse(tensor: Tensor) -> Tensor:
    """The tensor made dense. torch checks a sparse tensor's indices only when asked to."""
    if tensor.layout is torch.sparse_coo:
        indices, values = tensor._indices(), tensor._values()  # noqa: SLF001  # the public ones need it coalesced
        _validate_sparse_coo_tensor_args(indices, values, tensor.shape)
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = tensor.crow_indices(), tensor.col_indices(), tensor.values()
        _validate_sparse_compressed_tensor_args(*parts, tensor.shape, tensor.layout)
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = tensor.ccol_indices(), tensor.row_indices(), tensor.values()
        _validate_sparse_compressed_tensor_args(*parts, tensor.shape, tensor.layout)
    return tensor.to_dense()
