"""Take what a caller passes: tensors, arrays or lists, of any dtype, layout and device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdag.dense import check_values, dense, plain_tensors, sent_to
from torchdag.errors import RunError
from torchdag.runtime.refs import Ref
from torchdag.runtime.replay import entry
from torchdag.runtime.trace.ir import Saved

Feeds = Mapping[str, Any]
_COMMON_DTYPES = frozenset(map(np.dtype, (np.float32, np.float64, np.int64, np.int32, np.uint8)))


def require_mapping(feeds: Feeds | None) -> Feeds:
    if feeds is not None and type(feeds) is not dict and not isinstance(feeds, Mapping):
        raise RunError(f'Pass a mapping from blob names to tensors, as in {{"data": x}}, not a {type(feeds).__name__}.')
    return feeds or {}


def take_feeds(feeds: Feeds | None) -> tuple[list[Tensor], tuple[Any, ...]]:
    """The feeds as contiguous tensors, and all that a plan for them depends on."""
    if (taken := entry.take_plain_feeds(feeds)) is None:
        taken = entry.take_plain_feeds({name: _plain(name, value) for name, value in require_mapping(feeds).items()})
        assert taken is not None
    return taken


def _plain(name: str, value: Any) -> Tensor:
    if type(value) is np.ndarray and value.dtype in _COMMON_DTYPES and value.flags.carray:
        with suppress(ValueError):  # an axis of one may have a stride that torch refuses
            value = torch.from_numpy(value)  # `dense` would take longer than a small net does
    if entry.is_plain(value):
        return value
    with plain_tensors():
        return dense(f'"{name}"', value)


def on_device(feeds: Feeds | None, device: torch.device) -> Feeds | None:
    """The feeds on a GPU. Inside a plan, a copy from the host would wait for the device, and could not be captured."""
    if all(isinstance(value, Tensor) and value.device == device for value in require_mapping(feeds).values()):
        return feeds
    named = by_name(feeds, take_feeds(feeds)[0])
    with plain_tensors():
        return {name: sent_to(device, tensor) for name, tensor in named.items()}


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
