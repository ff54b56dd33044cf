"""Tensors that a cell leaves behind, as in `self.attention = weights`.

They come from the one frame that was traced, and autograd knows nothing of them. So they must not pass for what a loop
would have left there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torchdag.errors import RunError
from torchdag.runtime.tracer.tracer import Tracer

# What a module may well do with an attribute between two sequences.
_DESCRIBING = {"shape", "dtype", "device", "layout", "ndim", "is_leaf", "requires_grad", "is_cuda", "is_meta"}
_DESCRIBING |= {"size", "dim", "numel", "__len__", "is_floating_point", "is_complex"}
_CONVERTING = {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "detach", "detach_", "clone"}


def mark_leftovers(tracer: Tracer) -> None:
    """Call this when the trace is over."""
    for tensor, alias in tracer.release_tensors():
        if alias.root.version or tracer.varies(alias.value):  # the tracer only notes a write in place
            tensor.__class__ = _Unknown
        elif tracer.follows_from_gradients(alias.value) and not tensor.is_inference():
            tensor.requires_grad_().register_hook(_refuse)


def _refuse(*_: Any) -> NoReturn:
    raise RunError(
        "This uses a tensor that a scan's cell has kept in an attribute or a variable, but scan does not run the "
        "cell's Python code for each frame. Return the tensor in y or the state, or compute it before the scan."
    )


class _Unknown(Tensor):
    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        if args and type(args[0]) is cls:
            if name in _CONVERTING:
                return args[0]
            if name in _DESCRIBING or name.endswith("_like") or name.startswith("new_"):
                with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
                    return func(*args, **kwargs or {})
        _refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(<left by a scan's cell, without values>, size={tuple(self.shape)})"

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()
