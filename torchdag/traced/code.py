"""A module or a function as it was when we were given it. Each trace runs a copy, so none leaves a mark."""

from __future__ import annotations

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from torchdag.errors import DefinitionError
from torchdag.runtime.trace.surroundings import Surroundings
from torchdag.runtime.tracer.body import values_in
from torchdag.runtime.tracer.places import refuse
from torchdag.runtime.tracer.tracer import Tracer, current_tracer
from torchdag.traced.state import run_refusing_state

_NORM_FORWARDS = nn.BatchNorm1d.forward, nn.InstanceNorm1d.forward  # the same for any number of axes


class Weight(NamedTuple):
    """One of a model's parameters or buffers."""

    name: str
    layer: str  # the module that holds it
    position: int  # among that module's
    keys: tuple[str, ...]  # in a state dict: several if it is tied, and none for a buffer that is not saved
    values: Tensor
    learned: bool
    trains: bool

    def key_in(self, layer: str) -> str:
        return f"{layer}.{self.name.rpartition('.')[2]}"


class _Function:
    """A function with copies of what it reads: its defaults, its closure, and the global variables that it names."""

    def __init__(self, function: FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self.function, self.defaults = function, (function.__defaults__, function.__kwdefaults__)
        self.free = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
        named = {name: function.__globals__.get(name) for name in _global_names(function.__code__)}
        self.globals = {name: value for name, value in named.items() if isinstance(value, _COPIED)}

    def __deepcopy__(self, memo: dict[int, Any]) -> _Function:
        other = copy.copy(self)
        other.free, other.globals, other.defaults = (
            _copied(it, memo) for it in (self.free, self.globals, self.defaults)
        )
        return other

    def variables(self) -> dict[str, Any]:
        parameters = inspect.signature(self.function).parameters
        positional = [
            name for name, it in parameters.items() if it.default is not it.empty and it.kind != it.KEYWORD_ONLY
        ]
        return (
            self.globals
            | self.free
            | dict(zip(positional, self.defaults[0] or (), strict=False))
            | (self.defaults[1] or {})
        )

    def rebuilt(self) -> FunctionType:
        code = self.function.__code__
        cells = tuple(CellType(self.free[name]) if name in self.free else CellType() for name in code.co_freevars)
        function = FunctionType(code, self.function.__globals__ | self.globals, None, self.defaults[0], cells)
        function.__kwdefaults__ = self.defaults[1]
        return function


_COPIED = (nn.Module, Tensor, int, float, str, list, tuple, dict)


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """Modules, tensors and plain containers are copied. Other objects might be anything, such as an open file."""
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, nn.Module):
        for module in value.modules():  # deepcopy refuses what autograd has made, such as a cell's last state
            for tensor in tree_leaves([*vars(module).values()]):
                if isinstance(tensor, Tensor) and not tensor.is_leaf:
                    memo.setdefault(id(tensor), tensor.detach().clone())
    if isinstance(value, nn.Module | nn.Parameter | _Function):
        return copy.deepcopy(value, memo)
    if isinstance(value, Tensor):
        return memo.setdefault(id(value), value.detach().clone())
    if isinstance(value, MethodType):
        return MethodType(value.__func__, _copied(value.__self__, memo))
    if isinstance(value, partial):
        return partial(_copied(value.func, memo), *_copied(value.args, memo), **_copied(value.keywords, memo))
    if type(value) in (list, tuple):
        return type(value)(_copied(item, memo) for item in value)
    return {key: _copied(item, memo) for key, item in value.items()} if type(value) is dict else value


def _roots(name: str, value: Any, kind: type = nn.Parameter) -> Iterator[tuple[str, Any]]:
    """The modules and the lone tensors of a kind that a callable holds, each with the start of its names."""
    if isinstance(value, nn.Module | kind):
        yield name, value
    elif isinstance(value, MethodType):
        yield from _roots(name, value.__self__, kind)
    elif isinstance(value, partial):
        for part in (value.func, value.args, value.keywords):
            yield from _roots(name, part, kind)
    elif isinstance(value, _Function):
        yield from _roots(name, value.variables(), kind)
    elif type(value) in (list, tuple, dict):
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _roots(_joined(name, str(key)), item, kind)


def _joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


class _Input:
    """Marks an input's place among the arguments."""


