"""Take what a caller passes: tensors, arrays or lists, of any dtype, layout and device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchdag.dense import check_values, dense, plain_tensors
from torchdag.errors import RunError
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.ir import Saved

Feeds = Mapping[str, Any]
_STRIDED = torch.strided


def require_mapping(feeds: Feeds | None) -> Feeds:
    if not isinstance(feeds, Mapping | None):
        raise RunError(f'Pass a mapping from blob names to tensors, as in {{"data": x}}, not a {type(feeds).__name__}.')
    return feeds or {}


def take_feeds(feeds: Feeds | None) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The feeds as contiguous tensors, and all that a plan for them depends on."""
    tensors: list[Tensor] = []
    signature: list[Any] = []
    for name, value in (feeds if type(feeds) is dict else require_mapping(feeds)).items():
        is_strided = type(value) is Tensor and value.layout is _STRIDED and not value.is_nested
        if not is_strided or not value.is_contiguous() or value.is_neg():
            with plain_tensors():
                value = dense(f'"{name}"', value)
        tensors.append(value)
        signature += name, value.shape, value.dtype, value.device
    return tensors, tuple(signature)


def flatten(values: Mapping[Ref, Tensor | Saved], tensors: list[Tensor]) -> tuple[Any, ...]:
    """Add the tensors of carried values to `tensors`, and return all that a plan for them depends on."""
    signature: list[Any] = []
    for ref, value in values.items():
        signature.append(ref)
        for part in value.tensors if isinstance(value, Saved) else [value]:
            signature.append(None if part is None else (part.shape, part.stride(), part.dtype, part.device))
            if part is not None:
                tensors.append(part)
        if isinstance(value, Saved):
            signature += *value.bottom_shapes, *value.top_shapes
    return tuple(signature)


def by_name(feeds: Feeds | None, tensors: list[Tensor]) -> dict[str, Tensor]:
    """The taken tensors by name, for planning, which is when they are checked. A replay checks only their storages."""
    named = dict(zip(feeds or (), tensors, strict=False))
    for name, tensor in named.items():
        check_values(f'"{name}"', tensor)
    return named


def name_list(names: Iterable[str] | None) -> tuple[str, ...] | None:
    """The names as a tuple. One name may stand for a list of it."""
    if names is None:
        return None
    return (names,) if isinstance(names, str) else tuple(names)
