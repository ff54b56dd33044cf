"""Take what a caller passes: tensors, arrays or lists, of any dtype, layout and device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdag import limits
from torchdag.errors import RunError
from torchdag.scope import plain_tensors

Feeds = Mapping[str, Any]
_STRIDED = torch.strided


def take_feeds(feeds: Feeds | None) -> tuple[list[Tensor], tuple[Any, ...]]:
    """Contiguous tensors, and all that a plan for them depends on."""
    tensors: list[Tensor] = []
    signature: list[Any] = []
    if feeds is not None:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise RunError(
                f'Pass a mapping from blob names to tensors, as in {{"data": x}}, not a {type(feeds).__name__}.'
            )
        for name, value in feeds.items():
            if type(value) is not Tensor or value.layout is not _STRIDED or not value.is_contiguous() or value.is_neg():
                value = _dense(name, value)
            tensors.append(value)
            signature += name, value.shape, value.dtype, value.device
    return tensors, tuple(signature)


def by_name(feeds: Feeds | None, tensors: list[Tensor]) -> dict[str, Tensor]:
    """The same tensors for planning, which is when the checks that the signature settles are made."""
    named = dict(zip(feeds or (), tensors, strict=False))
    for name, tensor in named.items():
        limits.check_shape(tensor.shape, f'"{name}"', RunError)
        if tensor.is_complex() or tensor.is_meta or tensor.is_quantized:
            raise RunError(f'"{name}" must hold real numbers, but is a {tensor.dtype} tensor on {tensor.device}.')
    return named


def name_list(names: Iterable[str] | None) -> tuple[str, ...] | None:
    """One name may stand for a list of it."""
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)


def _dense(name: str, value: Any) -> Tensor:
    with plain_tensors():
        if isinstance(value, Tensor):
            limits.check_shape(value.shape, f'"{name}"', RunError)  # an expanded or sparse one may be of any size
            return value.detach().to_dense().resolve_neg().contiguous().as_subclass(Tensor)
        try:
            array = np.asarray(value)
            limits.check_shape(array.shape, f'"{name}"', RunError)
            return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"]))
        except (TypeError, ValueError, RuntimeError) as error:
            raise RunError(
                f'"{name}" must be a tensor or an array of numbers, not this {type(value).__name__}: {error}'
            ) from None