class Code:
    """A callable and its arguments. Some of those are the inputs; all else is fixed."""

    asks_for_types = False  # whether it may call `type`, by which a symbolic size differs from a number
    _checked_phases: frozenset[bool] = frozenset()  # in which it is known to keep no state in Python

    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], name: str, kind: type) -> None:
        """The inputs are the arguments of this `kind`. Weights that belong to no submodule go by `name`."""
        arguments = tuple(args), dict(kwargs)
        self._arguments = tree_map(lambda it: _Input if isinstance(it, kind) else _copied(it, {}), arguments)
        self._function = _copied(_wrapped(function), {})
        self.weights = _weights(self._function, name)
        modules = [root for _, root in _roots("", self._function) if isinstance(root, nn.Module)]
        self.training = not modules or any(module.training for module in modules)  # a teacher may be in eval mode

    def __repr__(self) -> str:
        function = getattr(self._function, "function", self._function)
        return f"Code({getattr(function, '__qualname__', type(function).__name__)})"

    def device(self) -> torch.device | None:
        """Where its weights lie, or else any GPU that it holds a tensor on. Its inputs must be there too."""
        if self.weights:
            return self.weights[0].values.device
        held = _roots("", (self._function, self._arguments), Tensor)
        return next((it.device for _, it in held if isinstance(it, Tensor) and not it.is_cpu), None)

    def running_statistics(self) -> set[Tensor]:
        """The buffers of torch's own batch and instance norms, which may be wider than the values that they serve."""
        roots = [root for _, root in _roots("", self._function) if isinstance(root, nn.Module)]
        norms = [module for root in roots for module in root.modules() if type(module).forward in _NORM_FORWARDS]
        return {buffer for norm in norms for buffer in norm.buffers(recurse=False) if buffer.is_floating_point()}

    def runner(self, training: bool, names: Sequence[str], module_names: dict[int, str]) -> Callable[..., list[Tensor]]:
        """A function from the inputs and the weights to the results that have these `names`, or else to all."""

        def run(*tensors: Tensor) -> list[Tensor]:
            results = self.call(training, tensors, module_names)
            if missing := [name for name in names if name not in results]:
                raise DefinitionError(
                    f"In this phase or for these shapes the code gives {list(results)}, without {missing}."
                )
            return [results[name] for name in names or results]

        return run

    def call(self, training: bool, tensors: Sequence[Tensor], module_names: dict[int, str]) -> dict[str, Tensor]:
        """Run a copy on the inputs and the weights. Gives its results by name, and enters its modules' names."""
        count = len(tensors) - len(self.weights)
        inputs, weights = tensors[:count], tensors[count:]
        stand_ins = {id(weight.values): tensor for weight, tensor in zip(self.weights, weights, strict=True)}
        tracer = current_tracer.get()
        assert tracer is not None
        training_ones = {id(stand_ins[id(weight.values)]) for weight in self.weights if weight.trains}
        tracer.frozen.update(tracer.value(tensor) for tensor in tensors if id(tensor) not in training_ones)
        for weight in self.weights:  # the mark by which torch takes any tensor for a Parameter
            vars(stand_ins[id(weight.values)])["_is_param"] = weight.learned
        with _disable_current_modes():
            function = _copied(self._function, dict(stand_ins))
        modules = [(name, root) for name, root in _roots("", function) if isinstance(root, nn.Module)]
        buffers = []
        for start, root in modules:
            if training != self.training:  # otherwise a part that was put into eval mode stays there
                root.train(training)
            for name, module in root.named_modules(prefix=start):
                module_names[id(module)] = name
                buffers += [(module, key, buffer) for key, buffer in module.named_buffers(recurse=False)]

        if isinstance(function, _Function):
            function = function.rebuilt()

        def run(inputs: Sequence[Tensor]) -> dict[str, Tensor]:
            rest = iter(inputs)
            args, kwargs = tree_map(lambda it: next(rest) if it is _Input else it, self._arguments)
            return named_results(function(*args, **kwargs))

        if training in self._checked_phases:
            results = run(inputs)
        else:
            surroundings = Surroundings(function, self._arguments)
            results = run_refusing_state(tracer, surroundings, run, inputs)
            self.asks_for_types |= surroundings.mentions("type")
            self._checked_phases |= {training}
        assigned = [
            _Assignment(module, key, old, new)
            for module, key, old in buffers
            if (new := getattr(module, key)) is not old
        ]
        for assignment in _lasting(tracer, assigned, partial(run, inputs)):
            _take_over(assignment)
        if any(isinstance(it, nn.Parameter) for it, _ in tracer.outside.values()):
            refuse("It uses a Parameter that we could not find beforehand. Make it a part of the module that you pass.")
        return results


