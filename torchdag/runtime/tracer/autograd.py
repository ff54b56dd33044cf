"""What traced code asks of autograd, answered without it: a Function's written backward, and `torch.autograd.grad`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.nn.modules._functions import BackwardHookFunction

from torchdag.runtime.tracer.backward import Backward
from torchdag.runtime.tracer.body import CUSTOM, SCAN, Value, as_results, make_body, values_in
from torchdag.runtime.tracer.flow import find_active
from torchdag.runtime.tracer.places import is_users, refuse
from torchdag.runtime.tracer.tracer import Tracer, current_tracer

_lock, _tracers = threading.Lock(), 0
_torchs_is_compiling = torch.compiler.is_compiling


@contextmanager
def standing_in() -> Iterator[None]:
    """No mode hears of `Function.apply` or `is_compiling`. So while any thread traces, ours stand in for them."""
    global _tracers
    with _lock:
        _tracers += 1
        _SingleLevelFunction.apply = classmethod(_apply)  # type: ignore[attr-defined]
        torch.compiler.is_compiling = _is_compiling
    try:
        yield
    finally:
        with _lock:
            _tracers -= 1
            if not _tracers:
                del _SingleLevelFunction.apply  # type: ignore[attr-defined]
                torch.compiler.is_compiling = _torchs_is_compiling


def _is_compiling() -> bool:
    """Libraries ask this before a shortcut that reads a tensor's value, such as dropping a mask of all ones."""
    return _torchs_is_compiling() or (current_tracer.get() is not None and is_users(sys._getframe(1)))  # noqa: SLF001


class _Context(FunctionCtx):
    """What a Function's forward and backward get as `ctx`."""

    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    needs_input_grad: tuple[bool, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if (tracer := current_tracer.get()) is None:
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)
    if function is BackwardHookFunction:
        refuse("A module's backward hook would never run. Remove it, or change the gradient in an autograd.Function.")
    ctx, tracked = _Context(), torch.is_grad_enabled()
    ctx.needs_input_grad = tuple(tracked and isinstance(arg, Tensor) and arg.is_floating_point() for arg in args)
    inputs = tuple(tracer.value(arg) for arg, needs in zip(args, ctx.needs_input_grad, strict=True) if needs)
    with torch.no_grad():
        if function.setup_context is _SingleLevelFunction.setup_context:
            returned = function.forward(ctx, *args, **kwargs)
        else:
            returned = function.forward(*args, **kwargs)
            function.setup_context(ctx, args, returned)
    if ctx.dirty_tensors:
        refuse(f"{function.__name__} changes its input in place. Have its forward return a new tensor.")
    if not inputs:
        return returned

    outputs = as_results(returned) if isinstance(returned, tuple) else [returned]
    tensors = [it for it in outputs if isinstance(it, Tensor)]
    computed = tuple(map(tracer.value, tensors))
    results = [tracer.new_value(tracer.examples[value]) for value in computed]
    attached = {id(it): tracer.tensor(result) for it, result in zip(tensors, results, strict=True)}
    given = {id(arg) for arg in args}
    ctx.to_save = tuple(it if id(it) in given else attached.get(id(it), it) for it in ctx.to_save)

    with tracer.inner_body() as operations:
        diffs = [tracer.new_value(tracer.examples[value]) for value in computed]
        by_output = {id(it): tracer.tensor(diff) for it, diff in zip(tensors, diffs, strict=True)}
        gradients = function.backward(ctx, *(by_output.get(id(it)) for it in outputs))
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        if len(gradients) < len(args):
            refuse(f"{function.__name__}.backward gives {len(gradients)} gradient(s) for {len(args)} argument(s).")
        wanted = [it for it, needs in zip(gradients, ctx.needs_input_grad, strict=False) if needs]
        backward = make_body(diffs, operations, [None if it is None else tracer.value(it) for it in wanted])
    tracer.append(CUSTOM, (inputs, computed, backward), results, True)

    for tensor in ctx.non_differentiable:
        attached[id(tensor)] = attached[id(tensor)].detach()
    outputs = [attached.get(id(it), it) for it in outputs]
    return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


class _Tensors(Mapping[Value, Tensor]):
    """Every value so far, as a tensor for rules that are traced."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __getitem__(self, value: Value) -> Tensor:
        return self._tracer.tensor(value)

    def __iter__(self) -> Iterator[Value]:
        return iter(self._tracer.examples)

    def __len__(self) -> int:
        return len(self._tracer.examples)


def grad(
    tracer: Tracer,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Any = None,
    create_graph: bool = False,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`. It runs our backward rules under the tracer, so their ops become a part of the body."""
    if is_grads_batched:
        refuse("torch.autograd.grad cannot be traced with is_grads_batched. Call it once for each gradient.")
    if any(map(is_functorch_wrapped_tensor, (*outputs, *inputs))):
        refuse("torch.autograd.grad cannot be traced inside torch.vmap. Take it of the sum over the batch.")
    ends, roots = [*map(tracer.value, outputs)], [*map(tracer.value, inputs)]
    seeds = as_results(grad_outputs) or [None] * len(outputs)
    if any(seed is None and output.numel() != 1 for seed, output in zip(seeds, outputs, strict=True)):
        refuse("torch.autograd.grad needs grad_outputs for an output that has more than one element.")
    seeds = [torch.ones_like(output) if seed is None else seed for seed, output in zip(seeds, outputs, strict=True)]
    operations = list(tracer.operations)
    active = find_active(operations, roots, ends)
    if any(operation.op is SCAN and not active.isdisjoint(operation.results) for operation in operations):
        refuse("torch.autograd.grad cannot be traced through a loop. Take the derivative inside the cell.")
    made = {result for operation in operations for result in operation.results}
    around = [value for value in values_in(operation.args for operation in operations) if value not in made]
    if any(tracer.depends_on(value, roots) for value in dict.fromkeys(around) if value not in roots):
        refuse("Inside a cell, torch.autograd.grad cannot go back through what was computed before the loop.")

    shapes = {value: tuple(example.shape) for value, example in tracer.examples.items()}
    backward = Backward(
        active, _Tensors(tracer), shapes, outputs[0].device, split=lambda parts: reduce(torch.add, parts)
    )
    with torch.set_grad_enabled(create_graph):
        backward.run(operations, zip(ends, seeds, strict=True))
        diffs = [backward.diff(value) for value in roots]
        if materialize_grads:
            return tuple(map(backward.or_zeros, roots, diffs))
    if not allow_unused and any(diff is None for diff in diffs):
        refuse("torch.autograd.grad was asked for an input that the outputs do not depend on. Set allow_unused=True.")
    return tuple(diffs)
