"""Ops that are recorded as others, so that rules and passes need to know only one of each kind."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from torchdag.runtime.trace.placeholders import apply
from torchdag.runtime.trace.schemas import aten


def plainest(op: OpOverload, args: Sequence[Any]) -> tuple[OpOverload, Sequence[Any]]:
    if op is aten.lift_fresh.default:
        return aten.clone.default, args  # each run gets its own torch.tensor(...), which it may change
    # A global max pooling. Passing the plane's size as the kernel would tie the plan to it, as torch takes only ints.
    if op is aten.adaptive_max_pool2d.default and args[0].dim() == 4 and set(args[1]) == {1}:
        return aten.max_pool2d_with_indices.default, (args[0], *_one_window(args[0].shape))
    if op is aten.adaptive_max_pool2d_backward.default and args[0].dim() == 4 and args[0].shape[2:] == (1, 1):
        top_diff, bottom, winners = args
        return aten.max_pool2d_with_indices_backward.default, (top_diff, bottom, *_one_window(bottom.shape), winners)
    return op, args


def _one_window(shape: Sequence[int]) -> tuple[Any, ...]:
    """The kernel, stride, pad, dilation and ceil_mode that cover the whole plane."""
    return list(shape[2:]), [1, 1], [0, 0], [1, 1], False


class OpenInterpolation(TorchFunctionMode):
    """Takes `F.interpolate` straight to its kernel. On its own way there, torch reads every size as a plain number."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        top = _interpolate(*args, **kwargs) if func is F.interpolate else None
        return func(*args, **(kwargs or {})) if top is None else top


def _interpolate(
    images: Tensor, *, size: Any, scale_factor: Any, mode: str, align_corners: bool | None, **others: Any
) -> Tensor | None:
    """None leaves all but the usual cases to torch."""
    if images.dim() != 4 or any(others.values()) or (size is None) == (scale_factor is None):
        return None
    plane, scales = ([*it] if isinstance(it, list | tuple) else [it, it] for it in (size, scale_factor))
    if len(scales) != 2 or not all(isinstance(it, int | float) for it in (scales if size is None else plane)):
        return None
    if size is None:
        plane = [_scaled(length, float(scale)) for length, scale in zip(images.shape[2:], scales, strict=True)]
    if mode == "nearest" and align_corners is None:
        return aten.upsample_nearest2d.default(images, plane, *scales)
    if mode in ("bilinear", "bicubic"):
        return getattr(aten, f"upsample_{mode}2d").default(images, plane, bool(align_corners), *scales)
    return None


def _scaled(length: int, scale: float) -> int:
    return length * int(scale) if scale.is_integer() else apply(int, length * scale)