class _Assignment(NamedTuple):
    """The code has put something else in the place of a buffer."""

    module: nn.Module
    key: str
    old: Tensor
    new: Any

    def is_saved(self) -> bool:
        return self.key in self.module.state_dict(keep_vars=True)


def _lasting(tracer: Tracer, assigned: list[_Assignment], call: Callable[[], dict[str, Tensor]]) -> list[_Assignment]:
    """Leaves out those that neither a state dict nor the next call would see, such as a note of a cell's last state."""
    notes = {id(it): tracer.value(it.new) for it in assigned if isinstance(it.new, Tensor) and not it.is_saved()}
    if not notes:
        return assigned
    with tracer.rehearsal(), tracer.inner_body() as operations:
        results = [*map(tracer.value, call().values())]
    read = {*results, *values_in(operation.args for operation in operations)}
    return [it for it in assigned if id(it) not in notes or notes[id(it)] in read]


def _take_over(assignment: _Assignment) -> None:
    """The buffer takes the new tensor's numbers."""
    module, key, old, new = assignment
    if not isinstance(new, Tensor) or new.shape != old.shape:
        refuse(
            f"It assigns a tensor of another shape to the buffer {type(module).__name__}.{key}. "
            "Pass such a state in and out instead."
        )
    with torch.no_grad():
        old.copy_(new)


def _wrapped(function: Any) -> Any:
    return _Function(function) if type(function) is FunctionType else function


def _named_tensors(function: Any) -> Iterator[tuple[str, Tensor, bool]]:
    """The parameters and buffers under each of their names, and whether a state dict has that."""
    for start, root in _roots("", function):
        if isinstance(root, nn.Parameter):
            yield start, root, True
            continue
        _refuse_backward_hooks(root)
        saved = root.state_dict(prefix=start and f"{start}.", keep_vars=True)
        for name, tensor in (*root.named_parameters(start, True, False), *root.named_buffers(start, True, False)):
            yield name, tensor, name in saved


def tensors_held(function: Any) -> list[Tensor]:
    """The callable's own parameters and buffers, in the order of its Code's weights."""
    return list(dict.fromkeys(tensor for _, tensor, _ in _named_tensors(_wrapped(function))))


def _weights(function: Any, own_name: str) -> list[Weight]:
    found: dict[Tensor, Weight] = {}
    counts: Counter[str] = Counter()
    for name, tensor, is_saved in _named_tensors(function):
        if nn.parameter.is_lazy(tensor):
            raise DefinitionError(f'"{name}" has no shape yet. Run the model once before you pass it.')
        if tensor not in found:
            layer = name.rpartition(".")[0] or own_name
            learned = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
            found[tensor] = Weight(name, layer, counts[layer], (), tensor, learned, tensor.requires_grad)
            counts[layer] += 1
        if is_saved:
            found[tensor] = found[tensor]._replace(keys=(*found[tensor].keys, name))
    for tensor in found:
        tensor.requires_grad_(False).grad = None
    return list(found.values())


def _refuse_backward_hooks(root: nn.Module) -> None:
    for name, module in root.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:  # noqa: SLF001  # torch has no public list of them
            raise DefinitionError(f'The module "{name}" has a backward hook, which would never run. Remove it.')


def named_results(returned: Any) -> dict[str, Tensor]:
    """The tensors in what torch code has returned. Nested ones are numbered."""
    named: dict[str, Tensor] = {}
    for stem, part in returned.items() if isinstance(returned, Mapping) else [("output", returned)]:
        named |= numbered(str(stem), part)
    if not named:
        raise DefinitionError(f"The code must return a tensor, or a tuple or a dict of them, but gave {returned!r}.")
    return named


def numbered(stem: str, value: Any) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {stem: value}
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    return {f"{stem}{index}": tensor for index, tensor in enumerate(tensors)}
