"""The tracer: a dispatch mode that notes what torch code computes, as operations on values.

The code runs on examples, which are real tensors or placeholders. A write in place is noted but never made, so tracing
changes none of the user's tensors. Autograd is switched off below it, and sees nothing.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._C import _DisableTorchDispatch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from torchdag.runtime.trace.placeholders import Placeholder, as_number, map_numbers
from torchdag.runtime.trace.schemas import aten, schema_of
from torchdag.runtime.tracer import kinds
from torchdag.runtime.tracer.aliases import Alias
from torchdag.runtime.tracer.body import (
    CUSTOM,
    UNIFORM,
    Body,
    Operation,
    Value,
    as_results,
    call,
    make_body,
    map_values,
    signature,
    type_of,
    values_in,
)
from torchdag.runtime.tracer.places import callers, refuse, users_line

current_tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


class Tracer(TorchDispatchMode):
    def __init__(
        self, rewrites: Mapping[OpOverload, Callable[..., Any]], module_names: Mapping[int, str] | None
    ) -> None:
        """With `module_names`, by each module's id, operations note who made them and where."""
        super().__init__()
        self.operations: list[Operation] = []  # of the innermost body
        self.examples: dict[Value, Tensor] = {}
        self.outside: dict[Value, tuple[Tensor, Alias]] = {}  # the tensors that the code found by itself
        self.known: dict[Value, Tensor] = {}  # the numbers of those, and of others that Python may look at
        self.changeable: set[Value] = set()  # those of the known that later runs may see otherwise
        self.frozen: set[Value] = set()  # the inputs that in torch would not require a gradient
        self.thawed: set[Value] = set()  # those of the frozen that the code is told do require one
        self.written: list[tuple[Alias, Value]] = []  # for each write, its root and that one's value before
        self._rewrites, self._module_names = rewrites, module_names
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}  # by id, which holding the tensor keeps unique
        self._makers: dict[Value, Operation] = {}
        self._denied: set[Value] = set()  # the sources of all that the code was told requires no gradient
        self._numbers = itertools.count()
        self._is_paused = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports dynamo, which takes a second

    # Values

    def new_value(self, example: Tensor) -> Value:
        value = Value(next(self._numbers), example.dtype)
        self.examples[value] = example
        return value

    def alias(self, tensor: Tensor) -> Alias:
        if (found := self._aliases.get(id(tensor))) is not None:
            return found[1]
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex():
            refuse("It uses a sparse, nested or complex tensor. Only dense tensors of real numbers can be traced.")
        alias = self._bind(tensor, Alias(self.new_value(tensor)))
        self.outside[alias.value], self.known[alias.value] = (tensor, alias), tensor
        return alias

    def _bind(self, tensor: Tensor, alias: Alias) -> Alias:
        self._aliases[id(tensor)] = tensor, alias
        return alias

    def value(self, tensor: Tensor) -> Value:
        return self.alias(tensor).read(self)

    def tensor(self, value: Value) -> Tensor:
        """A new tensor for the user's code, which has this value."""
        example = self.examples[value]
        with self.paused():
            tensor = aten.alias.default(example) if example.is_contiguous() else aten.clone.default(example)
        self._bind(tensor, Alias(value))
        return tensor

    def place_of(self, value: Value) -> str:
        return self._makers[value].place if value in self._makers else ""

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(self.examples[value].shape)

    def numbers(self, tensor: Tensor) -> Tensor | None:
        """A tensor's real numbers, if they follow from known ones. Each run then checks that they still hold."""
        value = self.value(tensor)
        needed = make_body((), [self._makers[it] for it in self._ancestors(value) if it in self._makers], (value,))
        if not self.known.keys() >= set(needed.captured) or any(type(it.op) is str for it in needed.operations):
            return None
        found = dict(self.known)
        with _disable_current_modes():
            for operation in needed.operations:
                args = map_values(found.__getitem__, map_numbers(_fixed, operation.args))
                found.update(zip(operation.results, as_results(kinds.run(operation.op, args)), strict=True))  # type: ignore[arg-type]
        if not self.changeable.isdisjoint(needed.captured):
            same = self.emit(aten.eq.Tensor, (value, self.value(found[value])), False)
            problem = f"{users_line()} has read a buffer's value, which has changed since. Call from_torch again."
            self.add(aten._assert_async.msg, (self.emit(aten.all.default, (same,), False), problem), [], False)
        return found[value]

    def requires_grad(self, tensor: Tensor) -> bool:
        """Whether autograd would have set the flag of a tensor that the code was given or has computed."""
        return id(tensor) in self._aliases and self.follows_from_gradients(self.value(tensor))

    def follows_from_gradients(self, value: Value) -> bool:
        pending, seen = [value], set()
        while pending:
            if (value := pending.pop()) in seen or not value.dtype.is_floating_point:
                continue
            seen.add(value)
            if value in self._makers:
                pending += values_in(self._makers[value].args) if self._makers[value].tracked else ()
            elif value in self.outside:
                if self.outside[value][0].requires_grad:
                    return True
            elif value not in self.frozen or value in self.thawed:
                return True
        if not seen.isdisjoint(self._flagged()):
            return True
        self._denied |= seen & self.frozen
        return False

    def _flagged(self) -> list[Value]:
        """Those whose flag the code may have set itself, as in `x.detach().requires_grad_()`."""
        return [alias.value for tensor, alias in self._aliases.values() if tensor.requires_grad]

    def cut_off(self) -> set[Value]:
        """The frozen inputs that the code may have detached only because it was told that they need no gradient."""
        flagged = self._flagged() if self._denied else ()
        return {it for value in flagged for it in self._denied.intersection(self._ancestors(value))}

    def is_drawn(self, value: Value) -> bool:
        return any(self._makers[it].op is UNIFORM for it in self._ancestors(value) if it in self._makers)

    def varies(self, value: Value) -> bool:
        """Whether it takes more than the tensors from outside to compute this."""
        sources = [it for it in self._ancestors(value) if it not in self._makers]
        return not self.outside.keys() >= set(sources) or self.is_drawn(value)

    def release_tensors(self) -> list[tuple[Tensor, Alias]]:
        """Let go of the tensors that the code has got. Gives those that it has kept, which ends the trace."""
        found = {id(tensor) for tensor, _ in self.outside.values()}
        given = [(weakref.ref(tensor), alias) for key, (tensor, alias) in self._aliases.items() if key not in found]
        self._aliases.clear()
        self.examples.clear()
        return [(tensor, alias) for reference, alias in given if (tensor := reference()) is not None]

    def depends_on(self, value: Value, others: Sequence[Value]) -> bool:
        return not set(others).isdisjoint(self._ancestors(value))

    def _ancestors(self, value: Value) -> list[Value]:
        found, pending = set(), [value]
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += values_in(self._makers[value].args) if value in self._makers else ()
        return sorted(found, key=lambda value: value.number)

    # Operations

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For our own calls on examples."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    @contextmanager
    def inner_body(self) -> Iterator[list[Operation]]:
        """Collect operations apart. Views that are read meanwhile must be taken again afterwards."""
        outer, self.operations = self.operations, []
        first = next(self._numbers)
        try:
            yield self.operations
        finally:
            self.operations = outer
            for _, alias in self._aliases.values():
                if alias.parent is not None and alias.value.number > first:
                    alias.version = -1

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """For a trace that is thrown away. Its writes are undone, and later values are numbered as without it."""
        number, writes = next(self._numbers), len(self.written)
        yield
        self._numbers = itertools.count(number)
        while len(self.written) > writes:
            root, before = self.written.pop()
            root.value, root.version = before, root.version + 1

    def add(self, op: Any, args: tuple[Any, ...], examples: Sequence[Any], tracked: bool) -> list[Any]:
        """Note an operation whose results are like the examples."""
        results = [self.new_value(it) if isinstance(it, Tensor) else None for it in examples]
        self.append(op, args, results, tracked)
        return results

    def append(self, op: Any, args: tuple[Any, ...], results: Sequence[Value | None], tracked: bool) -> None:
        name = place = ""
        if self._module_names is not None:
            name, place = f"{self._module_name()}/{type_of(op)}".lstrip("/"), users_line()
        elif not kinds.has_whole_rule(op):
            place = users_line()
        self.operations.append(operation := Operation(op, args, tuple(results), tracked, name, place))
        for result in results:
            if result is not None:
                self._makers[result] = operation

    def _module_name(self) -> str:
        names = self._module_names or {}
        owners = (id(frame.f_locals.get("self")) for frame in callers() if frame.f_code.co_name == "_call_impl")
        return next((names[owner] for owner in owners if owner in names), "")

    def emit(self, op: Any, args: tuple[Any, ...], tracked: bool) -> Value:
        """Note an operation of one result."""
        with self.paused():
            example = kinds.run(op, map_values(self.examples.__getitem__, args))
        return self.add(op, args, [example], tracked)[0]

    def with_numbers(self, old: Value, new: Value) -> Value:
        """A value that has the numbers of `new`, and whose diff goes to `old`."""
        if not old.dtype.is_floating_point:
            return self.emit(aten.alias.default, (new,), False)
        diff = self.new_value(self.examples[old])
        return self.add(CUSTOM, ((old,), (new,), Body((diff,), (), (diff,), ())), [self.examples[new]], True)[0]

    # The user's calls

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused:
            return op(*args, **(kwargs or {}))
        names, defaults, _ = signature(op)
        args = (*args, *defaults[len(args) :])
        if kwargs:
            args = tuple([kwargs.get(name, arg) for name, arg in zip(names, args, strict=True)])
        if (rewrite := self._rewrites.get(op)) is not None:
            with self:
                result = rewrite(*args)
            if result is not NotImplemented:
                return result
        kind = kinds.kind_of(op)
        if kind == "plain":
            return self._compute(op, args)
        if kind == "view":
            return self._view(op, args)
        if kind == "composite":
            with self:
                return kinds.run(op, args)
        if kind == "reshapes":
            return self._become(args[0], self.__torch_dispatch__(kinds.functional(op), (), args))
        if kind == "writes":
            return self._write(op, args)
        refuse(kinds.objection(op))

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return self.value(arg)
        if isinstance(arg, list | tuple):
            return tuple([self._argument(item) for item in arg])
        return arg

    def _compute(self, op: OpOverload, args: tuple[Any, ...]) -> Any:
        args = self._argument(args)
        for place in kinds.index_arguments(op):
            for index in values_in([args[place]]):
                if index.dtype not in (torch.int64, torch.int32) and 0 not in self.shape(index):
                    refuse(f"{type_of(op)} takes indices in int64, but gets {index.dtype}. Convert them with .long().")
        returned = kinds.run(op, map_values(self.examples.__getitem__, args))
        examples = as_results(returned)
        for example, value in zip(examples, self.add(op, args, examples, torch.is_grad_enabled()), strict=True):
            if value is not None:
                if example.is_complex():
                    refuse(f"It makes complex numbers ({op.overloadpacket.__name__}), which cannot be traced.")
                self._bind(example, Alias(value))
            elif example is not None:
                refuse(kinds.objection(op))
        return returned

    def _view(self, op: OpOverload, args: tuple[Any, ...]) -> Any:
        """The user's code gets torch's own view, whose strides decide what later calls copy."""
        parent, returned = self.alias(args[0]), call(op, op, args)
        whole, tracked = parent.read(self), torch.is_grad_enabled() and op is not aten.detach.default
        tensors, (op, *rest) = as_results(returned), self._argument(kinds.plain_view(op, args, returned))
        if self.examples[whole] is args[0]:
            examples = tensors
        else:
            examples = as_results(kinds.run(op, (self.examples[whole], *rest)))
        values = self.add(op, (whole, *rest), examples, tracked)
        for tensor, value, view in zip(tensors, values, kinds.views_of_results(op, rest, len(values)), strict=True):
            self._bind(tensor, Alias(value, parent, view, tracked, parent.root.version))
        return returned

    def _write(self, op: OpOverload, args: tuple[Any, ...]) -> Any:
        """An op that works in place or has `out=`."""
        functional = kinds.functional(op)
        count = len(signature(functional).names)
        targets = args[count:] or args[:1]
        results = as_results(self.__torch_dispatch__(functional, (), args[:count]))
        for target, result in zip(targets, results, strict=True):
            if target.shape == result.shape:
                self.assign(target, result)
            elif args[count:] and target.numel() == 0:
                self._become(target, result)
            else:
                name = schema_of(op).name
                refuse(f"{name} cannot put a result of shape {tuple(result.shape)} into one of {tuple(target.shape)}.")
        return targets[0] if len(targets) == 1 else targets

    def assign(self, target: Tensor, source: Tensor) -> Tensor:
        """Note that the target now has the numbers of a tensor of its shape."""
        value, alias = self.value(source), self.alias(target)
        if value.dtype != target.dtype:
            value = self.emit(aten._to_copy.default, (value, target.dtype, None, None, None, False, None), True)
        self.written.append((alias.root, alias.root.value))
        alias.write(self, value, torch.is_grad_enabled())
        return target

    def _become(self, tensor: Tensor, other: Tensor) -> Tensor:
        """Give a tensor another's shape and value."""
        old = self.alias(tensor).root.value
        if old in self.outside:
            refuse("It changes the shape of a tensor from outside in place. Use the op without the underscore.")
        with self.paused():
            for value, example in self.examples.items():
                if example is tensor:
                    self.examples[value] = aten.alias.default(tensor)
        with _DisableTorchDispatch():
            Tensor.data.__set__(tensor, other)  # type: ignore[attr-defined]
        if type(tensor) is Placeholder:
            tensor.view_in_trace, tensor.known = other.view_in_trace, other.known  # type: ignore[attr-defined]
        self._bind(tensor, self.alias(other))
        return tensor


def _fixed(number: Any) -> Any:
    """A size as a plain number, which ties the plan to it."""
    if as_number(number) is number:
        return number
    return float(number) if isinstance(number, float) else int(number)
