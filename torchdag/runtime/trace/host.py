"""Python code inside a plan: a call that replay makes through the dispatcher, like any other kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _are_functorch_transforms_active,
    _dispatch_tls_local_exclude_set,
    _dispatch_tls_local_include_set,
    _ForceDispatchKeyGuard,
)
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

_AUTOGRAD_AND_TORCH_FUNC = (
    DispatchKeySet(DispatchKey.AutogradFunctionality)
    | DispatchKeySet(DispatchKey.AutogradOther)
    | DispatchKeySet(DispatchKey.AutogradNestedTensor)
    | DispatchKeySet(DispatchKey.ADInplaceOrView)
    | DispatchKeySet(DispatchKey.FuncTorchDynamicLayerFrontMode)
    | DispatchKeySet(DispatchKey.FuncTorchDynamicLayerBackMode)
)
_numbers = itertools.count(1)
_alive: WeakValueDictionary[int, Handle] = WeakValueDictionary()


class Handle:
    """A Python object that a plan can pass around as a number, for as long as somebody holds this."""

    def __init__(self, content: Any) -> None:
        self.content = content
        self.number = next(_numbers)
        _alive[self.number] = self


def find_handle(number: int | Tensor) -> Handle:
    return _alive[int(number)]


@contextmanager
def as_outside() -> Iterator[None]:
    """For a user's code: torch as under a plain `no_grad`.

    The engine takes autograd and torch.func out of the dispatcher, and without them their gradients are zeros.
    """
    # A transform around the engine's call is no business of this code.
    with temporarily_clear_interpreter_stack() if _are_functorch_transforms_active() else nullcontext():
        excluded = _dispatch_tls_local_exclude_set() - _AUTOGRAD_AND_TORCH_FUNC
        with _ForceDispatchKeyGuard(_dispatch_tls_local_include_set(), excluded):
            yield


def _call(function: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    # Replay moves its own views elsewhere afterwards, so Python gets others.
    find_handle(function).content([tensor.detach() for tensor in inputs], [tensor.detach() for tensor in outputs])


_library = torch.library.Library("torchdag", "FRAGMENT")
_library.define("host(int function, Tensor[] inputs, Tensor(a!)[] outputs) -> ()")
_library.impl("host", _call, "CompositeExplicitAutograd")
HOST = torch.ops.torchdag.host.default


def call_on_host(
    function: Callable[[list[Tensor], list[Tensor]], None], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    """Have every replay call `function(inputs, outputs)`, which writes into the outputs.

    The plan reuses their memory, so the function copies what it wants to keep.
    """
    callback = Handle(function)  # the recorder keeps it for the plan
    HOST(callback.number, list(inputs), list(outputs))
