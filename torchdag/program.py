"""Program: a net's training iteration as a list of ops, to look at, to extend, and to run in parts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, overload
from weakref import ReferenceType, WeakKeyDictionary

import torch
from torch import Tensor

from torchdag.blobs import is_half
from torchdag.errors import DefinitionError, RunError, suggest
from torchdag.graph.backward import default_parameters
from torchdag.graph.cut import whole
from torchdag.graph.graph import Graph
from torchdag.net import Net, engine_of
from torchdag.runtime import refs
from torchdag.runtime.engine import Engine
from torchdag.runtime.feeds import Feeds, name_list
from torchdag.runtime.ops.from_graph import backward_ops, feed_ops, forward_ops, loss_op
from torchdag.runtime.ops.layers import as_list
from torchdag.runtime.ops.op import Op, Setting, format_ops, unwritten
from torchdag.runtime.plan.job import Inputs, Job
from torchdag.runtime.refs import Ref
from torchdag.runtime.results import Carried, Result, Run
from torchdag.runtime.state import ScopeState
from torchdag.runtime.trace.host import as_outside
from torchdag.runtime.trace.ir import Kind, Origin
from torchdag.scope import Scope, state_of
from torchdag.solvers.optimizers import Optimizer, counts_steps, step_size
from torchdag.solvers.reach import with_gradient
from torchdag.solvers.update import SolverState, history_refs, update_ops


class ProgramOp(NamedTuple):
    """An op as a Program shows it: with the names of what it `reads`, `writes` anew and `updates` in place."""

    kind: Kind
    name: str
    type: str
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    updates: tuple[str, ...]

    def __str__(self) -> str:
        return str(Origin(self.kind, self.name, self.type))


class Program(Sequence[ProgramOp]):
    """The net's forward ops, then its backward ops if it has a loss, then the update if there is an `optimizer`."""

    def __init__(self, net: Net, optimizer: Optimizer | None = None) -> None:
        if not isinstance(net, Net) or not isinstance(optimizer, Optimizer | None):
            raise DefinitionError("A Program takes a Net, and perhaps an optimizer such as torchdag.SGD(lr=0.01).")
        graph = engine_of(net).graph
        self._engine, self._optimizer = Engine(graph, engine_of(net).definition), optimizer
        self._states: WeakKeyDictionary[ScopeState, SolverState] = WeakKeyDictionary()
        cut = whole(graph)
        self._ops = [*feed_ops(graph, graph.required_inputs.values(), copy=True), *forward_ops(graph, cut, saving=True)]
        self._ops += [loss_op(cut.loss_weights), *backward_ops(graph, cut, default_parameters(graph))]
        self._in_half_types: dict[Op, Op] = {}  # the ops that take others' places there
        if optimizer is not None:
            reached = with_gradient(graph, cut) if counts_steps(optimizer) and cut.loss_weights else graph.parameters
            learned = [item for item in graph.parameters if item.lr_mult and item in reached]
            updates, in_half_types = (update_ops(optimizer, learned, 1, None, half=half) for half in (False, True))
            self._ops += updates
            self._in_half_types = dict(zip(updates, in_half_types, strict=True))

        self._owners: dict[Ref, Ref] = {}  # all that the scope holds, each with the parameter that it belongs to
        for parameter in graph.parameters:
            slot = parameter.slot
            history = history_refs(optimizer, [parameter]) if optimizer and parameter.lr_mult else ()
            held = [refs.param(slot), refs.param_diff(slot), *history]
            self._owners |= dict.fromkeys(held, refs.param(slot))
        self._provided = {*self._owners, *(refs.fed(refs.blob(value)) for value in graph.inputs.values())}
        if optimizer is not None:
            self._provided.add(refs.RATE)
        self._named: dict[str, set[Ref]] = {}  # what a name given to `add` may mean
        touched = [ref for op in self._ops for ref in op.touches]
        for ref in (*self._provided, *refs.AMBIENT, *map(refs.diff, graph.shapes), *touched):
            self._named.setdefault(str(ref), set()).add(ref)

    def __len__(self) -> int:
        return len(self._ops)

    @overload
    def __getitem__(self, index: int) -> ProgramOp: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[ProgramOp]: ...

    def __getitem__(self, index: int | slice) -> ProgramOp | Sequence[ProgramOp]:
        return [_shown(op) for op in self._ops[index]] if isinstance(index, slice) else _shown(self._ops[index])

    def __str__(self) -> str:
        return format_ops(self._ops)

    def add(
        self,
        function: Callable[..., Any],
        *,
        reads: Iterable[str] = (),
        writes: Iterable[str] = (),
        updates: Iterable[str] = (),
        name: str | None = None,
        index: int | None = None,
    ) -> int:
        """Add an op at the end, or before the one at `index`, and return its index.

        `function(*reads, *updates)` gets tensors, may change those in `updates`, and returns one for each of `writes`.
        """
        if not callable(function):
            raise DefinitionError(f"An op is a function of tensors, not {function!r}.")
        index = len(self) if index is None else self._position(index)
        kind, name = self._ops[max(index - 1, 0)].kind, name or getattr(function, "__name__", "op")
        op = Op(kind, name, "Python", function, self._refs(reads), self._refs(writes), self._refs(updates))
        self._ops.insert(index, replace(op, between_plans=partial(_call, op, self._engine.key)))
        return index

    def verify(self) -> None:
        """Raise an error if an op uses what neither the scope nor an earlier op provides, or replaces a parameter."""
        known = set(self._provided)
        for index, op in enumerate(self._ops):
            for ref in (*op.reads, *op.updates):
                if ref not in known and ref not in refs.AMBIENT:
                    is_later = any(ref in other.writes for other in self._ops)
                    hint = (
                        " A later op does; move this one after it." if is_later else suggest(str(ref), map(str, known))
                    )
                    raise DefinitionError(f'Op {index}, "{op.name}", uses "{ref}", which no earlier op writes.{hint}')
            for ref in op.writes:
                if ref in self._owners:
                    raise DefinitionError(
                        f'Op {index}, "{op.name}", writes "{ref}", which the scope holds. List it in updates.'
                    )
            known.update(op.writes)

    def run(
        self, scope: Scope, feeds: Feeds | None = None, start: int = 0, stop: int | None = None
    ) -> dict[str, Tensor]:
        """Run the ops from `start` to before `stop`, and return those outputs of the net that exist by then.

        A run that does not start at 0 goes on from what the last one left in the scope.
        """
        self.verify()
        start, stop = self._position(start), len(self) if stop is None else self._position(stop)
        if start > stop:
            raise RunError(f"start is {start} and stop is {stop}, but a program only runs forwards.")
        state = state_of(scope)
        with state.claim():
            last = state.runs.get(self._engine.key) if start else None
            carried = last.values.carry(last.values.kept.views) if last else Carried({})
            ops = self._ops[start:stop]
            if is_half(state.dtype):
                ops = [self._in_half_types.get(op, op) for op in ops]
            request = _RunOps(tuple(ops), start)
            return self._engine.run(request, state, feeds, carried=carried, stored=self._solver_state(state))[0]

    def _solver_state(self, scope: ScopeState) -> SolverState:
        """The program's own update history in the scope, with the rate set and the frozen parameters marked."""
        binding = self._engine.bind(scope)
        if (state := self._states.get(scope)) is None:
            state = self._states[scope] = SolverState(binding, scope, self._optimizer)
        state.frozen = frozenset(ref for ref, owner in self._owners.items() if owner in binding.frozen)
        state.frozen |= {refs.master(ref.subject) for ref in binding.frozen}
        if self._optimizer:
            state.set_rate(step_size(self._optimizer, int(state[refs.ITERATION])))
        return state

    def _refs(self, names: Iterable[str]) -> tuple[Ref, ...]:
        if not isinstance(names, Iterable | None):
            raise DefinitionError(f'reads, writes and updates are lists of names, such as ["fc"], not {names!r}.')
        return tuple(map(self._ref, name_list(names) or ()))

    def _ref(self, name: str) -> Ref:
        """What a user's name means. One that the program does not know is a new blob, or the diff of one."""
        if not isinstance(name, str):
            raise DefinitionError(f'An op names its values by strings, such as "fc" or "diff(fc)", not {name!r}.')
        if name not in self._named:
            is_diff = name.startswith("diff(") and name.endswith(")")
            return refs.diff(name.removeprefix("diff(").removesuffix(")")) if is_diff else refs.blob(name)
        meanings = self._named[name].difference(refs.AMBIENT)
        if not meanings:
            raise DefinitionError(f'"{name}" belongs to the engine, and an added op cannot use it. Leave it out.')
        if len(meanings) > 1:
            raise DefinitionError(f'"{name}" names both a blob and another value of the program. Rename the blob.')
        return meanings.pop()

    def _position(self, index: int) -> int:
        if not isinstance(index, int) or not -len(self) <= index <= len(self):
            raise RunError(f"The program has {len(self)} ops, so {index!r} is no index into it.")
        return index + len(self) if index < 0 else index


