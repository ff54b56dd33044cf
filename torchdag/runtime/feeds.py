"""Take what a caller passes: tensors, arrays or lists, of any dtype, layout and device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchdag.dense import check_values, dense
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
            is_strided = type(value) is Tensor and value.layout is _STRIDED and not value.is_nested
            if not is_strided or not value.is_contiguous() or value.is_neg():
                with plain_tensors():
                    value = dense(f'"{name}"', value)
            tensors.append(value)
            signature += name, value.shape, value.dtype, value.device
    return tensors, tuple(signature)


def by_name(feeds: Feeds | None, tensors: list[Tensor]) -> dict[str, Tensor]:
    """The same tensors for planning, which is when they are checked. A replay checks only their storages."""
    named = dict(zip(feeds or (), tensors, strict=False))
    for name, tensor in named.items():
        check_values(f'"{name}"', tensor)
    return named


def name_list(names: Iterable[str] | None) -> tuple[str, ...] | None:
    """One name may stand for a list of it."""
    return None if names is None else (names,) if isinstance(names, str) else tuple(names)
