"""The plans of one net, or of one solver, in one family of scopes."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable

from torchdag.runtime.plan.plan import Plan

# A plan's memory goes with its steps. A short loop has few, so there is room for one for each length of sequence.
MOST_STEPS, LEAST_SIZE = 1 << 15, 32


class PlanCache:
    """The most recently used plans."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}
        self._steps = 0
        self._clock = itertools.count()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Plan | None:
        if (plan := self._plans.get(key)) is not None:
            plan.last_used = next(self._clock)
        return plan

    def add(self, key: Hashable, plan: Plan) -> Plan:
        with self._lock:
            plan.last_used = next(self._clock)
            if self._plans.setdefault(key, plan) is plan:
                self._steps += _size(plan)
            plan = self._plans[key]
            while self._steps > MOST_STEPS and len(self._plans) > 16:
                self._steps -= _size(self._plans.pop(min(self._plans, key=lambda key: self._plans[key].last_used)))
            return plan


def _size(plan: Plan) -> int:
    return max(plan.size, LEAST_SIZE)
