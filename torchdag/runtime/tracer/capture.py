"""Run torch code under the tracer, and give its body."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard
from torch._C._functorch import is_gradtrackingtensor
from torch.utils._python_dispatch import _disable_current_modes

from torchdag import limits
from torchdag.errors import DefinitionError, Error
from torchdag.layers import Shape
from torchdag.runtime.trace.placeholders import Placeholder, as_number, map_numbers
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.refusals import lists_tensor, reads_placeholder
from torchdag.runtime.trace.synonyms import OpenInterpolation
from torchdag.runtime.trace.views import new_view
from torchdag.runtime.tracer import autograd
from torchdag.runtime.tracer.body import Body, Value, make_body
from torchdag.runtime.tracer.places import raising_line, refuse
from torchdag.runtime.tracer.rewrites import REWRITES
from torchdag.runtime.tracer.rewrites.values import numbers
from torchdag.runtime.tracer.tracer import Tracer, current_tracer

_AUTOGRAD = DispatchKeySet(DispatchKey.AutogradFunctionality) | DispatchKeySet(DispatchKey.AutogradOther)
_AUTOGRAD |= DispatchKeySet(DispatchKey.ADInplaceOrView)
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]
_LITERALS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_READS_A_VALUE = (
    "It reads a tensor's value in Python, as a constructor does with a list of tensors, and other runs would have "
    "other values. Compute with tensors, and join them with torch.stack."
)
_REFUSED = {
    Tensor.backward: "Traced code cannot call backward. Return the loss, or use torch.autograd.grad.",
    torch.autograd.backward: "Traced code cannot call backward. Return the loss, or use torch.autograd.grad.",
    Tensor.register_hook: "A hook on a gradient would never run. Change the gradient in a torch.autograd.Function.",
    Tensor.data.__set__: "Assigning to .data cannot be traced. Use copy_ under torch.no_grad().",  # type: ignore[attr-defined]
}


class _AboveTheDispatcher(OpenInterpolation):
    """Catches the calls that never become ops. While it is on, torch's modules also keep off their fused paths."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.requires_grad_ and is_gradtrackingtensor(args[0]):
            refuse("torch.func's derivatives cannot be traced. Use torch.autograd.grad or torch.autograd.functional.")
        if func is torch.autograd.grad:
            return autograd.grad(self._tracer, *args, **kwargs)
        if func == _REQUIRES_GRAD:
            return func(*args) or self._tracer.requires_grad(*args)
        if func in _REFUSED:
            refuse(_REFUSED[func])
        if func in _INDEXING and type(args[1]) is tuple:
            args = args[0], tuple(map(_as_one_index, args[1])), *args[2:]
        if func in _READS or (func in _LITERALS and any(map(lists_tensor, args))):
            args = map_numbers(lambda it: numbers(it, func.__name__) if isinstance(it, Tensor) else it, args)
            with _disable_current_modes():
                return func(*map_numbers(lambda it: it.clone() if isinstance(it, Tensor) else it, args), **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


def _as_one_index(index: Any) -> Any:
    """torch would read the numbers of a list of tensors in Python."""
    tensors = [item for item in index if isinstance(item, Tensor)] if type(index) is list else []
    if not tensors or any(tensor.dim() or tensor.dtype != torch.int64 for tensor in tensors):
        return index
    return torch.stack([torch.as_tensor(item, device=tensors[0].device) for item in index])


@contextmanager
def tracing(
    module_names: Mapping[int, str] | None = None, at_end: Callable[[Tracer], None] = lambda _: None
) -> Iterator[Tracer]:
    tracer = Tracer(REWRITES, module_names)
    token, caches_casts = current_tracer.set(tracer), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # a weight's cast would pass between traces and the code around them
    try:
        with _ExcludeDispatchKeyGuard(_AUTOGRAD), autograd.standing_in(), _AboveTheDispatcher(tracer), tracer:
            yield tracer
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
        current_tracer.reset(token)
        at_end(tracer)


class Blank(NamedTuple):
    """What a tensor is like, without its numbers."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, tensor: Tensor) -> Blank:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)


class Captured(NamedTuple):
    body: Body  # its outputs are the function's, and then the new values of the changed inputs
    changed: list[int]  # the inputs that the function has written into
    constants: dict[Value, Tensor]  # for what the body captures
    blanks: dict[Value, Blank]


def capture(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | Blank],
    module_names: Mapping[int, str] | None = None,
    known: Mapping[int, Tensor] = {},
) -> Captured:
    """Trace a function of tensors, on real ones or on placeholders. Python may look at the `known` inputs' numbers."""
    if (
        not any(type(it) in (Blank, Placeholder) for it in inputs)
        and all(isinstance(it, Tensor) for it in inputs)
        and inputs
    ):
        return _capture(function, inputs, module_names, known)  # type: ignore[arg-type]
    with on_placeholders(inputs) as examples:
        return _capture(function, examples, module_names, known)


@contextmanager
def on_placeholders(models: Sequence[Tensor | Blank]) -> Iterator[list[Tensor]]:
    with _disable_current_modes():  # the calls on examples are of no use to a recording that is under way
        recorder = Recorder()
        blanks = [Blank.like(it) if isinstance(it, Tensor) else it for it in models]
        with recorder.recording():
            yield [recorder.placeholder(new_view(map_numbers(as_number, it.shape), *it[1:])) for it in blanks]


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Gives an error in a user's code its file and line."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if limits.is_out_of_memory(error):
            raise
        if reads_placeholder(error):
            refuse(_READS_A_VALUE, raising_line(error))
        raise DefinitionError(f"{raising_line(error)}: {type(error).__name__}: {error}") from error


def _capture(
    function: Callable[..., Sequence[Tensor]],
    examples: Sequence[Tensor],
    module_names: Mapping[int, str] | None,
    known: Mapping[int, Tensor],
    thawed: frozenset[int] = frozenset(),
) -> Captured:
    with explaining_errors(), torch.enable_grad(), tracing(module_names) as tracer:
        inputs = [tracer.new_value(example) for example in examples]
        tracer.known |= {inputs[index]: tensor for index, tensor in known.items()}
        tracer.changeable.update(inputs)
        tracer.thawed.update(inputs[index] for index in thawed)
        tensors = [tracer.tensor(value) for value in inputs]
        roots = [tracer.alias(tensor) for tensor in tensors]
        outputs = [tracer.value(output) for output in function(*tensors)]

    # `x if x.requires_grad else x.detach().requires_grad_()` would lose a gradient that a net may yet be asked for.
    if cut_off := {inputs.index(value) for value in tracer.cut_off().intersection(inputs)}:
        return _capture(function, examples, module_names, known, thawed | cut_off)

    changed = [index for index, root in enumerate(roots) if root.value is not inputs[index]]
    body = make_body(inputs, tracer.operations, [*outputs, *(roots[index].value for index in changed)])
    for value, (_, root) in tracer.outside.items():
        if root.value is not value:
            refuse(
                "It changes a tensor in place that is neither its own nor a buffer, which later runs would not do. "
                "Register that tensor with register_buffer.",
                tracer.place_of(root.value),
            )
    for value in body.captured:
        if value not in tracer.outside:
            refuse(
                "This is computed in a scan's cell and read after the loop. Have the cell return it in y or state.",
                tracer.place_of(value),
            )
    constants = {value: tracer.outside[value][0] for value in body.captured}
    return Captured(body, changed, constants, {value: Blank.like(it) for value, it in tracer.examples.items()})
