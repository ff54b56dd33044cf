"""Record the ATen calls that ordinary torch code makes, by running it once under a dispatch mode."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._C import _DisableTorchDispatch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torchdag.dense import check_memory, extent
from torchdag.errors import RunError
from torchdag.runtime.trace.dry_run import dry_run
from torchdag.runtime.trace.host import HOST, find_handle
from torchdag.runtime.trace.ir import NO_ORIGIN, Buffer, Call, Origin, Trace, View, copy_call, map_views
from torchdag.runtime.trace.schemas import aten, schema_of, written_arguments

_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLED_BY = {"full": "fill_value", "full_like": "fill_value", "new_full": "fill_value", "scalar_tensor": "s"}
_COPIES = {"clone", "_to_copy", "lift_fresh_copy"}
_IN_PLACE_VIEWS = {
    getattr(packet, overload)
    for packet in (aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_)
    for overload in packet.overloads()
}
# Recording sees zeros in place of what a dry run gives, so the checks of values are left to replay as well.
_CHECKS = {torch.ops.torchdag.indices.default, aten._linalg_check_errors.default}
_NOT_REPLAYABLE = "which a replay would not repeat. Compute it with tensors, or set `replayable = False`."
_current: ContextVar[Recorder] = ContextVar("recorder")


def is_built_in(layer: object) -> bool:
    return type(layer).__module__.startswith("torchdag.")


class Recorder(TorchDispatchMode):
    """Writes the calls into a trace. A view op leaves no call: it only says where a later call reads or writes.

    Without `needs_values`, for code that no value can make fail, new tensors are not cleared and none is written into.
    """

    origin: Origin = NO_ORIGIN  # of the calls that are being recorded

    def __init__(self, *, needs_values: bool = True) -> None:
        super().__init__()
        self._needs_values = needs_values
        self.trace = Trace()
        self.made: list[Buffer] = []
        self._buffers: WeakKeyDictionary[torch.UntypedStorage, Buffer] = WeakKeyDictionary()
        self._stand_ins: WeakKeyDictionary[torch.UntypedStorage, View] = WeakKeyDictionary()
        self._paused = False
        self._zeros: dict[torch.device, torch.UntypedStorage] = {}
        self._constants: list[Buffer] = []
        self._read_only: set[Buffer] = set()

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
        with _HostReadGuard():
            yield
        self._read_only -= guarded
        for buffer in (*buffers, *self.made[made_before:]):
            buffer.exposed = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports dynamo, which takes a second

    def give(self, tensor: Tensor) -> Tensor:
        """A stand-in for a tensor that each run will pass. Call this while not recording.

        The stand-in has a storage of its own, because one tensor may be fed twice and parameters share a flat buffer.
        """
        check_memory("A blob", tensor)
        start = tensor.storage_offset() * tensor.element_size()
        size = extent(tensor.shape, tensor.stride()) * tensor.element_size()
        if size and not tensor.is_meta:
            storage = tensor.untyped_storage()[start : start + size]
        else:
            storage = torch.UntypedStorage(size, device=tensor.device)
        self._buffers[storage] = buffer = Buffer(size, tensor.device, given=True)
        self.trace.given.append(buffer)
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage, 0, tensor.shape, tensor.stride())

    def stand_in(self, view: View, *, read: bool = True) -> Tensor:
        """A tensor that is recorded as the view, though it has memory of its own: zeros, if calls will `read` it."""
        self._paused = True
        try:
            make = torch.zeros if read else torch.empty
            memory = make(extent(view.shape, view.strides), dtype=view.dtype, device=view.buffer.device)
            self._buffers[memory.untyped_storage()] = view.buffer
            self._stand_ins[memory.untyped_storage()] = view
            return memory.as_strided(view.shape, view.strides)
        finally:
            self._paused = False

    def emptied(self, tensor: Tensor) -> Tensor:
        """A stand-in that is only to be read. All of them share their zeros, so a large tensor's memory can go."""
        if tensor.nbytes < 1 << 16 or tensor.is_meta or (view := self.view(tensor)).buffer.given:
            return tensor
        size = extent(view.shape, view.strides) * view.dtype.itemsize
        self._paused = True
        try:
            if len(self._zeros.get(tensor.device, ())) < size:
                self._zeros[tensor.device] = tensor.new_zeros(size, dtype=torch.uint8).untyped_storage()
            storage = self._zeros[tensor.device][:size]
            self._buffers[storage], self._stand_ins[storage] = view.buffer, view
            return tensor.new_empty(0).set_(storage, 0, view.shape, view.strides)
        finally:
            self._paused = False

    def remembered(self, key: Any, view: View) -> Tensor:
        """A tensor that each scope keeps under the key from run to run. It starts as zeros."""
        view.buffer.given = True
        self.trace.remembered[key] = view
        return self.stand_in(view)

    def name(self, value: Any, name: Hashable) -> None:
        """Let a printed trace call the buffer of a tensor by this name, unless it has one."""
        if isinstance(value, Tensor) and (buffer := self._buffers.get(value.untyped_storage())) is not None:
            self.trace.names.setdefault(buffer, name)

    def finish(self) -> Trace:
        self.trace.given += [*self._constants, *(view.buffer for view in self.trace.remembered.values())]
        return self.trace

    def view(self, tensor: Tensor) -> View:
        storage = tensor.untyped_storage()
        if (buffer := self._buffers.get(storage)) is None:
            # Made outside the recording, as torch.tensor(...) is.
            self._buffers[storage] = buffer = Buffer(storage.nbytes(), tensor.device, given=True)
            self._constants.append(buffer)
            self._read_only.add(buffer)
            with _DisableTorchDispatch():
                self.trace.constants.append(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage))
        view = View(buffer, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        if (place := self._stand_ins.get(storage)) is None:
            return view
        unit, size = place.dtype.itemsize, view.dtype.itemsize
        moves = tuple((clock, stride * unit // size) for clock, stride in place.moves)
        return view._replace(offset=view.offset + place.offset * unit // size, moves=moves)

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op is aten.lift_fresh.default:
            op = aten.clone.default  # each run gets its own torch.tensor(...), which it may change
        if op in (aten._conj.default, aten._neg_view.default):
            raise RunError(f"It conjugates a tensor lazily, {_NOT_REPLAYABLE}")
        if self._paused or op.is_view or op in _IN_PLACE_VIEWS:
            return op(*args, **kwargs)
        names, name = _inspect(op)
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        call = Call(op, {key: map_views(self.view, value, Tensor) for key, value in given.items()}, (), self.origin)
        if any(view.buffer in self._read_only for view in call.updated):
            raise RunError(
                f"It changes a bottom, a top diff, or a tensor made outside the call in place ({op.__name__}). "
                "Other layers and later runs read these, so compute a new tensor instead."
            )
        if op is HOST:
            self.trace.callbacks.append(find_handle(given["function"]))
        is_skipped = any(view.buffer.given or not self._needs_values for view in call.updated)
        if op is HOST or op in _CHECKS or is_skipped:
            # Recording must leave no mark, and the values that it computes are of no use anyway.
            self.trace.calls.append(call)
            return self._unchanged(op, given, call)
        if (result := dry_run(op, given, zeros=self._needs_values)) is not None:
            return self._record(name, call, result)
        try:
            result = op(*args, **kwargs)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            # Recording's zeros may have become NaNs, which decompositions refuse.
            result = op(*map_views(torch.zeros_like, tuple(args), Tensor), **kwargs)
        return self._record(name, call, result)

    def _unchanged(self, op: OpOverload, given: dict[str, Any], call: Call) -> Any:
        """What a call that writes into given memory returns, without making it."""
        written = written_arguments(op)
        if all(result.alias_info for result in schema_of(op).returns):
            results = [given[name] for name in written][: len(schema_of(op).returns)]
            return results[0] if len(results) == 1 else tuple(results) or None
        self.trace.calls.pop()
        copies = {name: map_views(Tensor.clone, given.get(name), Tensor) for name in written}
        return self._record("", call, op(**{**given, **copies}))

    def _record(self, name: str, call: Call, result: Any) -> Any:
        views: list[View | None] = []

        def adopt(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(adopt(item) for item in value)
            if not isinstance(value, Tensor) or value.untyped_storage() in self._buffers:
                views.append(None)
                return value
            if value.storage_offset() or extent(value.shape, value.stride()) != value.numel():
                value = value.clone()
            self.made.append(Buffer(value.numel() * value.element_size(), value.device))
            self._buffers[value.untyped_storage()] = self.made[-1]
            views.append(self.view(value))
            return value

        result = adopt(result)
        if name in _EMPTY:
            if self._needs_values:
                result.zero_()  # a later call may take it for indices
        elif name in _FILLED or name in _FILLED_BY:
            value = _FILLED[name] if name in _FILLED else call.args[_FILLED_BY[name]]
            self.trace.calls.append(Call(aten.fill_.Scalar, {"self": views[0], "value": value}, (), self.origin))
        elif name in _COPIES:
            self.trace.calls.append(copy_call(self.view(result), call.args["self"], self.origin))
        elif any(views) or call.updated:
            self.trace.calls.append(Call(call.op, call.args, tuple(views) if any(views) else (), self.origin))
        return result


@cache
def _inspect(op: OpOverload) -> tuple[list[str], str]:
    """The op's argument names and its plain name. Refuses an op that cannot be replayed."""
    name = op.overloadpacket.__name__
    if torch.Tag.data_dependent_output in op.tags:
        raise RunError(f"It reads a tensor's value in Python ({name}), {_NOT_REPLAYABLE}")
    if torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor:
        raise RunError(f"It makes a shape that depends on values ({name}), {_NOT_REPLAYABLE}")
    if torch.Tag.inplace_view in op.tags:
        raise RunError(f"It changes a tensor's shape or memory in place ({name}), {_NOT_REPLAYABLE}")
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise RunError(f"It draws from torch's global generator ({name}). Set `random = True` and use ctx.uniform.")
    is_out_form = any(arg.is_out for arg in schema_of(op).arguments)
    return [arg.name for arg in schema_of(op).arguments], "" if is_out_form or op.namespace != "aten" else name


class _HostReadGuard(TorchFunctionMode):
    """Catches the reads that never reach the dispatcher, and indexing by a mask."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr):
            raise RunError(f"It reads a tensor's value in Python ({func.__name__}), {_NOT_REPLAYABLE}")
        if func in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor) and any(map(_lists_tensor, args)):
            raise RunError(f"It reads a tensor's value in Python ({func.__name__} of a list), {_NOT_REPLAYABLE}")
        if func is Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else args[1:]
            if any(isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8) for index in indices):
                raise RunError(f"It makes a shape that depends on values (indexing by a mask), {_NOT_REPLAYABLE}")
        return func(*args, **(kwargs or {}))


def _lists_tensor(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Tensor) or _lists_tensor(item) for item in value)
