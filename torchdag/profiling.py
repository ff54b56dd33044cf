"""Where the time goes: by layer and by layer type, forward and backward."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchdag.errors import RunError
from torchdag.formats.files import FilePath, replacing
from torchdag.graph.summary import align
from torchdag.runtime.plan.job import timings
from torchdag.runtime.trace.ir import NO_ORIGIN, Origin


class Times(NamedTuple):
    """Milliseconds per iteration."""

    forward: float = 0.0
    backward: float = 0.0
    update: float = 0.0


class _Event(NamedTuple):
    op: Origin
    worker: int
    start: int  # in nanoseconds
    end: int


@dataclass(frozen=True)
class Profile:
    """It prints as tables. A kernel that does the work of several layers counts for one of them."""

    runs: int
    ms_per_iteration: float
    _events: Sequence[_Event]

    @property
    def layers(self) -> dict[str, Times]:
        return self._times(lambda op: op.name)

    @property
    def types(self) -> dict[str, Times]:
        return self._times(lambda op: op.type)

    def _times(self, key: Callable[[Origin], str]) -> dict[str, Times]:
        totals: dict[str, dict[str, float]] = {}
        for op, _, start, end in self._events:
            totals.setdefault(key(op), dict.fromkeys(Times._fields, 0.0))[op.kind] += (end - start) / 1e6 / self.runs
        return {name: Times(**kinds) for name, kinds in totals.items()}

    def save_trace(self, path: FilePath) -> None:
        """Write each kernel's run as a Chrome trace, which chrome://tracing and Perfetto open."""
        first = min((event.start for event in self._events), default=0)
        events = [
            {"name": op.name, "cat": op.kind, "args": {"type": op.type}, "ph": "X", "pid": 0, "tid": worker}
            | {"ts": (start - first) / 1e3, "dur": (end - start) / 1e3}
            for op, worker, start, end in self._events
        ]
        with replacing(path) as file:
            file.write(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())

    def __repr__(self) -> str:
        return f"Profile({self.ms_per_iteration:.3f} ms per iteration)"

    def __str__(self) -> str:
        types = dict(sorted(self.types.items(), key=lambda item: -sum(item[1])))
        total = Times(*map(sum, zip(Times(), *types.values(), strict=True)))
        rows: list[tuple[str, ...]] = []
        for title, table in (("layer", self.layers), ("type", {**types, "all kernels": total})):
            rows.append((title, *(f"{kind:>9}" for kind in Times._fields)))
            rows += [(name, *(f"{ms:9.4f}" if ms else "" for ms in times)) for name, times in table.items()]
            rows.append(("",) * 4)
        return "\n".join([*align(rows), f"{self.ms_per_iteration:.4f} ms per iteration, over {self.runs} runs."])


def profile(iteration: Callable[[], object], *, warmup: int = 3, runs: int = 10) -> Profile:
    """Time a function that calls nets or solvers, such as `lambda: solver.step(batch)`.

    It is really called `warmup + runs` times. On a GPU each kernel is waited for, which slows the iteration.
    """
    if not callable(iteration) or not (isinstance(warmup, int) and isinstance(runs, int) and warmup >= 0 and runs > 0):
        raise RunError("profile takes a function with no arguments, a warmup of 0 or more, and 1 or more runs.")
    for _ in range(warmup):
        iteration()
    recorded: list[Any] = []
    token = timings.set(recorded)
    try:
        start = _now()
        for _ in range(runs):
            iteration()
        seconds = _now() - start
    finally:
        timings.reset(token)
    events = [
        _Event(op, *numbers[index + 1 : index + 4])
        for origins, numbers in recorded
        for index in range(0, len(numbers), 4)
        if (op := origins[numbers[index]]) is not NO_ORIGIN
    ]
    return Profile(runs, seconds * 1e3 / runs, events)


def _now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
