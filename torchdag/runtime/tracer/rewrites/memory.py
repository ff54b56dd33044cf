"""Factories and fills. All become `full`, so that a tensor made like another does not depend on that one."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.body import call, signature
from torchdag.runtime.tracer.gradients.table import overloads
from torchdag.runtime.tracer.rewrites.table import REWRITES, rewrite, tracer
from torchdag.runtime.tracer.rewrites.values import beside


def _filled(names: Sequence[str], number: int, *args: Any) -> Tensor:
    named = dict(zip(names, args, strict=True))
    like, dtype, device = named.get("self"), named["dtype"], named["device"]
    if like is not None:
        dtype, device = dtype or like.dtype, device or like.device
    shape = named["size"] if "size" in named else named["self"].shape
    return aten.full.default(
        shape, named.get("fill_value", number), dtype=dtype or torch.get_default_dtype(), device=device
    )


for _op in overloads(
    "empty.memory_format empty_like new_empty empty_strided new_empty_strided "
    "zeros zeros_like new_zeros full_like new_full"
):
    REWRITES[_op] = partial(_filled, signature(_op).names, 0)
for _op in overloads("ones ones_like new_ones"):
    REWRITES[_op] = partial(_filled, signature(_op).names, 1)


def _copy_of_view(view: OpOverload, *args: Any) -> Any:
    return tree_map(lambda part: part.clone(memory_format=torch.contiguous_format), call(view, view, args))


for _view in overloads(
    "alias diagonal expand narrow permute select.int slice.Tensor split_with_sizes squeeze squeeze.dim squeeze.dims t "
    "transpose.int unbind.int unfold unsqueeze"
):
    for _op in overloads(_view.__name__.replace(".", "_copy.")):
        REWRITES[_op] = partial(_copy_of_view, _view)


@rewrite("fill.Scalar fill.Tensor")
def _filled_copy(like: Tensor, value: Any) -> Tensor:
    return torch.empty_like(like).fill_(value)


@rewrite("lift_fresh")
def _literal(tensor: Tensor) -> Tensor:
    """Each run gets its own torch.tensor(...), which it may change."""
    return tensor.clone()


@rewrite("copy_ fill_.Tensor")
def _copy(target: Tensor, source: Any, *_: Any) -> Tensor:
    if not isinstance(source, Tensor):
        return _fill(target, source)
    while source.dim() > target.dim() and source.shape[0] == 1:
        source = source[0]
    return tracer().assign(target, beside(target, source).expand(target.shape))


@rewrite("fill_.Scalar zero_")
def _fill(target: Tensor, number: Any = 0) -> Tensor:
    return tracer().assign(target, torch.full_like(target, number))


@rewrite("detach_")
def _detach_in_place(tensor: Tensor) -> Tensor:
    alias = tracer().alias(tensor)
    alias.value, alias.tracked = tracer().value(tensor.detach()), False
    return tensor


@rewrite("as_strided_")
def _restride(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Any:
    """torch's global pooling does this to axes of size 1, where it moves no element."""
    pairs = zip(tensor.shape, tensor.stride(), strides, strict=False)
    same = offset is None and tuple(shape) == tensor.shape and all(size == 1 or a == b for size, a, b in pairs)
    return tensor if same else NotImplemented


@rewrite("slice_backward")
def _slice_backward(diff: Tensor, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Tensor:
    return diff.new_zeros(shape).slice_scatter(diff, dim, start, end, step)


@rewrite("select_backward")
def _select_backward(diff: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    return diff.new_zeros(shape).select_scatter(diff, dim, index)
