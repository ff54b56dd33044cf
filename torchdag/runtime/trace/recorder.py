"""Record the ATen calls that ordinary torch code makes, by running it once under a dispatch mode.

The code gets placeholders, and rules tell the shapes of its results, so recording computes nothing and has no effect.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from torchdag.dense import check_memory, extent
from torchdag.errors import RunError
from torchdag.runtime.trace.host import HOST, as_outside, find_handle
from torchdag.runtime.trace.ir import NO_ORIGIN, Buffer, Call, Origin, Trace, View, copy_call
from torchdag.runtime.trace.known_values import KnownValues, kept_value
from torchdag.runtime.trace.placeholders import OUTLIVED, Placeholder, as_number, map_numbers
from torchdag.runtime.trace.refusals import NOT_REPLAYABLE, HostReadGuard, require_replayable
from torchdag.runtime.trace.rules import find_results
from torchdag.runtime.trace.rules.arithmetic import fits_in_place
from torchdag.runtime.trace.rules.factories import COPIES, EMPTY, FILLED, FILLED_BY
from torchdag.runtime.trace.rules.trial import trial_run, view_of
from torchdag.runtime.trace.schemas import aten, describe_op, schema_of, written_arguments
from torchdag.runtime.trace.sizes import assumptions
from torchdag.runtime.trace.synonyms import OpenInterpolation, plainest

_IN_PLACE_VIEWS = {
    getattr(getattr(aten, f"{name}_"), overload): getattr(getattr(aten, name), overload)
    for name in ("t", "transpose", "squeeze", "unsqueeze")
    for overload in set(getattr(aten, f"{name}_").overloads()) & set(getattr(aten, name).overloads())
} | {aten.transpose_.default: aten.transpose.int}
# Each is recorded as a copy and a write through this view. ATen's own kernels copy their argument's whole storage,
# which in a replay is an arena.
_SCATTERS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
_current: ContextVar[Recorder] = ContextVar("recorder")


class Recorder(TorchDispatchMode):
    """Writes the calls into a trace. A view op leaves no call: it only says where a later call reads or writes."""

    origin: Origin = NO_ORIGIN  # of the calls that are being recorded

    def __init__(self, *, is_rehearsal: bool = False) -> None:
        super().__init__()
        self.trace = Trace()
        self.made: list[Buffer] = []
        self._assumptions = assumptions()
        self._token = object()  # marks its placeholders, which must not keep it alive
        self._real: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        self._constants: dict[Buffer, Tensor] = {}
        self._read_only: set[Buffer] = set()
        self._is_rehearsal = is_rehearsal
        self._known_values = KnownValues()

    @staticmethod
    def current() -> Recorder:
        return _current.get()

    @staticmethod
    def is_on() -> bool:
        return _current.get(None) is not None

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self:
                yield
        finally:
            _current.reset(token)
            self._known_values.outlive_recording()

    @contextmanager
    def guarding(self, inputs: Iterable[Tensor | None]) -> Iterator[None]:
        """Hold a user's layer to the rules. That slows recording, so built-in layers rely on their tests."""
        buffers = {self.view(tensor).buffer for tensor in inputs if tensor is not None}
        guarded, made_before = buffers - self._read_only, len(self.made)
        self._read_only |= guarded
        with as_outside(), HostReadGuard(self._without_values), OpenInterpolation():
            yield
        self._read_only -= guarded
        for buffer in (*buffers, *self.made[made_before:]):
            buffer.exposed = True

    def _without_values(self, tensor: Tensor) -> Tensor:
        """A placeholder for a tensor from outside the recording."""
        tensor = kept_value(tensor)
        if type(tensor) not in (Tensor, nn.Parameter) or is_functorch_wrapped_tensor(tensor):
            return tensor
        if tensor.requires_grad and torch.is_grad_enabled():
            raise RunError(f"It has autograd follow a tensor from outside the call, {NOT_REPLAYABLE}")
        placeholder = self.placeholder(self.view(tensor))
        if self._is_rehearsal:
            self._known_values.add(placeholder, tensor)
        return placeholder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports dynamo, which takes a second

    def placeholder(self, view: View) -> Tensor:
        return Placeholder(view, self._token)

    def give(self, view: View) -> Tensor:
        """A placeholder for a tensor that each run will pass. The view has a device in the place of its buffer."""
        buffer = Buffer(extent(view.shape, view.strides) * view.dtype.itemsize, view.buffer, given=True)
        self.trace.given.append(buffer)
        return self.placeholder(view._replace(buffer=buffer))

    def remembered(self, key: Any, view: View) -> Tensor:
        """A tensor that each scope keeps under the key from run to run. It starts as zeros."""
        view.buffer.given = True
        self.trace.remembered[key] = view
        return self.placeholder(view)

    def name(self, value: Any, name: Hashable) -> None:
        """Let a printed trace call the buffer of a tensor by this name, unless it has one."""
        if type(value) is Placeholder:
            self.trace.names.setdefault(value.view_in_trace.buffer, name)

    def constant(self, buffer: Buffer) -> Tensor | None:
        """The bytes of a buffer that was made outside the recording."""
        return self._constants.get(buffer)

    def finish(self) -> Trace:
        self.trace.constants += self._constants.values()
        self.trace.given += [*self._constants, *(view.buffer for view in self.trace.remembered.values())]
        return self.trace

    def view(self, tensor: Tensor) -> View:
        if type(tensor) is Placeholder:
            if tensor.recorder is not self._token:
                raise RunError(OUTLIVED)
            if tensor.known != len(self._assumptions.known):
                tensor.view_in_trace = map_numbers(self._assumptions.simplified, tensor.view_in_trace)
                tensor.known = len(self._assumptions.known)
            return tensor.view_in_trace
        check_memory("A tensor", tensor)
        storage = tensor.untyped_storage()
        if (buffer := self._real.get(storage)) is None:
            # Made outside the recording, as torch.tensor(...) is.
            self._real[storage] = buffer = Buffer(storage.nbytes(), tensor.device, given=True)
            self._read_only.add(buffer)
            with _DisableTorchDispatch():
                self._constants[buffer] = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        return view_of(tensor, buffer)

    def _argument(self, value: Any) -> Any:
        """An argument as a call holds it."""
        kind = type(value)
        if kind is list or kind is tuple:
            return kind(map(self._argument, value))
        return self.view(value) if isinstance(value, Tensor) else as_number(value)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        with DisableTorchFunction():  # what guards a user's code is not meant for ours
            return self._record(op, args, kwargs)

    def _record(self, op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
        op, args = plainest(op, args)
        if op in _IN_PLACE_VIEWS or (op is aten.set_.source_Tensor and type(args[0]) is Placeholder):
            return self._reshape_in_place(op, args)
        if op in _SCATTERS:
            whole = self._record(aten.clone.default, args[:1])
            part = self._record(_SCATTERS[op], (whole, *args[2:]), kwargs)
            if part.shape == args[1].shape:  # or else torch says what is wrong
                self._record(aten.copy_.default, (part, args[1]))
                return whole
        info = describe_op(op)
        passed = {**dict(zip(info.defaults, args, strict=False)), **(kwargs or {})}
        require_replayable(op, passed)
        call = Call(op, {name: self._argument(value) for name, value in passed.items()}, (), self.origin)
        if not self._read_only.isdisjoint(view.buffer for view in call.updated):
            raise RunError(
                f"It changes a bottom, a top diff, or a tensor made outside the call in place ({op.__name__}). "
                "Other layers and later runs read these, so compute a new tensor instead."
            )
        if op is HOST:
            self.trace.callbacks.append(find_handle(passed["function"]))

        views: list[View | None] = []
        if info.returns_arguments:
            if not fits_in_place(call):
                trial_run(call)  # for torch's error
            written = [passed[name] for name in written_arguments(op)][: len(schema_of(op).returns)]
            result = written[0] if len(written) == 1 else tuple(written) or None
        else:
            result, views = self._placeholders(call, find_results(call))
        self._add_call(call, info.name, views)
        if self._is_rehearsal:
            self._known_values.follow(call, passed, result)
        return result

    def _reshape_in_place(self, op: OpOverload, args: Sequence[Any]) -> Tensor:
        if type(tensor := args[0]) is not Placeholder:
            return op(*args)
        view_op, args = (_IN_PLACE_VIEWS[op], args) if op in _IN_PLACE_VIEWS else (aten.alias.default, args[1:])
        reshaped = self._record(view_op, args)
        with _DisableTorchDispatch():
            Tensor.data.__set__(tensor, reshaped)  # type: ignore[attr-defined]
        tensor.view_in_trace, tensor.known = reshaped.view_in_trace, reshaped.known
        self._known_values.replace(tensor, reshaped)
        return tensor

    def _placeholders(self, call: Call, results: Any) -> tuple[Any, list[View | None]]:
        """The results with a placeholder for each view, and for each of them its view if that is new."""
        old = {view.buffer for view in (*call.reads, *call.writes)}
        views: list[View | None] = []

        def convert(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(convert, value))
            views.append(value if type(value) is View and value.buffer not in old else None)
            return self.placeholder(value) if type(value) is View else value

        return convert(results), views

    def _add_call(self, call: Call, name: str, views: list[View | None]) -> None:
        """Factories and conversions become fills and copies of a new buffer, which passes understand."""
        new = [view for view in views if view is not None]
        self.made += [view.buffer for view in new]
        if name in FILLED or name in FILLED_BY:
            value = FILLED[name] if name in FILLED else call.args[FILLED_BY[name]]
            self.trace.calls.append(Call(aten.fill_.Scalar, {"self": new[0], "value": value}, (), self.origin))
        elif name in COPIES:
            self.trace.calls.append(copy_call(new[0], call.args["self"], self.origin))
        elif name not in EMPTY and (new or call.updated or not schema_of(call.op).returns):
            self.trace.calls.append(Call(call.op, call.args, tuple(views) if new else (), self.origin))
