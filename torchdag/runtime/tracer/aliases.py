"""Tensors that share memory. A write makes new values for the tensor and for all that it is a view of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torchdag.runtime.trace.schemas import aten
from torchdag.runtime.tracer.body import Value
from torchdag.runtime.tracer.places import refuse


class Emitter(Protocol):
    def emit(self, op: Any, args: tuple[Any, ...], tracked: bool) -> Value: ...

    def shape(self, value: Value) -> tuple[int, ...]: ...

    def with_numbers(self, old: Value, new: Value) -> Value: ...


@dataclass(eq=False, slots=True)
class Alias:
    """The value that a tensor of the user's has now. A view's is taken anew from its parent's after any write."""

    value: Value
    parent: Alias | None = None
    view: tuple[Any, ...] = ()  # the op that makes it of its parent, and that op's other arguments
    tracked: bool = True  # a detached tensor shares its parent's numbers, but not its gradient
    version: int = 0  # the root counts the writes; a view has the count at which its value was taken

    @property
    def root(self) -> Alias:
        return self if self.parent is None else self.parent.root

    def read(self, emitter: Emitter) -> Value:
        if self.parent is not None and self.version != (version := self.root.version):
            fresh = emitter.emit(self.view[0], (self.parent.read(emitter), *self.view[1:]), self.tracked)
            self.value, self.version = fresh if self.tracked else emitter.with_numbers(self.value, fresh), version
        return self.value

    def write(self, emitter: Emitter, new: Value, tracked: bool) -> None:
        """As in torch, a write that is not tracked changes the numbers and leaves the way of the gradient."""
        old = self.read(emitter)
        value = new if tracked else emitter.with_numbers(old, new)
        if self.parent is None:
            self.value, self.version = value, self.version + 1
            return
        op, *args = self.view
        if op not in _PUT_BACK:
            refuse(f"It writes through a view whose elements overlap ({op.overloadpacket.__name__}). Clone it first.")
        whole = self.parent.read(emitter)
        inverse, *inverse_args = _PUT_BACK[op](whole, emitter.shape(whole), value, *args)
        self.parent.write(emitter, emitter.emit(inverse, tuple(inverse_args), True), tracked and self.tracked)
        self.value, self.version = value, self.root.version


def inverse_order(dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(dims)), key=lambda axis: dims[axis] % len(dims)))


def _scatter(op: Any) -> Callable[..., tuple[Any, ...]]:
    return lambda whole, shape, part, *args: (op, whole, part, *args)


def _permute(whole: Value, shape: tuple[int, ...], part: Value, *args: Any) -> tuple[Any, ...]:
    return aten.permute.default, part, inverse_order(*args)


def _reshape(whole: Value, shape: tuple[int, ...], part: Value, *_: Any) -> tuple[Any, ...]:
    return aten.reshape.default, part, shape


# For each view op, the op and the arguments that give the parent's new value.
_PUT_BACK: dict[Any, Callable[..., tuple[Any, ...]]] = {
    aten.slice.Tensor: _scatter(aten.slice_scatter.default),
    aten.select.int: _scatter(aten.select_scatter.default),
    aten.diagonal.default: _scatter(aten.diagonal_scatter.default),
    aten.permute.default: _permute,
    **dict.fromkeys((aten.reshape.default, aten.alias.default, aten.unsqueeze.default), _reshape),
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _reshape),
}
