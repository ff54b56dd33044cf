"""A program with ops whose shapes depend on values is planned in stages, each once the shapes before it are known."""

from __future__ import annotations

import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.layers.definition import NetDef
from torchdag.runtime.ops import op as names
from torchdag.runtime.ops.evaluate import blaming
from torchdag.runtime.ops.op import Op, Setting, flatten
from torchdag.runtime.plan.cache import PlanCache
from torchdag.runtime.plan.plan import Plan, Result, timings
from torchdag.runtime.plan.record import Request, unwritten
from torchdag.runtime.trace.host import Handle
from torchdag.scope import Scope, plain_tensors, resolve_device


def new_plan(request: Request, scope: Scope, stored: Mapping[str, Tensor], net: NetDef, plans: PlanCache) -> Any:
    """A Plan, or what runs like one."""
    if any(op.between_plans for op in request.ops):
        return StagedPlan(request, scope, stored, net, plans)
    return Plan(request, scope, stored, net)


class _Stage(NamedTuple):
    first: Op  # runs in Python
    rest: Request  # without its feeds, which are what `first` writes, and the stage before


class StagedPlan:
    """Each stage keeps what the later ones need, and the last one all that the request does."""

    def __init__(
        self, request: Request, scope: Scope, stored: Mapping[str, Tensor], net: NetDef, plans: PlanCache
    ) -> None:
        self.last_used = 0
        self.detail: Any = None
        self._net, self._plans = net, weakref.proxy(plans)
        ops = request.ops
        made = {*request.feeds, *(name for op in ops for name in op.writes)}
        breaks = [index for index, op in enumerate(ops) if op.between_plans]

        def part(start: int, stop: int) -> Request:
            if stop == len(ops):
                return Request(ops[start:], {}, (), request.keep, request.returns, request.frozen)
            keep = {*request.keep, *request.returns.values(), *made.intersection(unwritten(ops[stop:]))}
            return Request(ops[start:stop], {}, keep=keep, frozen=request.frozen)

        self._first = Plan(part(0, breaks[0])._replace(feeds=request.feeds), scope, stored, net)
        self.size = self._first.size  # the later stages are in the cache themselves
        ends = [*breaks[1:], len(ops)]
        self._stages = [_Stage(ops[start], part(start + 1, stop)) for start, stop in zip(breaks, ends, strict=True)]

    def run(self, scope: Scope, given: list[Tensor], stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Result]:
        returned, result = self._first.run(scope, given, stored)
        sessions = [result.session]
        for op, request in self._stages:
            writes, saved = _run_now(op, scope, request.frozen, result, stored)
            feeds = dict(zip(op.writes, writes, strict=True))
            tensors, signature = flatten(feeds)
            if (plan := self._plans.get(key := (result.plan, *signature))) is None:
                plan = Plan(request._replace(feeds=feeds, earlier=[result]), scope, stored, self._net)
                plan = self._plans.add(key, plan)
            returned, result = plan.run(scope, tensors + result.bases, stored)
            sessions += saved, result.session
        return returned, result._replace(session=Handle(sessions))


def _run_now(
    op: Op, scope: Scope, frozen: frozenset[str], earlier: Result, stored: Mapping[str, Tensor]
) -> tuple[Sequence[Any], Handle | None]:
    def value(name: str) -> Any:
        if name == names.RANDOM_KEY:
            return torch.full((1,), scope._family.next_key(), dtype=torch.int64, device=scope.device)
        return None if name == names.SESSION else earlier.tensor(name) if name in earlier.plan.kept else stored[name]

    assert op.between_plans is not None
    start = time.monotonic_ns()
    with blaming(op), plain_tensors():
        setting = Setting(resolve_device(op.device) if op.device else scope.device, scope.dtype, frozen)
        results = op.between_plans(scope, setting, [*map(value, op.reads)])
    if (timed := timings.get()) is not None:
        timed.append(([op], [0, 0, start, time.monotonic_ns()]))
    return results
