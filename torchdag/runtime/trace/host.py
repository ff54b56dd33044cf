"""Python code inside a plan: a call that replay makes through the dispatcher, like any other kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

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
