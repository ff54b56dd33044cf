"""Rules for the ops that make a tensor from sizes, or like another one."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torchdag.runtime.trace.ir import View
from torchdag.runtime.trace.rules.table import (
    Shape,
    channels_last_order,
    elementwise_order,
    new_result,
    rule,
)
from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.trace.sizes import assumptions

EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
FILLED_BY = {"full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "scalar_tensor": "s"}
FACTORIES = {*EMPTY, *FILLED, *FILLED_BY}  # they read no tensor's values
COPIES = {"clone", "_to_copy", "lift_fresh_copy"}


def _target(like: View | None, dtype: Any, device: Any) -> Tensor:
    """An empty tensor of the dtype and device that a factory is asked for."""
    if like is not None:
        dtype, device = dtype or like.dtype, device or like.buffer.device
    return torch.empty(0, dtype=dtype, device=device)


def _in_format(shape: Shape, target: Any, memory_format: Any, like: View | None = None) -> View | None:
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        fits = len(shape) == (4 if memory_format is torch.channels_last else 5)
        return new_result(shape, target, channels_last_order(len(shape))) if fits else None
    if like is None or memory_format is torch.contiguous_format:
        return new_result(shape, target)
    return new_result(shape, target, elementwise_order(shape, [like]))


def factory(op: OpOverload, args: dict[str, Any]) -> View | None:
    """The result of `empty`, `zeros`, `full`, `clone` and their kin, which differ only in the arguments they have."""
    like, dtype = args.get("self"), args.get("dtype")
    if args.get("layout") not in (None, torch.strided) or args.get("pin_memory"):
        return None
    if dtype is None and op is aten.full.default:
        dtype = torch.full((), assumptions().value(args["fill_value"]), device="cpu").dtype
    target = _target(like, dtype, args.get("device"))
    if "size" not in args:
        return _in_format(() if like is None else like.shape, target, args.get("memory_format"), like)
    view = _in_format(args["size"], target, args.get("memory_format"))
    if view is None or "stride" not in args:
        return view
    view = view._replace(strides=tuple(args["stride"]))
    if len(view.strides) != len(view.shape) or any(stride < 0 for stride in view.strides):
        return None
    if 0 not in view.shape:
        last = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
        view.buffer.size = (last + 1) * view.dtype.itemsize
    return view


@rule("arange arange.start arange.start_step")
def _arange(op: OpOverload, *args: Any) -> View | None:
    *numbers, dtype, _, device, _ = args
    start, end, step = [0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3]
    if any(type(assumptions().value(number)) is not int for number in numbers) or not step:
        return None
    return new_result([-((start - end) // step)], _target(None, dtype or torch.int64, device))


@rule("eye eye.m")
def _eye(op: OpOverload, *args: Any) -> View:
    *sizes, dtype, _, device, _ = args
    return new_result([sizes[0], sizes[-1]], _target(None, dtype, device))
