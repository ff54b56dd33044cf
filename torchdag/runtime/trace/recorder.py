"""Record the ATen calls that ordinary torch code makes, by running it once under a dispatch mode.

The code gets placeholders, and rules tell the shapes of its results, so recording computes nothing and has no effect.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._C import _DisableTorchDispatch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from torchdag.dense import check_memory, extent
from torchdag.errors import RunError
from torchdag.runtime.trace.host import HOST, find_handle
from torchdag.runtime.trace.ir import NO_ORIGIN, Buffer, Call, Origin, Trace, View, copy_call
from torchdag.runtime.trace.placeholders import OUTLIVED, Placeholder, as_number, map_numbers
from torchdag.runtime.trace.refusals import HostReadGuard, require_replayable
from torchdag.runtime.trace.schemas import aten, schema_of, written_arguments
from torchdag.runtime.trace.shape_rules import SHAPE_RULES, elementwise, factory, fits_in_place
from torchdag.runtime.trace.sizes import assumptions
from torchdag.runtime.trace.synonyms import plainest
from torchdag.runtime.trace.trial import trial_run, view_of
from torchdag.runtime.trace.view_rules import VIEW_RULES

_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLED_BY = {"full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "scalar_tensor": "s"}
_COPIES = {"clone", "_to_copy", "lift_fresh_copy"}
_IN_PLACE_VIEWS = {
    getattr(getattr(aten, f"{name}_"), overload): getattr(getattr(aten, name), overload)
    for name in ("t", "transpose", "squeeze", "unsqueeze")
    for overload in set(getattr(aten, f"{name}_").overloads()) & set(getattr(aten, name).overloads())
} | {aten.transpose_.default: aten.transpose.int}
_current: ContextVar[Recorder] = ContextVar("recorder")


def is_built_in(layer: object) -> bool:
    return type(layer).__module__.startswith("torchdag.")


class Recorder(TorchDispatchMode):
    """Writes the calls into a trace. A view op leaves no call: it only says where a later call reads or writes."""

    origin: Origin = NO_ORIGIN  # of the calls that are being recorded

    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()
        self.made: list[Buffer] = []
        self._assumptions = assumptions()
        self._token = object()  # marks its placeholders, which must not keep it alive
        self._real: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        self._constants: list[Buffer] = []
        self._read_only: set[Buffer] = set()
        self._in_users_code = False
        self._saw_no_value = False  # whether an argument of the present op has no value yet

    @staticmethod
    def current() -> Recorder:
        return _current.get()

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with self:
                yield
        finally:
            _current.reset(token)

    @contextmanager
    def guarding(self, layer: object, inputs: Iterable[Tensor | None]) -> Iterator[None]:
        """Hold a user's layer to the rules. That slows recording, so built-in layers rely on their tests."""
        if is_built_in(layer):
            yield
            return
        buffers = {self.view(tensor).buffer for tensor in inputs if tensor is not None}
        guarded, made_before = buffers - self._read_only, len(self.made)
        self._read_only |= guarded
        self._in_users_code = True
        with HostReadGuard():
            yield
        self._in_users_code = False
        self._read_only -= guarded
        for buffer in (*buffers, *self.made[made_before:]):
            buffer.exposed = True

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

    def finish(self) -> Trace:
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
            self._constants.append(buffer)
            self._read_only.add(buffer)
            with _DisableTorchDispatch():
                self.trace.constants.append(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage))
        return view_of(tensor, buffer)

    def _argument(self, value: Any) -> Any:
        """An argument as a call holds it."""
        kind = type(value)
        if kind is list or kind is tuple:
            return kind(map(self._argument, value))
        if isinstance(value, Tensor):
            self._saw_no_value |= kind is Placeholder
            return self.view(value)
        number = as_number(value)
        self._saw_no_value |= number is not value and type(number) not in (int, float, bool)
        return number

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        op, args = plainest(op, args)
        if op in _IN_PLACE_VIEWS:
            return self._reshape_in_place(op, args)
        info = _inspect(op)
        passed = {**dict(zip(info.defaults, args, strict=False)), **(kwargs or {})}
        self._saw_no_value = False
        call = Call(op, {name: self._argument(value) for name, value in passed.items()}, (), self.origin)
        if not self._read_only.isdisjoint(view.buffer for view in call.updated):
            raise RunError(
                f"It changes a bottom, a top diff, or a tensor made outside the call in place ({op.__name__}). "
                "Other layers and later runs read these, so compute a new tensor instead."
            )
        if op is HOST:
            self.trace.callbacks.append(find_handle(passed["function"]))

        # What a user's layer computes from constants alone really is computed, since the layer may cache it.
        if self._in_users_code and not self._saw_no_value and schema_of(op).returns:
            result = op(**{name: map_numbers(as_number, value) for name, value in passed.items()})
            result, views = self._adopt(call, result)
        elif info.returns_arguments:
            if not fits_in_place(call):
                trial_run(call)  # for torch's error
            written = [passed[name] for name in written_arguments(op)][: len(schema_of(op).returns)]
            result, views = written[0] if len(written) == 1 else tuple(written) or None, []
        else:
            result, views = self._placeholders(call, _find_results(call, info))
        self._add_call(call, info.name, views)
        return result

    def _reshape_in_place(self, op: OpOverload, args: Sequence[Any]) -> Tensor:
        if type(tensor := args[0]) is not Placeholder:
            return op(*args)
        reshaped = self.__torch_dispatch__(_IN_PLACE_VIEWS[op], (), args)
        with _DisableTorchDispatch():
            tensor.data, tensor.view_in_trace = reshaped, reshaped.view_in_trace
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

    def _adopt(self, call: Call, results: Any) -> tuple[Any, list[View | None]]:
        """As `_placeholders`, for real results."""
        views: list[View | None] = []

        def adopt(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(adopt, value))
            if not isinstance(value, Tensor) or value.untyped_storage() in self._real:
                views.append(None)
                return value
            if value.storage_offset() or extent(value.shape, value.stride()) != value.numel():
                value = value.clone()
            self._real[value.untyped_storage()] = Buffer(value.nbytes, value.device)
            views.append(self.view(value))
            return value

        return adopt(results), views

    def _add_call(self, call: Call, name: str, views: list[View | None]) -> None:
        """Factories and conversions become fills and copies of a new buffer, which passes understand."""
        new = [view for view in views if view is not None]
        self.made += [view.buffer for view in new]
        if name in _FILLED or name in _FILLED_BY:
            value = _FILLED[name] if name in _FILLED else call.args[_FILLED_BY[name]]
            self.trace.calls.append(Call(aten.fill_.Scalar, {"self": new[0], "value": value}, (), self.origin))
        elif name in _COPIES:
            self.trace.calls.append(copy_call(new[0], call.args["self"], self.origin))
        elif name not in _EMPTY and (new or call.updated or not schema_of(call.op).returns):
            self.trace.calls.append(Call(call.op, call.args, tuple(views) if new else (), self.origin))


