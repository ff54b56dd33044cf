"""The part of a Solver that makes single iterations, for a net or for several in one scope."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchdag.errors import DefinitionError, RunError
from torchdag.graph.backward import diff_flow
from torchdag.graph.parameters import Parameter
from torchdag.net import Net
from torchdag.runtime import op as names
from torchdag.runtime.cache import PlanCache
from torchdag.runtime.feeds import Feeds, by_name, name_list, take_feeds
from torchdag.runtime.op import Op
from torchdag.runtime.params import Binding
from torchdag.runtime.plan import Plan
from torchdag.runtime.programs import backward_ops
from torchdag.runtime.request import Request
from torchdag.runtime.runner import enter, require_scope
from torchdag.runtime.runs import Run
from torchdag.runtime.stages import new_plan
from torchdag.scope import Scope, plain_tensors
from torchdag.solvers.rules import UpdateRule
from torchdag.solvers.update import SolverState, update_ops, zero_op

Batch = Feeds | Sequence[Any]


class Stepper:
    def __init__(
        self, net: Net | Sequence[Net], scope: Scope, rule: UpdateRule, iter_size: int, clip_gradients: float | None
    ) -> None:
        self._nets = list(net) if isinstance(net, Sequence) else [net]
        if not self._nets or not all(isinstance(item, Net) for item in self._nets):
            raise DefinitionError(f"A Solver takes a Net, or a list of them, not {net!r}.")
        if not isinstance(rule, UpdateRule):
            raise DefinitionError(f"A Solver takes an update rule such as torchdag.SGD(lr=0.01), not {rule!r}.")
        if not (isinstance(iter_size, int) and iter_size > 0):
            raise DefinitionError(f"iter_size must be a whole number of 1 or more, not {iter_size!r}.")
        if clip_gradients is not None and not clip_gradients > 0:
            raise DefinitionError(f"clip_gradients must be above 0, or None for no clipping, not {clip_gradients!r}.")
        self._scope, self._rule, self._iter_size, self._clip = require_scope(scope), rule, iter_size, clip_gradients
        for item in self._nets:
            item.init(scope)
        self._state = SolverState(Binding([item._graph for item in self._nets], scope), scope, rule)
        self._plans = PlanCache()
        self._version, self._frozen = -1, frozenset[str]()
        self._losses: deque[float] = deque()  # those that `solve` averages
        self.iteration = 0

    @property
    def net(self) -> Net:
        """The net, or the first of several."""
        return self._nets[0]

    @property
    def scope(self) -> Scope:
        return self._scope

    @property
    def rule(self) -> UpdateRule:
        return self._rule

    @property
    def rate(self) -> float:
        """The learning rate of the next iteration: `lr` times the schedule's factor."""
        return self._rule.rate(self.iteration)

    @property
    def lr(self) -> float:
        """The base learning rate. It may be set between iterations."""
        return self._rule.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._rule = replace(self._rule, lr=value)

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
                plan = self._plans.add(self._frozen, self._plan(Request(self._update_ops(), {}), False))
            plan.run(self._scope, [], self._state)
            self.iteration += 1

    def _prepare(self) -> None:
        self._state.rate[0] = self._rule.step_size(self.iteration)
        if self._version != self._scope._family.version:
            binding = Binding([net._graph for net in self._nets], self._scope)
            self._version, self._frozen = binding.version, binding.frozen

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
            ops += self._update_ops()
        return Request(ops, fed, keep={names.LOSS}, returns=returns, frozen=self._frozen)

    def _update_ops(self) -> list[Op]:
        parameters = self._state.parameters
        ops = update_ops(self._rule, self._trained(), self._iter_size, self._clip)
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
