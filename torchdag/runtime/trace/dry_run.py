"""The results of a convolution or a max pooling, with torch's shapes and strides but without the work."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torchdag.runtime.trace.schemas import aten

# The arguments that have a batch axis, with the bottom first.
_BATCHED = {
    aten.convolution.default: ("input",),
    aten.convolution_backward.default: ("input", "grad_output"),
    aten.max_pool2d_with_indices.default: ("self",),
    aten.max_pool2d_with_indices_backward.default: ("self", "grad_output", "indices"),
}


def dry_run(op: OpOverload, args: dict[str, Any], *, zeros: bool) -> Any:
    """Has torch check the arguments and find the shapes on a batch of none. None if the call must really be made."""
    if op not in _BATCHED or args.get("transposed"):
        return None
    bottom = args[_BATCHED[op][0]]
    floats = [value for name, value in args.items() if isinstance(value, Tensor) and name != "indices"]
    is_channels_last = _looks_channels_last(bottom) or _looks_channels_last(args.get("weight", bottom))
    if (
        any(tensor.dtype != torch.float32 or not tensor.is_cpu or not tensor.numel() for tensor in floats)
        or any(args[name].shape[:1] != bottom.shape[:1] for name in _BATCHED[op])
        or (is_channels_last and bottom.dim() != 4)  # the layout depends on which kernel torch picks
    ):
        return None
    emptied = {**args, **{name: args[name][:0] for name in _BATCHED[op]}}
    if "bias_sizes" in args:
        emptied["bias_sizes"] = args["weight"].shape[:1]  # on an empty batch, torch aborts without them
    try:
        results = op(**emptied)
    except (RuntimeError, IndexError):
        return None  # the real call's message has the real shapes

    def in_full(result: Tensor | None) -> Tensor | None:
        if result is None:
            return None
        layout = torch.channels_last if is_channels_last and result.dim() == 4 else torch.contiguous_format
        shape = (len(result) or len(bottom), *result.shape[1:])
        tensor = torch.empty(shape, dtype=result.dtype, device=result.device, memory_format=layout)
        return tensor.zero_() if zeros else tensor

    return tuple(map(in_full, results)) if isinstance(results, tuple) else in_full(results)


def _looks_channels_last(tensor: Tensor) -> bool:
    """ATen's `suggest_memory_format`, which Python lacks: the strides grow from the channels to the batch."""
    if tensor.dim() < 3:
        return False
    least = tensor.stride(1)
    for axis in (1, *range(tensor.dim() - 1, 1, -1)):
        if tensor.stride(axis) < least:
            return False
        least = tensor.stride(axis) * tensor.shape[axis]
    return tensor.stride(1) < least <= tensor.stride(0)
