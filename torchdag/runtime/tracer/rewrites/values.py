"""Ops whose results depend on a tensor's numbers in Python. They are traced where those numbers are known."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.places import callers, refuse
from torchdag.runtime.tracer.rewrites.table import rewrite, tracer

_VALIDATION = os.path.join(os.path.dirname(torch.__file__), "distributions", "distribution.py")
_MASKS = (torch.bool, torch.uint8)


def numbers(tensor: Tensor, how: str) -> Tensor:
    if (found := tracer().numbers(tensor)) is None:
        refuse(
            f"It reads a tensor's value in Python ({how}), and other runs would have other values. "
            "Compute with tensors, and choose between them with torch.where."
        )
    return found


def beside(target: Tensor, source: Tensor) -> Tensor:
    """The source on the target's device and in its dtype.

    torch wraps the number in `y[0] = 1` as a tensor on the CPU. Copying that in each run would wait for a GPU.
    """
    if source.dim() == 0 and source.device != target.device and (known := tracer().numbers(source)) is not None:
        with _disable_current_modes():
            number = known.to(target.dtype).item()
        return target.new_full((), number)
    return source.to(target.device, target.dtype)


@rewrite("_local_scalar_dense")
def _item(tensor: Tensor) -> Any:
    if tensor.dtype == torch.bool and any(frame.f_code.co_filename == _VALIDATION for frame in callers()):
        return True  # as with validate_args=False
    found = numbers(tensor, "by `if`, item or float")
    with _disable_current_modes():
        return found.item()


@rewrite("equal")
def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first == second).all())


def _places(indices: Sequence[Tensor | None]) -> list[Tensor | None] | None:
    """The indices with each mask as the places where it is set. None if a mask is not known."""
    places: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            places.append(index)
        elif (mask := tracer().numbers(index)) is None:
            return None
        else:
            with _disable_current_modes():
                places += [axis.clone() for axis in mask.nonzero().unbind(1)]
    return places


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in _MASKS for index in indices)


@rewrite("index.Tensor")
def _index(tensor: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if not _has_mask(indices):
        return NotImplemented
    if (places := _places(indices)) is None:
        refuse("Indexing by a mask makes a shape that depends on values. Keep the shape, and use torch.where.")
    return aten.index(tensor, places)


@rewrite("index_put")
def _index_put(tensor: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool) -> Any:
    if not _has_mask(indices):
        if values.device == tensor.device:
            return NotImplemented
        return aten.index_put(tensor, indices, beside(tensor, values), accumulate)
    *before, mask = indices
    if values.numel() == 1 and all(index is None for index in before):
        mask = mask.bool().reshape(*mask.shape, *[1] * (tensor.dim() - len(before) - mask.dim()))
        number = beside(tensor, values.reshape(()))
        return torch.where(mask, tensor + number if accumulate else number, tensor)
    if (places := _places(indices)) is None:
        refuse("Assigning several values through a mask depends on how many it picks. Use torch.where.")
    return aten.index_put(tensor, places, values, accumulate)


@rewrite("_index_put_impl_")
def _index_put_in_place(tensor: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool, _: bool) -> Tensor:
    return tracer().assign(tensor, aten.index_put(tensor, indices, values, accumulate))


@rewrite("one_hot")
def _one_hot(labels: Tensor, classes: int) -> Tensor:
    if classes < 0:
        classes = numbers(labels.max().reshape(1), "one_hot without num_classes").tolist()[0] + 1
    return labels.new_zeros(*labels.shape, classes).scatter(-1, labels.unsqueeze(-1), 1)
