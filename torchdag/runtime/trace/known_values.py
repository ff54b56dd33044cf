"""What a user's layer computes from constants and sizes alone really is computed, since the layer may cache it.

A table of positions is the usual case. While the layer is rehearsed it is a placeholder like any other. If the layer
has kept it, it afterwards acts as the tensor that it would have been, and plans read that.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

from torchdag.runtime.trace.ir import Buffer, Call
from torchdag.runtime.trace.placeholders import Placeholder, as_number
from torchdag.runtime.trace.rules.factories import FACTORIES
from torchdag.runtime.trace.schemas import describe_op
from torchdag.runtime.trace.sizes import assumptions


class KnownValues:
    def __init__(self) -> None:
        self._values = WeakTensorKeyDictionary()  # by placeholder
        self._spoiled: set[Buffer] = set()  # something unknown was written into these

    def follow(self, call: Call, passed: Mapping[str, Any], results: Any) -> None:
        """Make a recorded call for real, if the values that it reads are known."""
        placeholders = [value for value in tree_leaves(passed) if type(value) is Placeholder]
        is_factory = describe_op(call.op).name in FACTORIES
        if not is_factory and not all(map(self._is_known, placeholders)):
            self._spoiled.update(view.buffer for view in call.updated)
            return
        values = call.op(**tree_map(self._real, passed))
        for result, value in zip(tree_leaves(results), tree_leaves(values), strict=True):
            if type(result) is Placeholder:
                self._values[result] = value

    def add(self, tensor: Tensor, value: Tensor) -> None:
        self._values[tensor] = value

    def replace(self, tensor: Tensor, other: Tensor) -> None:
        """The placeholder has taken the other's view."""
        self._values.pop(tensor, None)
        if other in self._values:
            self._values[tensor] = self._values[other]

    def outlive_recording(self) -> None:
        for tensor, value in list(self._values.items()):
            if self._is_known(tensor):
                tensor.__class__, tensor.__dict__ = _Kept, {"value": value}
        self._values.clear()

    def _is_known(self, tensor: Placeholder) -> bool:
        return tensor in self._values and tensor.view_in_trace.buffer not in self._spoiled

    def _real(self, value: Any) -> Any:
        if type(value) is not Placeholder:
            return assumptions().value(as_number(value))
        if value in self._values:
            return self._values[value]
        view, number = value.view_in_trace, assumptions().value  # a factory's model, whose values do not matter
        shape, strides = [*map(number, view.shape)], [*map(number, view.strides)]
        return torch.empty_strided(shape, strides, dtype=view.dtype, device=view.buffer.device)


class _Kept(Tensor):
    """A former placeholder, which passes everything on to its value."""

    value: Tensor

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(kept_value, (args, kwargs or {}))
        return func(*args, **kwargs)


def kept_value(value: Any) -> Any:
    """The tensor that a former placeholder stands for. Anything else stays as it is."""
    return value.value if type(value) is _Kept else value
