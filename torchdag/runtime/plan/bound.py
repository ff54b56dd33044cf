"""A plan bound to the sizes of one shape and to one root scope's memory, which is what the engine runs."""

import sys
from bisect import bisect
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.runtime import refs
from torchdag.runtime.debug import DebugInfo, Magnitude
from torchdag.runtime.error_flag import RECORD_SIZE, ErrorFlag
from torchdag.runtime.params import Stored
from torchdag.runtime.plan.job import timings
from torchdag.runtime.plan.plan import Plan
from torchdag.runtime.prepared import Prepared
from torchdag.runtime.refs import Ref
from torchdag.runtime.replay.executors import Resources
from torchdag.runtime.results import Carried, Result
from torchdag.runtime.state import ScopeState
from torchdag.runtime.trace.blame import blaming
from torchdag.runtime.trace.host import Handle
from torchdag.runtime.trace.ir import NO_ORIGIN
from torchdag.runtime.trace.sizes import Sizes


class BoundPlan:
    def __init__(self, plan: Plan, sizes: Sizes, resources: Resources) -> None:
        self.plan, self.sizes, self._resources = plan, sizes, resources
        self._idle_players = resources.idle_players.setdefault(plan, [])  # all shapes of a plan share them
        self._keeps_nothing = Result(plan.kept, sizes, [], {})  # most runs of `predict` can share this

    def run(
        self,
        scope: ScopeState,
        stored: Stored,
        prepared: Prepared | None,
        given: list[Tensor],
        carried: Carried | None,
        earlier: Result | None,
        random_key: Callable[[], Tensor],
    ) -> tuple[dict[str, Tensor], Result]:
        """`given` has the tensors of the feeds and the carried values. This adds the others, in `record`'s order."""
        plan = self.plan
        if plan.changes_state:
            self._copy_feeds_that_are_stored(given, stored)
        sessions: dict[Ref, Handle] = {}
        if earlier is not None:
            given += earlier.bases
            sessions |= earlier.sessions
        if carried is not None:
            sessions |= carried.sessions
        given += plan.stored_tensors(stored)
        handles = self._add_ambient(scope, given, random_key) if plan.ambient else None
        given += plan.constants
        if plan.remembered:
            given += self._recall(scope)
        if plan.recipes:
            assert prepared is not None
            given += prepared.values(plan, plan.recipes, stored.for_plan)

        try:
            if plan.uses_half_diffs:
                with scope.shared.lock, stored.using_diffs():
                    results = self._replay(scope, given)
            else:
                results = self._replay(scope, given)
        finally:
            if plan.touches_params:
                stored.touch()
        if plan.waits_for_checks:
            _error_flag(scope).wait(is_late=False)
        if handles:
            self._take_handles(scope, handles, sessions)
        returned = dict(zip(plan.returns, results))  # noqa: B905  # the keyword would double this line's time
        bases = results[len(returned) :]
        return returned, Result(plan.kept, self.sizes, bases, sessions) if bases or sessions else self._keeps_nothing

    def _copy_feeds_that_are_stored(self, given: list[Tensor], stored: Stored) -> None:
        """A plan takes feeds to lie apart from parameters and their diffs, so it might change one before reading it."""
        bounds = self.plan.stored_bounds(stored)
        for index in range(self.plan.feed_count):
            if bisect(bounds, given[index].data_ptr()) % 2:
                with plain_tensors():
                    given[index] = given[index].clone()

    def _add_ambient(
        self, scope: ScopeState, given: list[Tensor], random_key: Callable[[], Tensor]
    ) -> dict[Ref, Handle]:
        handles = {}
        for ref in self.plan.ambient:
            if ref == refs.ERROR_RECORD:
                given.append(_error_flag(scope).record if self.plan.uses_error_flag else _unused(scope.device))
            elif ref == refs.ERROR_NOTICE:
                given.append(_error_flag(scope).notice if self.plan.uses_error_flag else _unused("cpu"))
            elif ref == refs.SESSION and not self.plan.calls_python:
                given.append(_unused("cpu"))
            elif ref != refs.RANDOM_KEY:
                handles[ref] = Handle([])
                given.append(torch.full((1,), handles[ref].number, dtype=torch.int64, device="cpu"))
            elif self.plan.draws:
                given.append(random_key())
            else:
                given.append(_unused(scope.device))
        return handles

    def _take_handles(self, scope: ScopeState, handles: dict[Ref, Handle], sessions: dict[Ref, Handle]) -> None:
        for ref, handle in handles.items():
            if ref == refs.SESSION:
                sessions.update(dict.fromkeys(self.plan.saved, handle))
            elif handle.content:
                self._report(scope, handle.content)

    def _replay(self, scope: ScopeState, given: list[Tensor]) -> list[Tensor]:
        plan = self.plan
        try:
            idle = self._idle_players.pop()
        except IndexError:
            idle = plan.executor.prepare(plan.schedule, self.sizes, self._resources)
        player, replay = idle
        if player.sizes is not self.sizes:
            player.resize(self.sizes)
        if (timed := timings.get()) is not None:
            player.start_timing()
        try:
            if not plan.changes_state:
                return replay(given)
            with scope.shared.lock:
                return replay(given)
        except Exception:
            failed = player.failed_step()
            with blaming(plan.origins[failed] if failed >= 0 else NO_ORIGIN):
                raise
        finally:
            if timed is not None:
                timed.append((plan.origins, player.stop_timing()))
            self._idle_players.append(idle)

    def _recall(self, scope: ScopeState) -> list[Tensor]:
        """The states that loops carry in the scope. Another batch size starts from zeros again."""
        tensors = []
        for (step, index), view in self.plan.remembered.items():
            states, shape = scope.loop_states.setdefault(step, {}), tuple(map(self.sizes.value, view.shape))
            if index not in states or states[index].shape != shape:
                with plain_tensors():
                    states[index] = torch.zeros(shape, dtype=view.dtype, device=view.buffer.device)
            tensors.append(states[index])
        return tensors

    def _report(self, scope: ScopeState, readings: list[Magnitude]) -> None:
        print(DebugInfo(readings), file=sys.stderr)
        earlier = scope.debug_info.readings if scope.debug_info and not self.plan.has_forward else []
        scope.debug_info = DebugInfo([old for old in earlier if old.kind == "forward"] + readings)


def _error_flag(scope: ScopeState) -> ErrorFlag:
    if scope.error_flag is None:
        scope.error_flag = ErrorFlag(scope.device)
    return scope.error_flag


@cache
def _unused(device: torch.device | str) -> Tensor:
    """Stands for an ambient tensor that no call of a plan touches."""
    with plain_tensors():
        return torch.zeros(RECORD_SIZE, dtype=torch.int64, device=device)
