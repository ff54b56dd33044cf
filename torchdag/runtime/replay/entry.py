"""The steps of a run that touch each tensor. csrc/replay/entry.cpp puts quicker functions in place of those here.

So call them as `entry.name`, and do not import them by name.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

# Takes a native tape, its address and the given tensors, and does what the tape's method `replay` does.
replay: Callable[[Any, int, list[Tensor]], list[Tensor]] | None = None


def take_plain_feeds(feeds: Any) -> tuple[list[Tensor], tuple[Any, ...]] | None:
    """For a dict of tensors that can be read as they are: those, and all that a plan for them depends on."""
    if type(feeds) is not dict:
        return None
    signature: list[Any] = []
    for name, value in feeds.items():
        if not is_plain(value):
            return None
        signature += name, value.shape, value.dtype, value.device
    return list(feeds.values()), tuple(signature)


def is_plain(value: Any) -> bool:
    is_strided = type(value) in (Tensor, Parameter) and value.layout is torch.strided and not value.is_nested
    return is_strided and value.is_contiguous() and not value.is_neg()


@cache
def use_native_functions() -> None:
    """Call this once the extension is loaded. It lacks the functions if it was built without Python's headers."""
    if hasattr(torch.ops.torchdag, "add_python_functions"):
        torch.ops.torchdag.add_python_functions(__name__)
