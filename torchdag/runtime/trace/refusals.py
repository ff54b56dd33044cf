"""What recorded code may not do, because a replay would not repeat it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode

from torchdag.errors import RunError
from torchdag.runtime.trace.schemas import aten

NOT_REPLAYABLE = "which a replay would not repeat. Compute it with tensors, or set `replayable = False`."
_ATTENTION_WITHOUT_DROPOUT = "_scaled_dot_product_flash_attention_for_cpu"  # torch tags it as random all the same


@cache
def require_replayable(op: OpOverload) -> None:
    name = op.overloadpacket.__name__
    if op in (aten._conj.default, aten._neg_view.default):
        raise RunError(f"It conjugates a tensor lazily, {NOT_REPLAYABLE}")
    if torch.Tag.data_dependent_output in op.tags:
        raise RunError(f"It reads a tensor's value in Python ({name}), {NOT_REPLAYABLE}")
    if torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor:
        raise RunError(f"It makes a shape that depends on values ({name}), {NOT_REPLAYABLE}")
    if torch.Tag.inplace_view in op.tags:
        raise RunError(f"It changes a tensor's shape or memory in place ({name}), {NOT_REPLAYABLE}")
    if torch.Tag.nondeterministic_seeded in op.tags and name != _ATTENTION_WITHOUT_DROPOUT:
        raise RunError(f"It draws from torch's global generator ({name}). Set `random = True` and use ctx.uniform.")


class HostReadGuard(TorchFunctionMode):
    """Catches the reads that never reach the dispatcher, and indexing by a mask."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr):
            raise RunError(f"It reads a tensor's value in Python ({func.__name__}), {NOT_REPLAYABLE}")
        if func in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor) and any(map(_lists_tensor, args)):
            raise RunError(f"It reads a tensor's value in Python ({func.__name__} of a list), {NOT_REPLAYABLE}")
        if func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            if any(isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8) for index in indices):
                raise RunError(f"It makes a shape that depends on values (indexing by a mask), {NOT_REPLAYABLE}")
        return func(*args, **(kwargs or {}))


def _lists_tensor(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Tensor) or _lists_tensor(item) for item in value)