class _OpInfo(NamedTuple):
    defaults: dict[str, Any]  # for all of its arguments, in order
    name: str  # such as "zeros"; empty for an `out=` form and outside ATen
    returns_arguments: bool  # it returns only what it wrote into, or nothing


@cache
def _inspect(op: OpOverload) -> _OpInfo:
    require_replayable(op)
    schema = schema_of(op)
    is_plain = op.namespace == "aten" and not any(arg.is_out for arg in schema.arguments)
    returns_arguments = all(result.alias_info and result.alias_info.is_write for result in schema.returns)
    defaults = {arg.name: arg.default_value for arg in schema.arguments}
    return _OpInfo(defaults, op.overloadpacket.__name__ if is_plain else "", returns_arguments)


def _find_results(call: Call, info: _OpInfo) -> Any:
    """The call's results with views for tensors: by a rule if there is one, and else by trying the call."""
    op, args, results = call.op, {**info.defaults, **call.args}, None
    try:
        if op in VIEW_RULES:
            results = VIEW_RULES[op](*args.values())
        elif any(info.name in names for names in (_EMPTY, _FILLED, _FILLED_BY, _COPIES)):
            results = factory(op, args)
        elif op in SHAPE_RULES or torch.Tag.pointwise in op.tags:
            results = SHAPE_RULES.get(op, elementwise)(op, *args.values())
            if type(results) is list:  # rules list an op's results, however many it has
                results = results[0] if len(results) == 1 else tuple(results)
    except (IndexError, ValueError, RuntimeError):
        pass  # the arguments do not fit, and torch says best why
    return trial_run(call) if results is None else results
