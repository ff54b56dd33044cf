"""The plans of one engine, and for each root scope the plans that are bound to its latest shapes."""

import itertools
import threading
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from torchdag.runtime.plan.bound import BoundPlan
from torchdag.runtime.plan.plan import Plan
from torchdag.runtime.state import Shared

MOST_BYTES = 64 << 20  # of plans and their constants
LEAST_PLANS = 16  # which stay whatever they take, so that a very large net is not planned anew in every call
MOST_BOUND = 64  # binding again costs little


class PlanCache:
    """Keeps the most recently used plans."""

    def __init__(self) -> None:
        self._families: dict[Hashable, list[Plan]] = {}
        self._keys: dict[Plan, Hashable] = {}
        self._bound: WeakKeyDictionary[Shared, dict[Hashable, BoundPlan]] = WeakKeyDictionary()
        self.bytes = 0
        self._clock = itertools.count()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._keys)

    def find_bound(self, root: Shared, key: Hashable) -> BoundPlan | None:
        if (shapes := self._bound.get(root)) is None or (bound := shapes.get(key)) is None:
            return None
        bound.plan.last_used = next(self._clock)
        return bound

    def add_bound(self, root: Shared, key: Hashable, bound: BoundPlan) -> None:
        with self._lock:
            bound.plan.last_used = next(self._clock)
            shapes = self._bound.setdefault(root, {})
            if len(shapes) >= MOST_BOUND:
                del shapes[next(iter(shapes))]
            shapes[key] = bound

    def find(self, family: Hashable, sizes: tuple[int, ...]) -> Plan | None:
        return next((plan for plan in tuple(self._families.get(family, ())) if plan.serves(sizes)), None)

    def add(self, family: Hashable, plan: Plan) -> None:
        with self._lock:
            plan.last_used = next(self._clock)
            self._families.setdefault(family, []).append(plan)
            self._keys[plan] = family
            self.bytes += plan.bytes
            while self.bytes > MOST_BYTES and len(self._keys) > LEAST_PLANS:
                self._drop(min(self._keys, key=lambda plan: plan.last_used))

    def _drop(self, plan: Plan) -> None:
        family = self._keys.pop(plan)
        self._families[family].remove(plan)
        if not self._families[family]:
            del self._families[family]
        self.bytes -= plan.bytes
        for shapes in self._bound.values():
            for key in [key for key, bound in shapes.items() if bound.plan is plan]:
                del shapes[key]
