"""Backward rules of products, convolutions, poolings, norms and losses."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag.layers import Shape
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.gradients.table import RULES, Deferred, Rule, joint_rule, rule

# Products


def _product(left: Tensor, right: Tensor) -> Deferred:
    def add_to(total: Tensor) -> None:
        if total.stride(1) == 1:
            total.addmm_(left, right)
        else:  # the total is a weight's diff, transposed
            total.t().addmm_(right.t(), left.t())

    return Deferred(lambda: left.mm(right), add_to)


def _scaled(diff: Tensor, factor: float) -> Tensor:
    return diff if factor == 1 else diff * factor


def _batched_product(left: Tensor, right: Tensor) -> Tensor:
    """With nothing to sum over it is element-wise, and so fuses."""
    return left * right if left.shape[2] == 1 else left.bmm(right)


def _distances(diff: Tensor, points: Tensor, others: Tensor, order: float, distances: Tensor) -> Tensor:
    return aten._cdist_backward(diff.contiguous(), points, others, order, distances.contiguous())  # noqa: SLF001


rule("mm", self=lambda diff, mat2: _product(diff, mat2.t()), mat2=lambda diff, self: _product(self.t(), diff))
rule(
    "addmm",
    self=lambda diff, beta: _scaled(diff, beta),
    mat1=lambda diff, mat2, alpha: _product(_scaled(diff, alpha), mat2.t()),
    mat2=lambda diff, mat1, alpha: _product(mat1.t(), _scaled(diff, alpha)),
)
rule(
    "bmm",
    self=lambda diff, mat2: _batched_product(diff, mat2.mT),
    mat2=lambda diff, self: _batched_product(self.mT, diff),
)
rule(
    "baddbmm",
    self=lambda diff, beta: _scaled(diff, beta),
    batch1=lambda diff, batch2, alpha: _scaled(diff, alpha).bmm(batch2.mT),
    batch2=lambda diff, batch1, alpha: batch1.mT.bmm(_scaled(diff, alpha)),
)
rule("mv", self=lambda diff, vec: diff.unsqueeze(1) * vec, vec=lambda diff, self: self.t().mv(diff))
rule("dot", self=lambda diff, tensor: diff * tensor, tensor=lambda diff, self: diff * self)
rule("_linalg_slogdet", A=lambda diff1, A: diff1[..., None, None] * torch.linalg.inv_ex(A).inverse.mT)
rule("linalg_inv_ex", A=lambda diff, out: -out.mT @ diff @ out.mT)
rule(
    "_cdist_forward",
    x1=lambda diff, x1, x2, p, out: _distances(diff, x1, x2, p, out),
    x2=lambda diff, x1, x2, p, out: _distances(diff.mT, x2, x1, p, out.mT),
)
rule(
    "linalg_cross",
    self=lambda diff, other, dim: torch.linalg.cross(other.expand(diff.shape), diff, dim=dim),
    other=lambda diff, self, dim: torch.linalg.cross(diff, self.expand(diff.shape), dim=dim),
)

# Windows. ATen's backward kernels take some tensors for their shape alone.


def _convolution(
    diff: Tensor,
    input: Tensor,
    weight: Tensor,
    bias_shape: Shape | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: int,
    wanted: list[bool],
) -> Any:
    window = stride, padding, dilation, transposed, output_padding, groups
    return aten.convolution_backward(diff, input, weight, bias_shape, *window, wanted)


def _passing_on(name: str, backward: str, *parameters: str) -> None:
    """A rule that passes these to one of ATen's kernels. "like_self" is a tensor of that argument's shape."""
    kernel = getattr(aten, backward).default

    def function(diff: Tensor, *args: Any) -> Tensor:
        like = [diff.new_empty(arg) if it == "like_self" else arg for it, arg in zip(parameters, args, strict=True)]
        return kernel(diff, *like)

    reads = ["diff", *("self_shape" if it == "like_self" else it for it in parameters)]
    RULES[getattr(aten, name).default] = {"self": Rule(["self"], function, parameters=reads)}


joint_rule("convolution", "input weight bias", _convolution)
_WINDOW = "kernel_size", "stride", "padding"
for _axes in (2, 3):
    _pool, _average = f"max_pool{_axes}d_with_indices", f"avg_pool{_axes}d"
    _passing_on(_pool, f"{_pool}_backward", "like_self", *_WINDOW, "dilation", "ceil_mode", "out1")
    _passing_on(
        _average, f"{_average}_backward", "like_self", *_WINDOW, "ceil_mode", "count_include_pad", "divisor_override"
    )
    _passing_on(f"adaptive_max_pool{_axes}d", f"adaptive_max_pool{_axes}d_backward", "like_self", "out1")
    _passing_on(f"_adaptive_avg_pool{_axes}d", f"_adaptive_avg_pool{_axes}d_backward", "like_self")
for _axes, _linear, _scales in (
    (1, ["linear1d"], ["scales"]),
    (2, ["bilinear2d", "bicubic2d"], ["scales_h", "scales_w"]),
    (3, ["trilinear3d"], ["scales_d", "scales_h", "scales_w"]),
):
    for _name in (f"upsample_nearest{_axes}d", f"_upsample_nearest_exact{_axes}d"):
        _passing_on(_name, f"{_name}_backward", "output_size", "self_shape", *_scales)
    for _name in (f"upsample_{kind}" for kind in _linear):
        _passing_on(_name, f"{_name}_backward", "output_size", "self_shape", "align_corners", *_scales)
for _name in ("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"):
    _passing_on(_name, f"{_name}_backward", "output_size", "self_shape", "align_corners", "scales_h", "scales_w")
rule(
    "im2col",
    self=lambda diff, self_shape, kernel_size, dilation, padding, stride: aten.col2im(
        diff, self_shape[-2:], kernel_size, dilation, padding, stride
    ),
)
rule(
    "col2im",
    self=lambda diff, kernel_size, dilation, padding, stride: aten.im2col(diff, kernel_size, dilation, padding, stride),
)


def _grid_sampler(name: str) -> None:
    kernel = getattr(aten, f"{name}_backward")
    joint_rule(
        name,
        "input grid",
        lambda diff, input, grid, interpolation_mode, padding_mode, align_corners: kernel(
            diff, input, grid, interpolation_mode, padding_mode, align_corners, [True, True]
        ),
    )


_grid_sampler("grid_sampler_2d")
_grid_sampler("grid_sampler_3d")

# Norms


def _batch_norm(
    diff: Tensor,
    input: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    out1: Tensor,
    out2: Tensor,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Any:
    if training:
        return aten.native_batch_norm_backward(diff, input, weight, None, None, out1, out2, True, eps, wanted)
    assert running_mean is not None and running_var is not None
    shape, axes = (-1, *[1] * (diff.dim() - 2)), [0, *range(2, diff.dim())]
    inverse_std = (running_var + eps).rsqrt()
    gain = inverse_std if weight is None else inverse_std * weight
    centred = input - running_mean.reshape(shape)
    return diff * gain.reshape(shape), (diff * centred).sum(axes) * inverse_std, diff.sum(axes)


def _group_norm(
    diff: Tensor,
    input: Tensor,
    weight: Any,
    out1: Tensor,
    out2: Tensor,
    N: int,
    C: int,
    HxW: int,
    group: int,
    given_diffs: Sequence[Tensor | None],
    wanted: list[bool],
) -> Any:
    """Unlike the other norms' statistics, these pass gradients on."""
    to_input, *to_params = aten.native_group_norm_backward(
        diff.contiguous(), input.contiguous(), out1, out2, weight, N, C, HxW, group, wanted
    )
    if wanted[0] and any(it is not None for it in given_diffs[1:]):
        of_mean, of_inverse_std = (0 if it is None else it[..., None] for it in given_diffs[1:])
        centred = input.reshape(N, group, C // group * HxW) - out1[..., None]
        spread = (of_mean - of_inverse_std * out2[..., None] ** 3 * centred) / centred.shape[2]
        to_input = to_input + spread.reshape(input.shape)
    return to_input, *to_params


joint_rule("native_batch_norm", "input weight bias", _batch_norm)
rule("native_batch_norm", running_mean=None, running_var=None)
joint_rule("native_group_norm", "input weight bias", _group_norm)
joint_rule(
    "native_layer_norm",
    "input weight bias",
    lambda diff, input, normalized_shape, out1, out2, weight, bias, wanted: aten.native_layer_norm_backward(
        diff, input, normalized_shape, out1, out2, weight, bias, wanted
    ),
)

# Losses


def _likelihood(name: str) -> None:
    kernel = getattr(aten, f"{name}_backward")

    def function(
        diff: Tensor, self_shape: Shape, target: Tensor, weight: Any, reduction: int, ignore_index: int, out1: Tensor
    ) -> Tensor:
        return kernel(diff, diff.new_empty(self_shape), target, weight, reduction, ignore_index, out1)

    rule(f"{name}_forward", self=function, target=None, weight=None)


def _of_terms(diff: Tensor, shape: Sequence[int], weight: Tensor | None, reduction: int) -> Tensor:
    """The diff of each of a loss's terms."""
    diff = diff / math.prod(shape) if reduction == 1 else diff
    return diff if weight is None else diff * weight


_likelihood("nll_loss")
_likelihood("nll_loss2d")
rule(
    "binary_cross_entropy",
    weight=None,
    self=lambda diff, self, target, weight, reduction: aten.binary_cross_entropy_backward(
        diff, self, target, weight, reduction
    ),
    target=lambda diff, self, weight, reduction: _of_terms(diff, self.shape, weight, reduction) * -self.logit(),
)
