"""Program: a net's training iteration as a list of ops, to look at, to extend, and to run in parts."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch
from torch import Tensor

from torchdag.errors import DefinitionError, RunError, suggest
from torchdag.graph.backward import default_parameters, diff_flow
from torchdag.graph.cut import whole
from torchdag.graph.summary import align
from torchdag.net import Net
from torchdag.runtime.feeds import Feeds, by_name, name_list, take_feeds
from torchdag.runtime.ops import op as names
from torchdag.runtime.ops.evaluate import blaming
from torchdag.runtime.ops.from_graph import backward_ops, feed_ops, forward_ops, loss_op
from torchdag.runtime.ops.op import Op
from torchdag.runtime.plan.cache import PlanCache
from torchdag.runtime.plan.record import Request, unwritten
from torchdag.runtime.results import Run
from torchdag.runtime.resume import resume
from torchdag.runtime.runner import enter
from torchdag.scope import Scope, plain_tensors
from torchdag.solvers.optimizers import Optimizer
from torchdag.solvers.update import RATE, SolverState, history, update_ops

PYTHON = "Python"  # the type of a user's op


@dataclass
class _Training:
    """What a program keeps in a scope that it has run in."""

    stored: Any
    iteration: int = 0


class Program(Sequence[Op]):
    """The net's forward ops, then its backward ops if it has a loss, then the update if there is an `optimizer`.

    Each op has a `kind`, `name` and `type`, and the names of what it `reads`, `writes` anew and `updates` in place.
    """

    def __init__(self, net: Net, optimizer: Optimizer | None = None) -> None:
        if not isinstance(net, Net) or not isinstance(optimizer, Optimizer | None):
            raise DefinitionError("A Program takes a Net, and perhaps an optimizer such as torchdag.SGD(lr=0.01).")
        self._net, self._optimizer = net, optimizer
        graph, cut = net._graph, whole(net._graph)
        self._ops = [*feed_ops(graph, graph.required_inputs.values(), copy=True), *forward_ops(graph, cut, saving=True)]
        self._ops.append(loss_op(cut.loss_weights))
        self._ops += backward_ops(graph, cut, diff_flow(graph, cut, (), (), default_parameters(graph)), ())
        if optimizer is not None:
            self._ops += update_ops(
                optimizer, [parameter for parameter in graph.parameters if parameter.lr_mult], 1, None
            )
        self._owners: dict[str, str] = {}  # of all that the scope holds: the name of its parameter
        for parameter in graph.parameters:
            name, slots = names.param(parameter.slot), optimizer._history_size if optimizer and parameter.lr_mult else 0
            self._owners |= dict.fromkeys(
                [name, names.diff(name), *(history(parameter, i) for i in range(slots))], name
            )

    def __len__(self) -> int:
        return len(self._ops)

    @overload
    def __getitem__(self, index: int) -> Op: ...

    @overload
    def __getitem__(self, index: slice) -> Sequence[Op]: ...

    def __getitem__(self, index: int | slice) -> Op | Sequence[Op]:
        return self._ops[index]

    def __str__(self) -> str:
        rows = [
            (str(index), op.kind, op.name, op.type, *(", ".join(group) for group in (op.reads, op.writes, op.updates)))
            for index, op in enumerate(self._ops)
        ]
        lines = align([row[:4] for row in rows])
        width = max(map(len, lines))
        return "\n".join(
            f"{line:{width}}  "
            + "; ".join(
                f"{verb} {listed}"
                for verb, listed in zip(("reads", "writes", "updates"), row[4:], strict=True)
                if listed
            )
            for line, row in zip(lines, rows, strict=True)
        )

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
        reads, writes, updates = (name_list(group) or () for group in (reads, writes, updates))
        kind = self._ops[max(index - 1, 0)].kind
        self._ops.insert(
            index, Op(kind, name or getattr(function, "__name__", "op"), PYTHON, function, reads, writes, updates)
        )
        return index

    def verify(self) -> None:
        """Raise an error if an op uses what neither the scope nor an earlier op provides, or replaces a parameter."""
        known = {*self._outside(), *map(names.fed, self._net._graph.inputs.values())}
        everything = [name for op in self._ops for name in op.writes]
        for index, op in enumerate(self._ops):
            for name in (name for name in (*op.reads, *op.updates) if name not in known):
                hint = " A later op does; move this one after it." if name in everything else suggest(name, known)
                raise DefinitionError(f'Op {index}, "{op.name}", uses "{name}", which no earlier op writes.{hint}')
            for name in self._owners.keys() & op.writes:
                raise DefinitionError(
                    f'Op {index}, "{op.name}", writes "{name}", which the scope holds. List it in updates.'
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
        runner = self._net._runner
        with enter(scope):
            run = scope._runs.get(runner.key) if start else None
            values, sessions = run.carried(run.values.plan.kept) if isinstance(run, Run) else ({}, {})
            ops = self._take_feeds(feeds, self._ops[start:stop], values)
            for name in (name for name in unwritten(ops) if name not in values and name not in self._outside()):
                blob = name[4:-1] if name == names.fed(name[4:-1]) else name
                otherwise = f", or first run the ops before {start} in this scope" if start else ""
                raise RunError(f'These ops need "{blob}". Feed it{otherwise}.')
            return self._run(scope, ops, values, sessions)

    def _take_feeds(self, feeds: Feeds | None, ops: list[Op], values: dict[str, Any]) -> list[Op]:
        """Adds them to `values`. An input that is there, now or from before, needs its op no more."""
        graph = self._net._graph
        fed = {
            graph.value(name, prefer_input=True): tensor
            for name, tensor in by_name(feeds, take_feeds(feeds)[0]).items()
        }
        for op in ops:
            for value in fed.keys() & op.writes if op.type not in ("Feed", "InitialState") else ():
                raise RunError(f'"{value}" is fed, but {op} would replace it. Start after that op.')
        values |= {names.fed(value): tensor for value, tensor in fed.items()}
        there = {*fed, *values}
        rest = [op for op in ops if op.type not in ("Feed", "InitialState") or op.writes[0] not in there]
        return [*feed_ops(graph, fed, copy=True), *rest]

    def _run(self, scope: Scope, ops: list[Op], values: dict[str, Any], sessions: dict[str, Any]) -> dict[str, Tensor]:
        """The ops between those of the user are planned and replayed like any others."""
        runner, graph = self._net._runner, self._net._graph
        binding, _ = runner.bind(scope)
        if scope._bindings is None:
            scope._bindings = weakref.WeakKeyDictionary()
        if (training := scope._bindings.get(self)) is None:
            training = scope._bindings[self] = _Training(
                SolverState(binding, scope, self._optimizer) if self._optimizer else binding
            )
        plans = scope._family.plans.setdefault(self, PlanCache())
        frozen = frozenset(name for name, owner in self._owners.items() if owner in binding.frozen)

        for planned, own in _segments(ops):
            if self._optimizer:
                training.stored.rate[0] = self._optimizer._step_size(training.iteration)
            written = {name for op in planned for name in op.writes}
            present = written.union(name for name in values if name != names.fed(name[4:-1]))
            returns = {} if own else {name: name for name in graph.outputs if name in present}
            request = Request(planned, values, keep=present, returns=returns, frozen=frozen)
            key = tuple((op.name, op.type) if op.type == "Feed" else op for op in planned)
            returned, result = resume(request, key, scope, training.stored, plans, self._net._definition)
            training.iteration += any(RATE in op.reads for op in planned)
            runner.forget(scope)
            scope._runs[runner.key] = run = Run(None, result)
            run.diffs, run.sessions = result, {name: held for name, held in sessions.items() if name not in written}
            if own:
                values, sessions = run.carried(present)
                values |= _call(own, scope, values, training.stored)
        return returned

    def _position(self, index: int) -> int:
        if not isinstance(index, int) or not -len(self) <= index <= len(self):
            raise RunError(f"The program has {len(self)} ops, so {index!r} is no index into it.")
        return index + len(self) * (index < 0)

    def _outside(self) -> set[str]:
        return {*self._owners, names.RANDOM_KEY, names.SESSION, *([RATE] if self._optimizer else ())}


def _segments(ops: Iterable[Op]) -> Iterator[tuple[list[Op], Op | None]]:
    """Each run of built-in ops, with the user's op that follows it. The last has none."""
    planned: list[Op] = []
    for op in ops:
        if op.type == PYTHON:
            yield planned, op
            planned = []
        else:
            planned.append(op)
    yield planned, None


def _call(op: Op, scope: Scope, values: dict[str, Any], stored: Any) -> dict[str, Tensor]:
    with blaming(op), plain_tensors(), scope._family.lock:
        result = op.run(*(values[name] if name in values else stored[name] for name in (*op.reads, *op.updates)))
        if not op.writes:
            return {}
        results = list(result) if isinstance(result, list | tuple) else [] if result is None else [result]
        if len(results) != len(op.writes):
            raise RunError(f"It returned {len(results)} value(s) for {list(op.writes)}.")
        written = {
            name: torch.as_tensor(value).detach().clone() for name, value in zip(op.writes, results, strict=True)
        }
        for name, value in written.items():
            blob = values.get(name[5:-1]) if name == names.diff(name[5:-1]) else None
            if isinstance(blob, Tensor) and blob.shape != value.shape:
                raise RunError(
                    f'It gave "{name}" the shape {tuple(value.shape)}, but the blob has {tuple(blob.shape)}.'
                )
        return written