def _shown(op: Op) -> ProgramOp:
    reads, writes, updates = (tuple(map(str, group)) for group in (op.reads, op.writes, op.updates))
    return ProgramOp(op.kind, op.name, op.type, reads, writes, updates)


class _RunOps(NamedTuple):
    """The request of `Program.run`."""

    ops: tuple[Op, ...]
    start: int

    def job(self, inputs: Inputs) -> Job:
        values = [inputs.graph.value(name, prefer_input=True) for name in inputs.feeds]
        fed = [refs.blob(value) for value in values]
        ops = feed_ops(inputs.graph, values, copy=True)
        for op in self.ops:
            if op.type in ("Feed", "InitialState"):
                if op.writes[0] in fed or op.writes[0] in inputs.carried:
                    continue  # an input that is there, now or from before, needs its op no more
            elif replaced := [ref for ref in op.writes if ref in fed]:
                raise RunError(f'"{replaced[0]}" is fed, but {op} would replace it. Start after that op.')
            ops.append(op)
            if refs.RATE in op.reads and not op.between_plans:  # in the plan, as a later op of the user's may fail
                ops.append(Op("update", op.name, op.type, _count, updates=(refs.ITERATION,)))

        there = {*inputs.carried, *map(refs.fed, fed), *refs.AMBIENT}
        for ref in unwritten(ops):
            if ref not in there and not ref.is_stored:
                otherwise = f", or first run the ops before {self.start} in this scope" if self.start else ""
                raise RunError(f'These ops need "{ref.subject if ref.kind == "fed" else ref}". Feed it{otherwise}.')
        present = {*inputs.carried, *(ref for op in ops for ref in op.writes)}
        returns = {name: refs.blob(name) for name in inputs.graph.outputs if refs.blob(name) in present}
        return Job(ops, fed, returns, keep=present, leaves="blobs")


def _count(setting: Setting, iteration: Tensor) -> list[Tensor]:
    iteration.add_(1)
    return []


def _call(
    op: Op, graph: ReferenceType[Graph], scope: ScopeState, earlier: Result, setting: Setting, values: list[Any]
) -> Carried:
    """Run a user's op. The scope shows the values so far: to its function, and to a new start if that fails."""
    scope.set_run(graph, Run(earlier))
    with scope.shared.lock, as_outside():
        results = as_list(op.run(*values))
    if op.writes and len(results) != len(op.writes):
        raise RunError(f"It returned {len(results)} value(s) for {list(map(str, op.writes))}.")
    written = {ref: torch.as_tensor(value).detach().clone() for ref, value in zip(op.writes, results, strict=False)}
    for ref, value in written.items():
        if ref.kind != "diff":
            continue
        name = refs.blob(ref.subject)
        blob = written.get(name, earlier.value(name) if earlier.has(name) else None)
        if blob is not None and blob.shape != value.shape:
            raise RunError(f'It gave "{ref}" the shape {tuple(value.shape)}, but the blob has {tuple(blob.shape)}.')
    return Carried(written)
