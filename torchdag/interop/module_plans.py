"""A module's forward and backward as plans. A plan holds no parameter, so each run gets the module's own tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.backward import diff_flow, index_readers, passes_gradient
from torchdag.graph.cut import Cut
from torchdag.graph.parameters import Parameter
from torchdag.interop.module_layout import Entry, Phase
from torchdag.runtime.feeds import by_name, take_feeds
from torchdag.runtime.ops import op as names
from torchdag.runtime.ops.from_graph import backward_ops, seed_feed_ops
from torchdag.runtime.plan.cache import PlanCache
from torchdag.runtime.plan.plan import Plan, Result
from torchdag.runtime.plan.record import Request
from torchdag.runtime.plan.stages import new_plan
from torchdag.scope import Family, Scope


class Route(NamedTuple):
    """How gradients can flow back through one forward plan."""

    phase: Phase
    cut: Cut  # without loss weights: only the caller's gradient flows
    inputs: dict[str, str]  # the feeds that can get a gradient, and their values
    parameters: dict[str, Parameter]  # likewise, by the name that ops use
    differentiable: tuple[bool, ...]  # for each output


class _TorchDraws(Family):
    def next_key(self) -> int:
        """From torch's generator, as its own Dropout draws: `manual_seed` and `checkpoint` count on that."""
        return int(torch.randint(2**62, (), device="cpu"))


class _Stored(dict[str, Tensor]):
    """The parameters, and new zeros for each diff that a plan asks for."""

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        super().__init__(params)
        self._params = {names.diff(name): param for name, param in params.items()}

    def __missing__(self, name: str) -> Tensor:
        self[name] = zeros = torch.zeros_like(self._params[name])
        return zeros


class Planner:
    """The plans and the memory of one module, on one device and in one dtype."""

    def __init__(self, device: torch.device, dtype: torch.dtype, entries: Sequence[Entry], data: Scope) -> None:
        self._entries, self._plans = entries, PlanCache()
        self._scope = scope = Scope(device, dtype)
        scope._family, scope._cursors = _TorchDraws(), data._cursors
        scope._family.first_seed, scope._family.lock = data._family.first_seed, data._family.lock

    def prepare(self, phase: Phase, feeds: Mapping[str, Any], params: Sequence[Tensor], wants: Sequence[bool]) -> Call:
        """`params` has a tensor for each entry, and `wants` tells which feeds and then which of these want a diff."""
        tensors, signature = take_feeds(feeds)
        key = (phase.net, signature, *[(it.shape, it.dtype, it.device) for it in params], *wants)
        stored = {name: params[position].detach() for name, position in phase.positions.items()}
        if (plan := self._plans.get(key)) is None:
            self._check(params)
            plan = self._plans.add(key, self._plan_forward(phase, by_name(feeds, tensors), stored, wants))
        return Call(self, plan, tensors, stored)

    def _check(self, params: Sequence[Tensor]) -> None:
        for entry, tensor in zip(self._entries, params, strict=True):
            dtype = self._scope.dtype if entry.learned else tensor.dtype
            if (tensor.shape, tensor.dtype) != (entry.shape, dtype):
                raise RunError(
                    f'Layer "{entry.slot[0]}" needs its {entry.name} in the shape {entry.shape} and in {dtype}, but it '
                    f"has {tuple(tensor.shape)} and {tensor.dtype}. Keep its shape, and convert the module as a whole."
                )

    def _plan_forward(
        self, phase: Phase, feeds: dict[str, Tensor], stored: Mapping[str, Tensor], wants: Sequence[bool]
    ) -> Any:
        runner = phase.net._runner
        cut, ops, fed, returns = runner.forward_part(feeds, phase.outputs, whole=False, saving=False, copy=False)
        route = _route(phase, replace(cut, loss_weights={}), list(compress(feeds, wants)), wants[len(feeds) :])
        keep = set()
        if route.inputs or route.parameters:
            ops = runner.forward_part(feeds, phase.outputs, whole=False, saving=True, copy=True)[1]
            keep = {names.saved(node.name) for node in cut.nodes}
        request = Request(ops, fed, keep=keep, returns=returns, frozen=phase.frozen)
        plan = new_plan(request, self._scope, stored, runner.definition, self._plans)
        plan.detail = route
        return plan

    def backward(
        self, route: Route, forward: Result, params: Mapping[str, Tensor], output_diffs: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The diffs of the route's inputs and then of its parameters; None where the given ones do not reach."""
        phase, stored = route.phase, _Stored(params)
        seeds = {name: diff for name, diff in zip(phase.outputs, output_diffs, strict=True) if diff is not None}
        tensors, signature = take_feeds(seeds)
        if (plan := self._plans.get(key := (forward.plan, signature))) is None:
            graph = phase.net._graph
            flow = diff_flow(graph, route.cut, seeds, route.inputs.values(), set(route.parameters.values()))
            ops = [*seed_feed_ops(seeds), *backward_ops(graph, route.cut, flow, seeds)]
            written = {name for op in ops for name in op.writes}
            request = Request(
                ops,
                {names.fed(names.given(name)): tensor for name, tensor in zip(seeds, tensors, strict=True)},
                earlier=[forward],
                returns={name: names.diff(it) for name, it in route.inputs.items() if names.diff(it) in written},
            )
            plan = self._plans.add(key, Plan(request, self._scope, stored, phase.net._definition))
        input_diffs = plan.run(self._scope, tensors + forward.bases, stored)[0]
        return [*map(input_diffs.get, route.inputs), *(stored.get(names.diff(name)) for name in route.parameters)]


class Call(NamedTuple):
    """A forward that is ready to run."""

    planner: Planner
    plan: Plan
    feeds: list[Tensor]
    params: dict[str, Tensor]

    @property
    def route(self) -> Route:
        return self.plan.detail

    def run(self) -> tuple[tuple[Tensor, ...], Result]:
        returned, result = self.plan.run(self.planner._scope, list(self.feeds), self.params)
        return tuple(returned.values()), result


def _route(phase: Phase, cut: Cut, feeds: Sequence[str], wants: Sequence[bool]) -> Route:
    """Of the `feeds` and the entries that want a diff, it keeps those that an output's diff can reach."""
    graph = phase.net._graph
    labels = index_readers(graph)
    inputs = {name: graph.value(name, prefer_input=True) for name in feeds}
    inputs = {name: it for name, it in inputs.items() if it not in labels or passes_gradient(cut.nodes, it)}
    trained = {name for name, position in phase.positions.items() if wants[position]}
    wanted = {it for it in graph.parameters if it.learned and names.param(it.slot) in trained}
    flow = diff_flow(graph, cut, phase.outputs, inputs.values(), wanted)
    reached, parameters = set(phase.outputs), {}
    for node, need in flow.needs.items():
        reached.update(compress(node.bottoms, need.bottoms))
        for use in compress(graph.uses[node.name], need.params):
            parameters[names.param(graph.slots[use.slot].slot)] = graph.slots[use.slot]
    inputs = {name: value for name, value in inputs.items() if value in reached}
    return Route(phase, cut, inputs, parameters, tuple(name in flow.wanted for name in phase.outputs))
