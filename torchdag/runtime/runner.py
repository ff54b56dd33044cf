"""A net's calls against a scope. Each finds or makes the plan for its request, and replays it.

Small nets spend much of a call here, so the paths that find a plan do as little as they can.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.cut import Cut, cut_graph, loss_weights
from torchdag.graph.graph import Graph
from torchdag.graph.ranges import Stretch, find_stretch
from torchdag.layers.definition import NetDef
from torchdag.runtime.backward_request import backward_request
from torchdag.runtime.feeds import Feeds, by_name, name_list, take_feeds
from torchdag.runtime.ops import op as names
from torchdag.runtime.ops.from_graph import feed_ops, forward_ops, loss_op
from torchdag.runtime.ops.op import Op
from torchdag.runtime.params import Binding
from torchdag.runtime.plan.cache import PlanCache
from torchdag.runtime.plan.plan import Plan
from torchdag.runtime.plan.record import Request
from torchdag.runtime.plan.stages import new_plan
from torchdag.runtime.results import Run
from torchdag.runtime.resume import resume
from torchdag.scope import Scope, plain_tensors


def require_scope(scope: Scope) -> Scope:
    if not isinstance(scope, Scope):
        raise RunError(f"This call needs a torchdag.Scope to work in, but got a {type(scope).__name__}.")
    return scope


def enter(scope: Scope) -> AbstractContextManager[Any]:
    """Claims a scope for one call. It is the bare lock, because only `with` on that is safe against Ctrl-C."""
    if require_scope(scope)._busy.locked():
        raise RunError("Another call is running in this scope. Give each thread its own scope.child().")
    return scope._busy


class Runner:
    """It has no state of its own: plans, parameters and values are all found through the scope."""

    def __init__(self, graph: Graph, definition: NetDef) -> None:
        self.graph, self.definition = graph, definition
        self.key = weakref.ref(self)  # so that a scope does not keep a net alive

    def bind(self, scope: Scope) -> tuple[Binding, PlanCache]:
        """The parameters that the scope sees, and its family's plans."""
        while not (scope._params or scope._frozen) and scope._parent is not None:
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
        with enter(scope):
            binding, plans = self.bind(scope)
            tensors, signature = take_feeds(feeds)
            wanted = name_list(outputs)
            key = (keep, signature, wanted, binding.frozen)
            if (plan := plans.get(key)) is None:
                plan = plans.add(key, self._plan_forward(scope, by_name(feeds, tensors), wanted, keep))
            if not keep:
                return plan.run(scope, tensors, binding)[0]
            self.forget(scope)
            returned, result = plan.run(scope, tensors, binding)
            scope._runs[self.key] = Run(plan.detail, result)
            return returned

    def forward_stretch(
        self, scope: Scope, feeds: Feeds | None, outputs: Iterable[str] | None, keep: bool, ends: tuple[Any, Any]
    ) -> dict[str, Tensor]:
        """What enters the layers is fed, or else taken from the last forward."""
        with enter(scope):
            graph, (binding, plans) = self.graph, self.bind(scope)
            stretch = find_stretch(graph, *ends)
            before, after = stretch.values_at(stretch.first), stretch.values_at(stretch.stop)
            fed = {
                before.get(name) or graph.value(name, prefer_input=True): tensor
                for name, tensor in by_name(feeds, take_feeds(feeds)[0]).items()
            }
            carried, sessions, cut = self._carried(scope, stretch, frozenset(fed))
            for value in (value for value in stretch.entering if value not in fed and value not in carried):
                raise RunError(
                    f'These layers read "{graph.blob_names.get(value, value)}", which was not fed and which no forward '
                    "in this scope has kept as they need it. Feed it, or start at an earlier layer."
                )
            stretch.refuse_unread(fed)
            ops = [*feed_ops(graph, fed, copy=keep), *forward_ops(graph, Cut(stretch.nodes, cut.fed, {}), saving=keep)]
            ops += [loss_op(cut.loss_weights)] * keep
            present = {*carried, *(name for op in ops for name in op.writes)}
            wanted = name_list(outputs)
            returns = {
                name: after.get(name) or graph.value(name) for name in (stretch.leaving if wanted is None else wanted)
            }
            for name in (name for name, value in returns.items() if value not in present):
                raise RunError(f'"{name}" is not computed up to layer "{graph.nodes[stretch.stop - 1].name}".')

            values = carried | {names.fed(value): tensor for value, tensor in fed.items()}
            request = Request(ops, values, keep=present if keep else (), returns=returns, frozen=binding.frozen)
            key = stretch.first, stretch.stop, keep, cut.fed
            returned, result = resume(request, key, scope, binding, plans, self.definition)
            if keep:
                self.forget(scope)
                scope._runs[self.key] = run = Run(cut, result)
                run.aliases, run.sessions = after, sessions
            return returned

    def _carried(
        self, scope: Scope, stretch: Stretch, fed: frozenset[str]
    ) -> tuple[dict[str, Any], dict[str, Any], Cut]:
        """What the last forward left of the earlier layers, and the cut that they make with the stretch."""
        run, earlier = scope._runs.get(self.key), self.graph.nodes[: stretch.first]
        carried, sessions, nodes = dict[str, Any](), dict[str, Any](), list(stretch.nodes)
        if isinstance(run, Run) and run.cut is not None:
            done = {node.name for node in earlier} - {node.name for node in stretch.nodes}
            tops = {top for node in earlier if node.name in done for top in node.tops}
            # An input may be declared anywhere, and is there from the first layer on.
            tops = tops.union(self.graph.required_inputs.values() if earlier else ()) - fed
            carried, sessions = run.carried({*tops, *map(names.saved, done)})
            positions = {node.name: index for index, node in enumerate(self.graph.nodes)}
            nodes += [node for node in run.cut.nodes if node.name in done]
            nodes.sort(key=lambda node: positions[node.name])
            fed |= run.cut.fed & tops
        present = {*carried, *fed, *(top for node in stretch.nodes for top in node.tops)}
        weights = {top: weight for top, weight in loss_weights(self.graph).items() if top in present}
        return carried, sessions, Cut(nodes, fed, weights)

    def forget(self, scope: Scope) -> None:
        """Drop the last run before the next, which can then have its memory."""
        if scope._runs.pop(self.key, None) is None:
            for key in [key for key in scope._runs if key() is None]:
                del scope._runs[key]

    def backward(
        self, scope: Scope, diffs: Feeds | None, wrt: Iterable[str] | None, ends: tuple[Any, Any]
    ) -> dict[str, Tensor]:
        with enter(scope):
            run = self.last_run(scope, "backward")
            binding, plans = self.bind(scope)
            tensors, signature = take_feeds(diffs)
            wanted = name_list(wrt)
            key = (run.values.plan, signature, wanted, ends, binding.frozen)
            if (plan := plans.get(key)) is None:
                request, shapes = backward_request(self.graph, run, by_name(diffs, tensors), wanted, ends, binding)
                plan = Plan(request, scope, binding, self.definition)
                plan.detail = shapes
                plan = plans.add(key, plan)
            run.diffs, run.zeros = None, {}
            returned, run.diffs = plan.run(scope, tensors + run.values.bases, binding)
            if len(returned) < len(plan.detail):
                with plain_tensors():
                    returned = {
                        name: returned[name]
                        if name in returned
                        else torch.zeros(shape, dtype=scope.dtype, device=scope.device)
                        for name, shape in plan.detail.items()
                    }
            return returned

    def last_run(self, scope: Scope, action: str) -> Run:
        run = require_scope(scope)._runs.get(self.key)
        if not isinstance(run, Run):
            raise RunError(f"{action} needs a forward of this net in this scope first; predict keeps nothing for it.")
        return run

    def forward_part(
        self, feeds: dict[str, Tensor], wanted: Sequence[str] | None, *, whole: bool, saving: bool, copy: bool
    ) -> tuple[Cut, list[Op], dict[str, Tensor], dict[str, str]]:
        """The cut, the ops, their feeds and the values to return. `whole` runs all losses, wanted or not."""
        graph = self.graph
        values = {graph.value(name, prefer_input=True): tensor for name, tensor in feeds.items()}
        returns = {name: graph.value(name) for name in (graph.outputs if wanted is None else wanted)}
        targets = [*returns.values(), *(loss_weights(graph) if saving and whole else ())]
        cut = cut_graph(graph, values, targets, sinks=whole)
        ops = [*feed_ops(graph, values, copy=copy), *forward_ops(graph, cut, saving=saving)]
        if saving:
            ops.append(loss_op(cut.loss_weights))
        return cut, ops, {names.fed(value): tensor for value, tensor in values.items()}, returns

    def _plan_forward(self, scope: Scope, feeds: dict[str, Tensor], wanted: Sequence[str] | None, keep: bool) -> Plan:
        binding, plans = self.bind(scope)
        cut, ops, fed, returns = self.forward_part(feeds, wanted, whole=wanted is None, saving=keep, copy=keep)
        kept: Collection[str] = ()
        if keep:
            kept = {
                *self.graph.blobs,
                *cut.fed,
                *cut.loss_weights,
                names.LOSS,
                *(names.saved(node.name) for node in cut.nodes),
            }
        request = Request(ops, fed, keep=kept, returns=returns, frozen=binding.frozen)
        plan = new_plan(request, scope, binding, self.definition, plans)
        plan.detail = cut
        return plan
