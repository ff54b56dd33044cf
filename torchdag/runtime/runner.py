"""A net's calls against a scope. Each finds or makes the plan for its request, and replays it.

Small nets spend much of a call here, so the paths that find a plan do as little as they can.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.backward import default_parameters, diff_flow, refuse_index_gradients
from torchdag.graph.cut import Cut, cut_graph, loss_weights
from torchdag.graph.graph import Graph
from torchdag.runtime import op as names
from torchdag.runtime.feeds import Feeds, by_name, name_list, take_feeds
from torchdag.runtime.op import Op
from torchdag.runtime.params import Binding
from torchdag.runtime.plan import Plan, Request
from torchdag.runtime.programs import backward_ops, feed_ops, forward_ops, given, loss_op, seed_feed_ops
from torchdag.runtime.runs import Run
from torchdag.scope import Scope, plain_tensors

MAX_PLANS = 64  # for one net in one family of scopes


class PlanCache:
    """The most recently used plans."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}
        self._clock = itertools.count()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Plan | None:
        if (plan := self._plans.get(key)) is not None:
            plan.last_used = next(self._clock)
        return plan

    def add(self, key: Hashable, plan: Plan) -> Plan:
        with self._lock:
            if len(self._plans) >= MAX_PLANS:
                del self._plans[min(self._plans, key=lambda key: self._plans[key].last_used)]
            plan.last_used = next(self._clock)
            return self._plans.setdefault(key, plan)


def require_scope(scope: Scope) -> Scope:
    if not isinstance(scope, Scope):
        raise RunError(f"This call needs a torchdag.Scope to work in, but got a {type(scope).__name__}.")
    return scope


def enter(scope: Scope) -> None:
    """Claim a scope for one call; the caller releases `scope._busy`."""
    if not require_scope(scope)._busy.acquire(False):
        raise RunError("Another call is running in this scope. Give each thread its own scope.child().")


