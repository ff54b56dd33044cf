"""A rule is ordinary torch code that computes what a call does. Recording it gives the calls to make instead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag.runtime.trace.blame import blaming
from torchdag.runtime.trace.ir import Call, Origin, View, all_calls, copy_call, map_views
from torchdag.runtime.trace.placeholders import as_size, map_numbers
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.schemas import schema_of

Results = Sequence[Tensor | None]


def expand(call: Call, rule: Callable[..., Results]) -> list[Call]:
    """The rule's calls, then copies of its results into the call's. The rule takes the arguments of the call's op."""
    calls, results = record(rule, arguments(call).values(), call.origin)
    for target, result in zip(call.results, results, strict=True):
        if target and result and 0 not in target.shape:
            calls.append(copy_call(target, result, call.origin))
    return calls


def record(function: Callable[..., Any], args: Iterable[Any], origin: Origin) -> tuple[list[Call], Any]:
    """The calls that the function makes when it gets tensors for the views in `args`, and its result as views."""
    recorder = Recorder()
    recorder.origin = origin
    with blaming(origin):
        tensors = [map_numbers(as_size, map_views(recorder.placeholder, value)) for value in args]
        with recorder.recording():
            result = function(*tensors)
    return list(all_calls(recorder.trace.calls)), map_views(recorder.view, result, Tensor)


def arguments(call: Call) -> dict[str, Any]:
    """All of the call's arguments in the schema's order, with those that it leaves at their defaults."""
    return {arg.name: call.args.get(arg.name, arg.default_value) for arg in schema_of(call.op).arguments}


def suits_kernels(views: Iterable[View]) -> bool:
    """Our kernels take float32 on the CPU, and nothing empty."""
    return all(
        view.dtype == torch.float32 and view.buffer.device.type == "cpu" and 0 not in view.shape for view in views
    )
