"""The plans of one engine, and for each root scope the plans that are bound to its latest shapes."""

import itertools
import threading
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from torchdag.runtime.plan.bound import BoundPlan
from torchdag.runtime.plan.plan import Plan
from torchdag.runtime.state import Shared

MOST_BYTES = 32 << 20  # of plans and their constants
SPARED_REQUESTS = 16  # each of the latest keeps one plan whatever that takes, or every call might have to plan
INSTRUCTION_BYTES = 2048  # about what Python's objects for one take
MOST_BOUND = 64  # binding again costs little


class PlanCache:
    """Keeps the most recently used plans."""

    def __init__(self) -> None:
        self._families: dict[Hashable, list[Plan]] = {}
        self._keys: dict[Plan, Hashable] = {}
        self._bound: WeakKeyDictionary[Shared, dict[Hashable, BoundPlan]] = WeakKeyDictionary()
        self._bytes: dict[Plan, int] = {}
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
            self._bytes[plan] = self._added_bytes(plan)
            self._keys[plan] = family
            self._drop_oldest()

    def drop(self, plan: Plan) -> None:
        with self._lock:
            if self._bytes.pop(plan, None) is not None:  # another thread may have been first
                self._drop(plan)

    def _added_bytes(self, plan: Plan) -> int:
        """A table that a layer keeps is a constant of all its plans, but takes memory only once."""
        held = {constant.data_ptr() for other in self._keys for constant in other.constants}
        constants = sum(constant.nbytes for constant in plan.constants if constant.data_ptr() not in held)
        instructions = INSTRUCTION_BYTES * max(len(plan.origins), 32)
        return constants + min(instructions, MOST_BYTES // 16)  # even the largest net has room for a few shapes

    def _drop_oldest(self) -> None:
        excess = sum(self._bytes.values()) - MOST_BYTES
        if excess <= 0:
            return
        newest_first = sorted(self._keys, key=lambda plan: plan.last_used, reverse=True)
        latest: dict[Hashable, Plan] = {}
        for plan in newest_first:
            latest.setdefault(plan.request, plan)
        spared = list(latest.values())[:SPARED_REQUESTS]
        for plan in reversed(newest_first):
            if excess > 0 and plan not in spared:
                excess -= self._bytes.pop(plan)
                self._drop(plan)

    def _drop(self, plan: Plan) -> None:
        family = self._keys.pop(plan)
        self._families[family].remove(plan)
        if not self._families[family]:
            del self._families[family]
        for shapes in self._bound.values():
            for key in [key for key, bound in shapes.items() if bound.plan is plan]:
                del shapes[key]
