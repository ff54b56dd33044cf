"""Find the results of a call that has no rule, by making it on zeros. That ties the plan to the call's sizes."""

from typing import Any

import torch
from torch import Tensor

from torchdag.dense import extent
from torchdag.errors import RunError
from torchdag.runtime.trace.ir import Buffer, Call, View, map_views
from torchdag.runtime.trace.placeholders import map_numbers
from torchdag.runtime.trace.refusals import NOT_REPLAYABLE
from torchdag.runtime.trace.sizes import assumptions


def view_of(tensor: Tensor, buffer: Any) -> View:
    return View(buffer, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def trial_run(call: Call) -> Any:
    """What the call returns, with a view for each tensor. It raises torch's error if the arguments do not fit."""
    try:
        return _run_on(call, 0)
    except RuntimeError as error:
        try:
            return _run_on(call, 1)  # a divisor or a pivot may not be 0
        except RuntimeError:
            raise error from None


def _run_on(call: Call, number: int) -> Any:
    fixed, places, tensors = assumptions().fixed, dict[torch.UntypedStorage, View](), []

    def filled(view: View) -> Tensor:
        shape, strides = (tuple(map(fixed, sizes)) for sizes in (view.shape, view.strides))
        memory = torch.empty(extent(shape, strides), dtype=view.dtype, device=view.buffer.device)
        if not call.op.is_view:
            memory.fill_(number)
        places[memory.untyped_storage()] = view
        tensors.append((memory.as_strided(shape, strides), shape))
        return tensors[-1][0]

    def as_view(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(as_view, value))
        if not isinstance(value, Tensor):
            return value
        if (place := places.get(value.untyped_storage())) is not None:
            view, unit, size = view_of(value, place.buffer), place.dtype.itemsize, value.element_size()
            moves = tuple((clock, stride * unit // size) for clock, stride in place.moves)
            return view._replace(offset=view.offset + place.offset * unit // size, moves=moves)
        if value.storage_offset() or extent(value.shape, value.stride()) != value.numel():
            value = value.clone()
        return view_of(value, Buffer(value.nbytes, value.device))

    results = call.op(**map_numbers(fixed, {name: map_views(filled, value) for name, value in call.args.items()}))
    if any(tensor.shape != shape for tensor, shape in tensors):
        raise RunError(f"It resizes the tensor in `out=` ({call.op.overloadpacket.__name__}), {NOT_REPLAYABLE}")
    return as_view(results)
