"""Backward rules of the ops that move elements: views, joins, padding and indexing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag.layers import Shape
from torchdag.layers.tensors import wide_dtype, widened
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.aliases import inverse_order
from torchdag.runtime.tracer.gradients.table import Deferred, rule

# Views


def _slice(diff: Tensor, self_shape: Shape, dim: int, start: Any, end: Any, step: int) -> Tensor:
    if diff.shape == self_shape:
        return diff
    return diff.new_zeros(self_shape).slice_scatter(diff, dim, start, end, step)


rule("reshape squeeze squeeze.dim squeeze.dims unsqueeze", self=lambda diff, self_shape: diff.reshape(self_shape))
rule("expand", self=lambda diff: diff)
rule("permute", self=lambda diff, dims: diff.permute(inverse_order(dims)))
rule("slice.Tensor", self=_slice)
rule(
    "select.int", self=lambda diff, self_shape, dim, index: diff.new_zeros(self_shape).select_scatter(diff, dim, index)
)
rule(
    "diagonal",
    self=lambda diff, self_shape, offset, dim1, dim2: diff.new_zeros(self_shape).diagonal_scatter(
        diff, offset, dim1, dim2
    ),
)
rule(
    "unfold",
    self=lambda diff, self_shape, dimension, size, step: aten.unfold_backward(diff, self_shape, dimension, size, step),
)
rule("split_with_sizes", self=lambda diffs, dim: torch.cat(diffs, dim))
rule("unbind.int", self=lambda diffs, dim: torch.stack(diffs, dim))

# Writes through views

rule(
    "slice_scatter",
    self=lambda diff, src_shape, dim, start, end, step: diff.slice_scatter(
        diff.new_zeros(src_shape), dim, start, end, step
    ),
    src=lambda diff, dim, start, end, step: aten.slice(diff, dim, start, end, step),
)
rule(
    "select_scatter",
    self=lambda diff, src_shape, dim, index: diff.select_scatter(diff.new_zeros(src_shape), dim, index),
    src=lambda diff, dim, index: diff.select(dim, index),
)
rule(
    "diagonal_scatter",
    self=lambda diff, src_shape, offset, dim1, dim2: diff.diagonal_scatter(
        diff.new_zeros(src_shape), offset, dim1, dim2
    ),
    src=lambda diff, offset, dim1, dim2: diff.diagonal(offset, dim1, dim2),
)

# Joins and copies


def _cat(diff: Tensor, tensors_shape: Sequence[Shape], dim: int) -> list[Tensor | None]:
    """cat skips a tensor of shape (0,), whatever the others have."""
    fits = [len(shape) == diff.dim() for shape in tensors_shape]
    sizes = [shape[dim] if fit else 0 for shape, fit in zip(tensors_shape, fits, strict=True)]
    return [part if fit else None for part, fit in zip(diff.split_with_sizes(sizes, dim), fits, strict=True)]


def _repeat(diff: Tensor, self_shape: Shape, repeats: Sequence[int]) -> Tensor:
    shape = [1] * (len(repeats) - len(self_shape)) + list(self_shape)
    pairs = [size for pair in zip(repeats, shape, strict=True) for size in pair]
    return diff.reshape(pairs).sum([*range(0, len(pairs), 2)]).reshape(self_shape)


rule("cat", tensors=_cat)
rule("stack", tensors=lambda diff, dim: diff.unbind(dim))
rule("repeat", self=_repeat)
rule("flip", self=lambda diff, dims: diff.flip(dims))
rule("rot90", self=lambda diff, k, dims: diff.rot90(-k, dims))
rule("roll", self=lambda diff, shifts, dims: diff.roll([-shift for shift in shifts], dims))
rule("tril", self=lambda diff, diagonal: diff.tril(diagonal))
rule("triu", self=lambda diff, diagonal: diff.triu(diagonal))
rule("diag_embed", self=lambda diff, offset, dim1, dim2: diff.diagonal(offset, dim1, dim2))
rule("pixel_shuffle", self=lambda diff, upscale_factor: torch.pixel_unshuffle(diff, upscale_factor))
rule("pixel_unshuffle", self=lambda diff, downscale_factor: torch.pixel_shuffle(diff, downscale_factor))
rule("constant_pad_nd", self=lambda diff, pad: torch.constant_pad_nd(diff, [-amount for amount in pad]))


def _edge_padding(name: str) -> None:
    backward = getattr(aten, f"{name}_backward")
    rule(name, self=lambda diff, self_shape, padding: backward(diff, diff.new_empty(self_shape), padding))


for _axes in (1, 2, 3):
    _edge_padding(f"reflection_pad{_axes}d")
    _edge_padding(f"replication_pad{_axes}d")

# Indexing


def _wide_zeros(diff: Tensor, shape: Shape) -> Tensor:
    """An index may come up more often than a half type can count."""
    return diff.new_zeros(shape, dtype=wide_dtype(diff.dtype))


def _added_rows(diff: Tensor, self_shape: Shape, dim: int, index: Tensor) -> Deferred:
    return Deferred(
        lambda: _wide_zeros(diff, self_shape).index_add(dim, index, widened(diff)),
        lambda total: total.index_add_(dim, index, diff),
    )


def _scattered(diff: Tensor, src_shape: Shape, dim: int, index: Tensor) -> Tensor:
    """The source may be larger than the index."""
    if index.numel() == 0:
        return diff.new_zeros(src_shape)
    used = diff.gather(dim, index)
    if used.dim() != len(src_shape) or used.shape == src_shape:
        return used.reshape(src_shape)
    extra = [(0, whole - size) for whole, size in zip(src_shape, used.shape, strict=True)]
    return torch.constant_pad_nd(used, [amount for pair in reversed(extra) for amount in pair])


def _not_overwritten(diff: Tensor, indices: Sequence[Any], accumulate: bool) -> Tensor:
    return diff if accumulate else aten.index_put(diff, indices, diff.new_zeros(()))


def _indexed(diff: Tensor, indices: Sequence[Any], values_shape: Shape) -> Tensor:
    picked = aten.index(diff, indices)
    return picked.reshape(*[1] * (len(values_shape) - picked.dim()), *picked.shape) if picked.dim() else picked


rule("index_select", index=None, self=_added_rows)
rule(
    "gather",
    index=None,
    self=lambda diff, self_shape, dim, index: _wide_zeros(diff, self_shape).scatter_add(dim, index, widened(diff)),
)
rule(
    "index.Tensor",
    indices=None,
    self=lambda diff, self_shape, indices: aten.index_put(_wide_zeros(diff, self_shape), indices, widened(diff), True),
)
rule(
    "take",
    index=None,
    self=lambda diff, self_shape, index: _wide_zeros(diff, self_shape).put(index, widened(diff), True),
)
rule("index_put", indices=None, self=_not_overwritten, values=_indexed)
rule("scatter.src scatter.value", index=None, self=lambda diff, dim, index: diff.scatter(dim, index, 0), src=_scattered)
rule("scatter_add", index=None, self=lambda diff: diff, src=_scattered)
rule(
    "index_add",
    index=None,
    self=lambda diff: diff,
    source=lambda diff, dim, index, alpha: diff.index_select(dim, index) * alpha,
)
rule(
    "index_copy index_fill.int_Scalar",
    index=None,
    self=lambda diff, dim, index: diff.index_fill(dim, index, 0),
    source=lambda diff, dim, index: diff.index_select(dim, index),
)
