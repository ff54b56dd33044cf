"""ATen's backward kernels as simpler ops. Traced code calls them by `torch.autograd.grad`, and a loss that holds the
result needs their derivatives in turn.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.views import per_axis
from torchdag.runtime.tracer.rewrites.table import rewrite


@rewrite("convolution_backward")
def _convolution_backward(diff: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    """The input's diff is the opposite convolution of the result's."""
    *window, transposed, _, groups, wanted = options
    if any(wanted[1:]):
        return NotImplemented
    stride, padding, dilation = (per_axis(values, x.dim() - 2) for values in window)
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    unread = [
        0 if transposed else (size + 2 * pad - gap * (taps - 1) - 1) % step for size, taps, step, pad, gap in axes
    ]
    result = aten.convolution(diff, weight, None, stride, padding, dilation, not transposed, unread, groups)
    return result[(..., *(slice(size) for size in x.shape[2:]))], None, None


def _through_norm(diff: Tensor, x: Tensor, inverse_std: Tensor, axes: list[int]) -> Tensor:
    """The diff of x, given that of x standardised over the axes. The statistics are taken anew, to depend on x."""
    centred = x - x.mean(axes, keepdim=True)
    variance = (centred * centred).mean(axes, keepdim=True)
    inverse_std = (inverse_std.detach() ** -2 + (variance - variance.detach())).rsqrt()  # the kernels get no eps
    standard = centred * inverse_std
    return inverse_std * (diff - diff.mean(axes, keepdim=True) - standard * (diff * standard).mean(axes, keepdim=True))


def _by_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.dim() - 2))


@rewrite("native_layer_norm_backward")
def _layer_norm_backward(diff: Tensor, x: Tensor, features: Sequence[int], *rest: Any) -> Any:
    _, inverse_std, gain, _, wanted = rest
    if any(wanted[1:]):
        return NotImplemented
    return _through_norm(diff if gain is None else diff * gain, x, inverse_std, [*range(-len(features), 0)]), None, None


@rewrite("native_batch_norm_backward")
def _batch_norm_backward(diff: Tensor, x: Tensor, gain: Tensor | None, *rest: Any) -> Any:
    *_, inverse_std, training, _, wanted = rest
    if any(wanted[1:]) or not training:
        return NotImplemented
    diff = diff if gain is None else diff * _by_channel(gain, x)
    return _through_norm(diff, x, _by_channel(inverse_std, x), [0, *range(2, x.dim())]), None, None


@rewrite("native_group_norm_backward")
def _group_norm_backward(diff: Tensor, x: Tensor, _: Tensor, inverse_std: Tensor, gain: Any, *rest: Any) -> Any:
    if any(rest[-1][1:]):
        return NotImplemented
    diff, grouped = diff if gain is None else diff * _by_channel(gain, x), (*inverse_std.shape, -1)
    result = _through_norm(diff.reshape(grouped), x.reshape(grouped), inverse_std.unsqueeze(2), [2])
    return result.reshape(x.shape), None, None
