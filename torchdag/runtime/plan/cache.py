"""The plans of one engine for one root scope."""

import itertools
import threading
from collections.abc import Hashable

from torchdag.runtime.plan.plan import Plan

# A plan's memory goes with its instructions. A short loop has few, so there is room for one for each length.
MOST_INSTRUCTIONS, LEAST_SIZE = 1 << 15, 32
LEAST_PLANS = 16


class PlanCache:
    """Keeps the most recently used plans."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, Plan] = {}
        self._size = 0
        self._clock = itertools.count()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._plans)

    def get(self, key: Hashable) -> Plan | None:
        if (plan := self._plans.get(key)) is not None:
            plan.last_used = next(self._clock)
        return plan

    def add(self, key: Hashable, plan: Plan) -> Plan:
        """Returns the plan to use, which is another thread's if that was first."""
        with self._lock:
            if key not in self._plans:
                self._plans[key] = plan
                self._size += max(plan.size, LEAST_SIZE)
            plan = self._plans[key]
            plan.last_used = next(self._clock)
            while self._size > MOST_INSTRUCTIONS and len(self._plans) > LEAST_PLANS:
                oldest = min(self._plans, key=lambda key: self._plans[key].last_used)
                self._size -= max(self._plans.pop(oldest).size, LEAST_SIZE)
            return plan