class Runner:
    """It has no state of its own: plans, parameters and values are all found through the scope."""

    def __init__(self, graph: Graph, disabled: frozenset[str]) -> None:
        self.graph, self.disabled = graph, disabled
        self.key = weakref.ref(self)  # so that a scope does not keep a net alive

    def bind(self, scope: Scope) -> tuple[Binding, PlanCache]:
        """The parameters that the scope sees, and its family's plans."""
        while not scope._params and scope._parent is not None:
            scope = scope._parent
        family = scope._family
        if scope._bindings is None:
            scope._bindings = weakref.WeakKeyDictionary()
        found = scope._bindings.get(self)
        if found is None or found[0].version != family.version:
            with family.lock:
                found = Binding([self.graph], scope), family.plans.setdefault(self, PlanCache())
                scope._bindings[self] = found
        return found

    def forward(
        self, scope: Scope, feeds: Feeds | None, outputs: Iterable[str] | None, keep: bool
    ) -> dict[str, Tensor]:
        enter(scope)
        try:
            binding, plans = self.bind(scope)
            tensors, signature = take_feeds(feeds)
            wanted = name_list(outputs)
            key = (keep, signature, wanted)
            if (plan := plans.get(key)) is None:
                plan = plans.add(key, self._plan_forward(scope, binding, by_name(feeds, tensors), wanted, keep))
            if not keep:
                return plan.run(scope, tensors, binding)[0]
            self.forget(scope)
            returned, result = plan.run(scope, tensors, binding)
            scope._runs[self.key] = Run(plan.detail, result)
            return returned
        finally:
            scope._busy.release()

    def forget(self, scope: Scope) -> None:
        """Drop the last run before the next, which can then have its memory."""
        if scope._runs.pop(self.key, None) is None:
            for key in [key for key in scope._runs if key() is None]:
                del scope._runs[key]

    def backward(self, scope: Scope, diffs: Feeds | None, wrt: Iterable[str] | None) -> dict[str, Tensor]:
        enter(scope)
        try:
            run = self.last_run(scope, "backward")
            binding, plans = self.bind(scope)
            tensors, signature = take_feeds(diffs)
            wanted = name_list(wrt) or ()
            key = (run.values.plan, signature, wanted)
            if (plan := plans.get(key)) is None:
                plan = plans.add(key, self._plan_backward(scope, binding, run, by_name(diffs, tensors), wanted))
            run.diffs, run.zeros = None, {}
            returned, run.diffs = plan.run(scope, tensors + run.values.bases, binding)
            if len(returned) < len(wanted):
                with plain_tensors():
                    zeros = {
                        name: torch.zeros(shape, dtype=scope.dtype, device=scope.device) for name, shape in plan.detail
                    }
                returned = {name: returned[name] if name in returned else zeros[name] for name in wanted}
            return returned
        finally:
            scope._busy.release()

    def last_run(self, scope: Scope, action: str) -> Run:
        run = require_scope(scope)._runs.get(self.key)
        if not isinstance(run, Run):
            raise RunError(f"{action} needs a forward of this net in this scope first; predict keeps nothing for it.")
        return run

    def forward_part(
        self, feeds: dict[str, Tensor], wanted: Sequence[str] | None, *, losses: bool, saving: bool, copy: bool
    ) -> tuple[Cut, list[Op], dict[str, Tensor], dict[str, str]]:
        """The cut, the ops, their feeds and the values to return."""
        graph = self.graph
        values = {graph.value(name, prefer_input=True): tensor for name, tensor in feeds.items()}
        returns = {name: graph.value(name) for name in (graph.outputs if wanted is None else wanted)}
        targets = [*returns.values(), *(loss_weights(graph) if losses and wanted is None else ())]
        cut = cut_graph(graph, values, targets, sinks=wanted is None)
        ops = [*feed_ops(graph, values, copy=copy), *forward_ops(graph, cut, saving=saving)]
        if losses:
            ops.append(loss_op(cut.loss_weights))
        return cut, ops, {names.fed(value): tensor for value, tensor in values.items()}, returns

    def _plan_forward(
        self, scope: Scope, binding: Binding, feeds: dict[str, Tensor], wanted: Sequence[str] | None, keep: bool
    ) -> Plan:
        cut, ops, fed, returns = self.forward_part(feeds, wanted, losses=keep, saving=keep, copy=keep)
        kept: Collection[str] = ()
        if keep:
            kept = {
                *self.graph.blobs,
                *cut.fed,
                *cut.loss_weights,
                names.LOSS,
                *(names.saved(node.name) for node in cut.nodes),
            }
        plan = Plan(Request(ops, fed, keep=kept, returns=returns), scope, binding, self.disabled)
        plan.detail = cut
        return plan

    def _plan_backward(
        self, scope: Scope, binding: Binding, run: Run, diffs: dict[str, Tensor], wanted: Sequence[str]
    ) -> Plan:
        graph, cut = self.graph, run.cut
        if cut is None:
            raise RunError(
                "backward needs a forward of this net in this scope first; Solver.step keeps nothing for it."
            )
        seeds = {graph.value(name): tensor for name, tensor in diffs.items()}
        wrt = {name: graph.value(name, prefer_input=True) for name in wanted}
        shapes: dict[str, Any] = {}
        for value in (*seeds, *wrt.values()):
            if (view := run.values.plan.kept.get(value)) is None:
                raise RunError(f'The last forward did not compute "{value}". Add it to that call\'s outputs.')
            shapes[value] = view.shape
        for value, tensor in seeds.items():
            if tensor.shape != shapes[value]:
                raise RunError(
                    f'The diff for "{value}" has the shape {tuple(tensor.shape)}, but the blob has {shapes[value]}.'
                )
        if not seeds and not cut.loss_weights:
            cause = "the last forward's outputs left the losses out" if loss_weights(graph) else "the net has no loss"
            raise RunError(
                f"backward has nothing to start from, as {cause}. "
                f'Give it the diff of a blob: net.backward(scope, {{"{(graph.outputs or ("top",))[-1]}": diff}}).'
            )
        refuse_index_gradients(graph, cut, wrt.values())

        flow = diff_flow(graph, cut, seeds, wrt.values(), default_parameters(graph))
        ops = [*seed_feed_ops(seeds), *backward_ops(graph, cut, flow, seeds)]
        written = {name for op in ops for name in op.writes}
        request = Request(
            ops,
            {names.fed(given(value)): tensor for value, tensor in seeds.items()},
            earlier=[run.values],
            keep={names.diff(value) for value in graph.blobs},
            returns={name: names.diff(value) for name, value in wrt.items() if names.diff(value) in written},
        )
        plan = Plan(request, scope, binding, self.disabled)
        plan.detail = [(name, shapes[value]) for name, value in wrt.items() if name not in request.returns]
        return plan
