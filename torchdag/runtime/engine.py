"""The engine: it takes a request, finds or makes its plan, and runs that against a scope.

Small nets spend much of a call here, so the path that finds a plan does as little as it can.
"""

import weakref
from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.graph import Graph
from torchdag.layers.definition import NetDef
from torchdag.runtime.feeds import Feeds, by_name, flatten, take_feeds
from torchdag.runtime.params import Binding, Stored
from torchdag.runtime.plan.cache import PlanCache
from torchdag.runtime.plan.job import Inputs, Job
from torchdag.runtime.plan.plan import Plan, plan_listener
from torchdag.runtime.refs import Ref
from torchdag.runtime.results import Carried, Result, Run
from torchdag.runtime.state import ScopeState, Shared


class Request(Protocol):
    """What a caller wants done. It must be hashable, and equal requests must make the same job of the same inputs."""

    def job(self, inputs: Inputs) -> Job:
        """Check the inputs and list the ops. The engine asks only when it has no plan yet."""


class Engine:
    """Runs requests on one graph. All that it holds are caches, whose entries go when their scopes do."""

    def __init__(self, graph: Graph, definition: NetDef) -> None:
        self.graph, self.definition = graph, definition
        self.key = weakref.ref(graph)  # of its runs in a scope, which must not keep the net alive
        self.plans: weakref.WeakKeyDictionary[Shared, PlanCache] = weakref.WeakKeyDictionary()
        self._bindings: weakref.WeakKeyDictionary[ScopeState, Binding] = weakref.WeakKeyDictionary()

    def run(
        self,
        request: Request,
        scope: ScopeState,
        feeds: Feeds | None = None,
        *,
        carried: Carried | None = None,
        earlier: Result | None = None,
        stored: Stored | None = None,
    ) -> tuple[dict[str, Tensor], Result]:
        """Run a request in a scope that the caller has claimed. Gives the tensors to return, and what was kept.

        Its ops read the caller's `feeds`, `carried` values, all that an `earlier` run kept, and the `stored` tensors,
        which by default are the scope's parameters.
        """
        if stored is None:
            stored = self.bind(scope)
        plan, tensors = self._find_plan(request, scope, stored, feeds, carried, earlier)
        # What this run replaces goes first, so that its memory can be used again.
        if plan.leaves == "blobs" and carried is None:
            scope.set_run(self.key, None)
        elif plan.leaves == "diffs":
            run = scope.runs[self.key]
            run.diffs, run.zeros = None, {}

        returned, result = plan.run(scope, stored, tensors, carried, earlier)
        while (stage := plan.next_stage) is not None:
            carried = stage.run_python(scope, stored, result)
            plan, tensors = self._find_plan(stage, scope, stored, None, carried, result)
            returned, result = plan.run(scope, stored, tensors, carried, result)

        if plan.leaves == "blobs":
            scope.set_run(self.key, Run(result))
        elif plan.leaves == "diffs":
            scope.runs[self.key].diffs = result
        return returned, result

    def _find_plan(
        self,
        request: Request,
        scope: ScopeState,
        stored: Stored,
        feeds: Feeds | None,
        carried: Carried | None,
        earlier: Result | None,
    ) -> tuple[Plan, list[Tensor]]:
        """The plan, and the tensors of the feeds and the carried values."""
        tensors, signature = take_feeds(feeds)
        values: Mapping[Ref, Any] = {}
        if carried is not None:
            values = carried.values
            signature += flatten(values, tensors)
        kept = None if earlier is None else earlier.kept
        # A listener is part of the key, so that it hears each plan being made.
        key: Any = type(request), request, signature, kept, stored.frozen, plan_listener.get()
        if (plans := self.plans.get(scope.shared)) is None:
            plans = self.plans.setdefault(scope.shared, PlanCache())
        if (plan := plans.get(key)) is None:
            inputs = Inputs(self.graph, by_name(feeds, tensors), values, earlier, stored)
            plan = plans.add(key, Plan(request.job(inputs), inputs, scope, self.definition))
        return plan, tensors

    def bind(self, scope: ScopeState) -> Binding:
        """The graph's parameters as the scope sees them."""
        while not (scope.params or scope.frozen) and scope.parent is not None:
            scope = scope.parent
        binding = self._bindings.get(scope)
        if binding is None or binding.version != scope.shared.version:
            with scope.shared.lock:
                binding = self._bindings[scope] = Binding([self.graph], scope)
        return binding

    def last_run(self, scope: ScopeState, action: str) -> Run:
        if (run := scope.runs.get(self.key)) is None:
            raise RunError(f"{action} needs a forward of this net in this scope first; predict keeps nothing for it.")
        return run
