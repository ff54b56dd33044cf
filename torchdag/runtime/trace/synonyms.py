"""Ops that are recorded as others, so that rules and passes need to know only one of each kind."""

from collections.abc import Sequence
from typing import Any

from torch._ops import OpOverload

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
