"""What recorded code may not do, because a replay would not repeat it."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from torchdag.errors import RunError
from torchdag.runtime.trace.schemas import aten, describe_op

NOT_REPLAYABLE = "which a replay would not repeat. Compute it with tensors, or set `replayable = False`."
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr)


def require_replayable(op: OpOverload, args: Mapping[str, Any]) -> None:
    _require_fixed_results(op)
    if _may_draw(op):
        args = {**describe_op(op).defaults, **args}
        if not any(args.get(switch) == 0 for switch in ("dropout_p", "train", "training")):
            name = op.overloadpacket.__name__
            raise RunError(f"It draws from torch's generator ({name}). Set `random = True` and use ctx.uniform.")


@cache
def _may_draw(op: OpOverload) -> bool:
    """torch tags attention as random even where its dropout is off."""
    return torch.Tag.nondeterministic_seeded in op.tags


@cache
def _require_fixed_results(op: OpOverload) -> None:
    name = op.overloadpacket.__name__
    if op in (aten._conj.default, aten._neg_view.default):
        raise RunError(f"It conjugates a tensor lazily, {NOT_REPLAYABLE}")
    if torch.Tag.data_dependent_output in op.tags:
        raise RunError(f"It reads a tensor's value in Python ({name}), {NOT_REPLAYABLE}")
    if torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor:
        raise RunError(f"It makes a shape that depends on values ({name}), {NOT_REPLAYABLE}")
    if torch.Tag.inplace_view in op.tags:
        raise RunError(f"It changes a tensor's shape or memory in place ({name}), {NOT_REPLAYABLE}")


class HostReadGuard(TorchFunctionMode):
    """Some of torch's functions read values without the dispatcher. They get only placeholders, so they all fail.

    The checks by name only give better messages for the usual ones.
    """

    def __init__(self, without_values: Callable[[Tensor], Tensor]) -> None:
        self._without_values = without_values

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func in _READS:
            raise RunError(f"It reads a tensor's value in Python ({name}), {NOT_REPLAYABLE}")
        if func in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor) and any(map(lists_tensor, args)):
            raise RunError(f"It reads a tensor's value in Python ({name} of a list), {NOT_REPLAYABLE}")
        if func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            if any(isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8) for index in indices):
                raise RunError(f"It makes a shape that depends on values (indexing by a mask), {NOT_REPLAYABLE}")
        # An attribute, the storage, or a change in place concerns the very tensor.
        if name in ("__get__", "__set__", "untyped_storage") or (name.endswith("_") and not name.endswith("__")):
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Tensor, self._without_values, (args, kwargs or {}))
        return func(*args, **kwargs)


def reads_placeholder(error: Exception) -> bool:
    """Whether torch has failed because it went for the numbers of a tensor that has none."""
    return "data is not allocated" in str(error) or "Cannot access data pointer" in str(error)


def lists_tensor(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Tensor) or lists_tensor(item) for item in value)
