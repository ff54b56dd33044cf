"""The engine: it takes a request, finds or makes its plan, and runs that against a scope.

Small nets spend much of a call here, so the path that finds a plan does as little as it can.
"""

import weakref
from functools import cache
from typing import Any

from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.errors import RunError
from torchdag.graph.graph import Graph
from torchdag.layers.definition import NetDef
from torchdag.runtime import refs
from torchdag.runtime.feeds import Feeds, by_name, flatten, on_device, take_feeds
from torchdag.runtime.params import Binding, Stored
from torchdag.runtime.plan.bound import BoundPlan
from torchdag.runtime.plan.cache import PlanCache
from torchdag.runtime.plan.job import Request
from torchdag.runtime.plan.plan import make_plan, plan_listener
from torchdag.runtime.plan.shapes import describe
from torchdag.runtime.results import Carried, Result, Run
from torchdag.runtime.state import ScopeState
from torchdag.runtime.trace.sizes import Sizes


class Engine:
    """Runs requests on one graph. It holds only caches, and nothing of a scope once that is dropped."""

    def __init__(self, graph: Graph, definition: NetDef) -> None:
        self.graph, self.definition = graph, definition
        self.key = weakref.ref(graph)  # of its runs in a scope, which must not keep the net alive
        self.plans = PlanCache()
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
        is_inference: bool = False,
        moves_feeds: bool = True,
    ) -> tuple[dict[str, Tensor], Result]:
        """Run a request in a scope that the caller has claimed. Gives the tensors to return, and what was kept.

        Its ops read the caller's `feeds`, `carried` values, all that an `earlier` run kept, and the `stored` tensors,
        which by default are the scope's parameters. For inference, those are likely to serve many runs as they are.
        Without `moves_feeds`, the ops get each feed on the device where it lies.
        """
        if scope.is_on_gpu:
            if scope.error_flag is not None:
                scope.error_flag.look()
            if moves_feeds:
                feeds = on_device(feeds, scope.device)
        if stored is None:
            stored = self.bind(scope)
        prepared = stored.prepared() if is_inference else None
        bound, tensors = self._find_plan(request, scope, stored, prepared is not None, feeds, carried, earlier)
        # What this run replaces goes first, so that its memory can be used again.
        leaves = bound.plan.leaves
        if leaves == "blobs" and carried is None:
            scope.set_run(self.key, None)
        elif leaves == "diffs":
            run = scope.runs[self.key]
            run.diffs, run.zeros = None, {}

        # All stages share one key, so that a layer's draws do not depend on what else runs.
        random_key = scope.new_random_key if bound.plan.next_stage is None else cache(scope.new_random_key)
        returned, result = bound.run(scope, stored, prepared, tensors, carried, earlier, random_key)
        while (stage := bound.plan.next_stage) is not None:
            carried = stage.run_python(scope, stored, result, random_key)
            prepared = stored.prepared() if is_inference else None
            bound, tensors = self._find_plan(stage, scope, stored, prepared is not None, None, carried, result)
            returned, result = bound.run(scope, stored, prepared, tensors, carried, result, random_key)

        if leaves == "blobs":
            scope.set_run(self.key, Run(result))
        elif leaves == "diffs":
            scope.runs[self.key].diffs = result
        return returned, result

    def _find_plan(
        self,
        request: Request,
        scope: ScopeState,
        stored: Stored,
        is_steady: bool,
        feeds: Feeds | None,
        carried: Carried | None,
        earlier: Result | None,
    ) -> tuple[BoundPlan, list[Tensor]]:
        """The plan for these very shapes, and the tensors of the feeds and the carried values."""
        tensors, signature = take_feeds(feeds)
        # A listener is part of the key, so that it hears each plan being made.
        key: tuple[Any, ...] = type(request), request, stored.frozen, plan_listener.get(), is_steady, signature
        if carried is not None:
            key += flatten(carried.values, tensors)
        if earlier is not None:
            key += earlier.kept, earlier.sizes.given
        if (bound := self.plans.find_bound(scope.shared, key)) is not None:
            if not (bound.plan.watched and bound.plan.is_outdated()):
                return bound, tensors
            self.plans.drop(bound.plan)

        passed = describe(by_name(feeds, tensors), {} if carried is None else carried.values, earlier)
        family = key[:5], passed.family(), scope.device, scope.dtype, stored.placement
        while (plan := self.plans.find(family, passed.sizes)) is not None and plan.is_outdated():
            self.plans.drop(plan)
        if plan is None:
            plan = make_plan(request, self.graph, passed, stored, scope, self.definition, is_steady)
            self.plans.add(family, plan)
        bound = BoundPlan(plan, Sizes(passed.sizes), scope.shared.resources)
        self.plans.add_bound(scope.shared, key, bound)
        return bound, tensors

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

    def loss(self, scope: ScopeState) -> Tensor:
        """A copy of the last run's loss, so that the run's memory can be used again."""
        values = self.last_run(scope, "loss").values
        if not values.has(refs.LOSS):
            raise RunError("The program has not run as far as its loss op in this scope.")
        with plain_tensors():
            return values.value(refs.LOSS).clone()
