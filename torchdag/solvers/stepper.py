"""The part of a Solver that makes single iterations, for a net or for several in one scope."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchdag import limits
from torchdag.errors import DefinitionError, RunError
from torchdag.graph.backward import diff_flow
from torchdag.graph.parameters import Parameter
from torchdag.net import Net
from torchdag.runtime.feeds import Feeds, by_name, name_list, take_feeds
from torchdag.runtime.ops import op as names
from torchdag.runtime.ops.from_graph import backward_ops
from torchdag.runtime.ops.op import Op
from torchdag.runtime.params import Binding
from torchdag.runtime.plan.cache import PlanCache
from torchdag.runtime.plan.plan import Plan
from torchdag.runtime.plan.record import Request
from torchdag.runtime.plan.stages import new_plan
from torchdag.runtime.results import Run
from torchdag.runtime.runner import enter, require_scope
from torchdag.scope import Cursor, Scope, plain_tensors
from torchdag.solvers.buckets import Reducer
from torchdag.solvers.optimizers import Optimizer
from torchdag.solvers.team import Team
from torchdag.solvers.update import SolverState, update_ops, zero_op

Batch = Feeds | Sequence[Any]


class Stepper:
    def __init__(
        self, net: Net | Sequence[Net], scope: Scope, optimizer: Optimizer, iter_size: int, clip_gradients: float | None
    ) -> None:
        self._nets = list(net) if isinstance(net, Sequence) else [net]
        if not self._nets or not all(isinstance(item, Net) for item in self._nets):
            raise DefinitionError(f"A Solver takes a Net, or a list of them, not {net!r}.")
        if not isinstance(optimizer, Optimizer):
            raise DefinitionError(f"A Solver takes an optimizer such as torchdag.SGD(lr=0.01), not {optimizer!r}.")
        if not (isinstance(iter_size, int) and iter_size > 0):
            raise DefinitionError(f"iter_size must be a whole number of 1 or more, not {iter_size!r}.")
        limits.ITER_SIZE.check(iter_size, "iter_size")
        if clip_gradients is not None and not clip_gradients > 0:
            raise DefinitionError(f"clip_gradients must be above 0, or None for no clipping, not {clip_gradients!r}.")
        self._scope, self._optimizer, self._iter_size, self._clip = (
            require_scope(scope),
            optimizer,
            iter_size,
            clip_gradients,
        )
        for item in self._nets:
            item.init(scope)
        self._state = SolverState(Binding([item._graph for item in self._nets], scope), scope, optimizer)
        self._plans = PlanCache()
        self._version, self._frozen = -1, frozenset[str]()
        self._losses: deque[float] = deque()  # those that `solve` averages
        self._team: Team | None = None
        self._reducer: Reducer | None = None
        self._reducers: dict[frozenset[str], Reducer] = {}  # by what is frozen
        self._steered: tuple[float, int] | None = None  # lr and the scope's version, as the other ranks last heard
        self.iteration = 0

    def _join(self, group: Any) -> None:
        """Before the first iteration: become one rank of a process group."""
        if group is None:
            return
        self._team = team = Team(group, self._scope.device)
        team.require_reach(
            [self._scope.device, *(blob.block.data.device for blob in self._state.binding.blobs.values())]
        )
        parameters = [(item.slot, item.shape, item.lr_mult, item.decay_mult) for item in self._state.parameters]
        team.require_same("their parameters or dtype", (parameters, self._scope.dtype))
        update = (
            repr(replace(self._optimizer, schedule=None)),
            self._iter_size,
            self._clip,
        )  # a function cannot be compared
        team.require_same("their optimizer, its settings, iter_size or clip_gradients", update)
        for cursor in self._cursors():
            cursor.rank, cursor.ranks = team.rank, team.size
        self._follow_root()

    def _cursors(self) -> list[Cursor]:
        nodes = (node for net in self._nets for node in net._graph.nodes if node.layer.dynamic)
        return [self._scope._cursor(node.cursor_key) for node in nodes]

    def _follow_root(self) -> None:
        """Take the root's parameters, history and place in the run."""
        if (team := self._team) is None:
            return
        family, cursors = self._scope._family, self._cursors()
        place = self.iteration, family.draws, [cursor.calls for cursor in cursors]
        self.iteration, (seed, key), calls = team.from_root(lambda: place)
        family.draws = seed, key + (team.rank << 48)  # one order for the data, but dropout masks of its own
        for cursor, count in zip(cursors, calls, strict=True):
            cursor.calls = count
        with family.lock:
            team.broadcast(self._state.tensors())
        self._steer(team)

    def _agree(self, requests: set[str]) -> set[str]:
        """What any rank asks for. Callbacks run on the root alone, so the others also hear how they have steered it."""
        if (team := self._team) is None:
            return requests
        has_news = team.rank == 0 and self._steered != (self.lr, self._scope._family.version)
        if "steer" in (requests := team.agree(requests | {"steer"} if has_news else requests)):
            self._steer(team)
        return requests

    def _steer(self, team: Team) -> None:
        """Take the root's `lr`, and freeze what it has frozen."""
        scope = self._scope
        slots = [slot for net in self._nets for slot in net._graph.slots]
        self.lr, frozen = team.from_root(lambda: (self.lr, set(filter(scope._is_frozen, slots))))
        for slot in (slot for slot in slots if scope._is_frozen(slot) != (slot in frozen)):
            scope._set_frozen(*slot, slot in frozen)
        self._steered = self.lr, scope._family.version

    @property
    def net(self) -> Net:
        """The net, or the first of several."""
        return self._nets[0]

    @property
    def scope(self) -> Scope:
        return self._scope

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @property
    def rate(self) -> float:
        """The learning rate of the next iteration: `lr` times the schedule's factor."""
        return self._optimizer._rate(self.iteration)

    @property
    def lr(self) -> float:
        """The base learning rate. It may be set between iterations."""
        return self._optimizer.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._optimizer = replace(self._optimizer, lr=value)

    def step(self, *batches: Batch, outputs: Iterable[str] | None = None) -> dict[str, Tensor]:
        """One iteration from zero diffs: forward and backward for each batch, then the update.

        A batch is a mapping, or a sequence in the order of `net.inputs`. Returns the net's outputs, or the blobs in
        `outputs`, from before the update: scalars averaged over the batches, others from the last one.
        """
        return self._step(batches, name_list(outputs), None, False)

    def _step_with_loss(self, batches: Sequence[Batch], debug: bool) -> tuple[dict[str, Tensor], float]:
        losses: list[float] = []
        return self._step(batches, None, losses, debug), sum(losses) / len(losses)

    def _step(
        self, batches: Sequence[Batch], wanted: Sequence[str] | None, losses: list[float] | None, debug: bool
    ) -> dict[str, Tensor]:
        if len(self._nets) > 1:
            raise RunError("A solver of several nets cannot step. Call forward and backward on each, then update().")
        if len(batches) != self._iter_size:
            if batches or self.net.inputs:
                raise RunError(
                    f"step takes iter_size = {self._iter_size} batch(es), but got {len(batches)}. A batch is one "
                    f"argument: a mapping or a sequence with the inputs {self.net.inputs}."
                )
            batches = ({},) * self._iter_size
        with enter(self._scope):
            self._prepare()
            if (last := self._iter_size - 1) == 0:
                results = self._run(batches[0], wanted, True, True, losses, debug)
            else:
                results = _combine(
                    [self._run(batch, wanted, i == 0, i == last, losses, debug) for i, batch in enumerate(batches)]
                )
            self.iteration += 1
            return results

    def update(self) -> None:
        """After backward calls of your own: clip, decay, apply, and zero the diffs."""
        with enter(self._scope):
            self._prepare()
            if (plan := self._plans.get(self._frozen)) is None:
                plan = self._plans.add(self._frozen, self._plan(Request(self._with_update([]), {}), False))
            plan.run(self._scope, [], self._state)
            self.iteration += 1

    def _prepare(self) -> None:
        self._state.rate[0] = self._optimizer._step_size(self.iteration)
        if self._version != self._scope._family.version:
            binding = Binding([net._graph for net in self._nets], self._scope)
            self._version, self._frozen = binding.version, binding.frozen
        if self._team is not None:
            if self._frozen not in self._reducers:
                self._reducers[self._frozen] = Reducer(self._team, self._trained(), self._state.binding)
            self._reducer = self._reducers[self._frozen]
            self._reducer.reset()

    def _trained(self) -> list[Parameter]:
        return [item for item in self._state.parameters if item.lr_mult and names.param(item.slot) not in self._frozen]

    def _run(
        self,
        batch: Batch,
        wanted: Sequence[str] | None,
        first: bool,
        last: bool,
        losses: list[float] | None,
        debug: bool,
    ) -> dict[str, Tensor]:
        feeds = batch if type(batch) is dict else as_feeds(self.net, batch)
        tensors, signature = take_feeds(feeds)
        key = (signature, wanted, first, last, debug, self._frozen)
        if (plan := self._plans.get(key)) is None:
            plan = self._plans.add(key, self._plan(self._request(by_name(feeds, tensors), wanted, first, last), debug))
        runner = self._nets[0]._runner
        runner.forget(self._scope)
        outputs, result = plan.run(self._scope, tensors, self._state)
        self._scope._runs[runner.key] = Run(None, result)
        if losses is not None:
            losses.append(result.tensor(names.LOSS).item())
        return outputs

    def _request(self, feeds: dict[str, Tensor], wanted: Sequence[str] | None, first: bool, last: bool) -> Request:
        graph = self.net._graph
        cut, ops, fed, returns = self.net._runner.forward_part(feeds, wanted, whole=True, saving=True, copy=False)
        if not cut.loss_weights:
            raise RunError("The net has no loss to minimise. Add a loss layer, or give a top a loss_weight.")
        learned = self._trained()
        if first:
            ops.append(zero_op(learned))
        ops += backward_ops(graph, cut, diff_flow(graph, cut, (), (), set(learned)), ())
        if last:
            ops = self._with_update(ops)
        return Request(ops, fed, keep={names.LOSS}, returns=returns, frozen=self._frozen)

    def _with_update(self, ops: list[Op]) -> list[Op]:
        parameters, ranks = self._state.parameters, self._team.size if self._team else 1
        if self._reducer is not None:
            ops = self._reducer.woven_into(ops)
        # The ranks' diffs come summed, and it is their mean that is clipped.
        ops += update_ops(self._optimizer, self._trained(), self._iter_size * ranks, self._clip and self._clip * ranks)
        if any(net._graph.force_backward for net in self._nets):  # which gives diffs even to those with lr_mult 0
            ops.append(zero_op([item for item in parameters if item.learned and not item.lr_mult]))
        return ops

    def _plan(self, request: Request, debug: bool) -> Plan:
        definition = replace(self.net._definition, debug_info=True) if debug else self.net._definition
        return new_plan(request, self._scope, self._state, definition, self._plans)


def as_feeds(net: Net, batch: Batch) -> Feeds:
    if isinstance(batch, Mapping):
        return batch
    inputs = net.inputs
    values = batch if isinstance(batch, Sequence) else [batch]
    if not len(net._graph.required_inputs) <= len(values) <= len(inputs):
        raise RunError(f"A batch needs {len(inputs)} value(s), for the inputs {inputs}, but has {len(values)}.")
    return dict(zip(inputs, values, strict=False))


def _combine(results: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    with plain_tensors():
        return {
            name: value if value.dim() else torch.stack([result[name] for result in results]).mean()
            for name, value in results[-1].items()
        }
