"""The plans of one net, or of one solver, in one family of scopes."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable

from torchdag.runtime.plan import Plan

MAX_PLANS = 256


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
