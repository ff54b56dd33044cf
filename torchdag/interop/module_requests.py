"""A module's forward and backward as requests. A plan holds no parameter, so each run gets the module's own tensors."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag.errors import RunError
from torchdag.graph.backward import diff_flow, index_readers, passes_gradient
from torchdag.graph.parameters import Parameter, Slot
from torchdag.interop.module_layout import Entry, Phase
from torchdag.layers.tensors import wide_dtype
from torchdag.net import engine_of, graph_of
from torchdag.runtime import refs
from torchdag.runtime.params import Stored
from torchdag.runtime.plan.job import Inputs, Job
from torchdag.runtime.random import RandomStream
from torchdag.runtime.refs import Ref
from torchdag.runtime.requests.backward import backward_job
from torchdag.runtime.requests.forward import forward_job
from torchdag.runtime.results import Result
from torchdag.runtime.state import ScopeState, Shared


@dataclass(frozen=True)
class Route:
    """The request of a module's forward, and how gradients can flow back through it."""

    phase: Phase = field(compare=False)
    forward: Job = field(compare=False)
    inputs: dict[str, str] = field(compare=False)  # the feeds that can get a gradient, and their values
    parameters: list[Parameter] = field(compare=False)  # likewise
    differentiable: tuple[bool, ...] = field(compare=False)  # for each output
    frozen: frozenset[Ref]
    key: Hashable  # what its jobs depend on, so that the modules of one net share their plans

    def job(self, inputs: Inputs) -> Job:
        return self.forward


class _Backward(NamedTuple):
    route: Route

    def job(self, inputs: Inputs) -> Job:
        route, cut = self.route, self.route.forward.cut
        assert cut is not None
        return backward_job(inputs.graph, cut, inputs.feeds, route.inputs, set(route.parameters))


class TorchKeys(RandomStream):
    def next_key(self) -> int:
        """A key from torch's generator, as its own Dropout draws: `manual_seed` and `checkpoint` count on that."""
        return int(torch.randint(2**62, (), device="cpu"))


class _Tensors(Stored):
    """One call's parameters, and new zeros for each diff that a plan asks for. Autograd rounds those to a half type."""

    def __init__(self, params: Mapping[Slot, Tensor], frozen: frozenset[Ref]) -> None:
        self.params, self.frozen, self.diffs = params, frozen, dict[Slot, Tensor]()

    def __getitem__(self, ref: Ref) -> Tensor:
        slot = ref.subject
        if ref.kind == "param":
            return self.params[slot]
        if slot not in self.diffs:
            self.diffs[slot] = torch.zeros_like(self.params[slot], dtype=wide_dtype(self.params[slot].dtype))
        return self.diffs[slot]


class ModuleScope:
    """Where a module runs on one device and in one dtype. Its memory goes when this does."""

    def __init__(self, device: torch.device, dtype: torch.dtype, entries: Sequence[Entry], data: ScopeState) -> None:
        self._entries, self._routes = entries, dict[Any, Route]()
        self._scope = ScopeState(device, dtype, Shared(TorchKeys(data.shared.random.seed), data.shared.lock), data)

    def route(self, phase: Phase, feeds: Mapping[str, Any], params: Sequence[Tensor], wants: Sequence[bool]) -> Route:
        """`params` has a tensor for each entry, and `wants` tells which feeds and then which of these want a diff."""
        key = (phase.net, *feeds, *[(it.shape, it.dtype, it.device) for it in params], *wants)
        if (route := self._routes.get(key)) is None:
            self._check(params)
            route = self._routes[key] = _route(phase, list(feeds), wants)
        return route

    def forward(
        self, route: Route, feeds: Mapping[str, Any], params: Mapping[Slot, Tensor]
    ) -> tuple[tuple[Tensor, ...], Result]:
        returned, result = engine_of(route.phase.net).run(
            route, self._scope, feeds, stored=_Tensors(params, route.frozen)
        )
        return tuple(returned.values()), result

    def backward(
        self, route: Route, forward: Result, params: Mapping[Slot, Tensor], output_diffs: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The diffs of the route's inputs and then of its parameters; None where the given ones do not reach."""
        engine, stored = engine_of(route.phase.net), _Tensors(params, route.frozen)
        given = {name: diff for name, diff in zip(route.phase.outputs, output_diffs, strict=True) if diff is not None}
        input_diffs, _ = engine.run(_Backward(route), self._scope, given, earlier=forward, stored=stored)
        return [*map(input_diffs.get, route.inputs), *(stored.diffs.get(item.slot) for item in route.parameters)]

    def _check(self, params: Sequence[Tensor]) -> None:
        for entry, tensor in zip(self._entries, params, strict=True):
            dtype = self._scope.dtype if entry.learned else tensor.dtype
            if (tensor.shape, tensor.dtype) != (entry.shape, dtype):
                raise RunError(
                    f'Layer "{entry.slot[0]}" needs its {entry.name} in the shape {entry.shape} and in {dtype}, but it '
                    f"has {tuple(tensor.shape)} and {tensor.dtype}. Keep its shape, and convert the module as a whole."
                )


def _route(phase: Phase, feeds: Sequence[str], wants: Sequence[bool]) -> Route:
    """Of the feeds and the entries that want a diff, the route has those that an output's diff can reach."""
    graph = graph_of(phase.net)
    job, cut = forward_job(graph, feeds, phase.outputs, whole=False, saving=False, copy=False)
    cut = replace(cut, loss_weights={})  # only the caller's gradient flows
    labels = index_readers(graph)
    inputs = {name: graph.value(name, prefer_input=True) for name in compress(feeds, wants)}
    inputs = {name: value for name, value in inputs.items() if value not in labels or passes_gradient(cut.nodes, value)}
    wanted = {graph.slots[slot] for slot, position in phase.positions.items() if wants[len(feeds) + position]}
    flow = diff_flow(graph, cut, phase.outputs, inputs.values(), {item for item in wanted if item.learned})

    reached, parameters = set(phase.outputs), dict[Parameter, None]()
    for node, need in flow.needs.items():
        reached.update(compress(node.bottoms, need.bottoms))
        parameters.update((graph.slots[use.slot], None) for use in compress(graph.uses[node.name], need.params))
    inputs = {name: value for name, value in inputs.items() if value in reached}
    if inputs or parameters:
        job, _ = forward_job(graph, feeds, phase.outputs, whole=False, saving=True, copy=True)
        job = job._replace(keep={refs.saved(node.name) for node in cut.nodes}, cut=cut)
    differentiable = tuple(name in flow.wanted for name in phase.outputs)
    key = tuple(feeds), tuple(phase.outputs), tuple(inputs), tuple(parameter.slot for parameter in parameters)
    return Route(phase, job, inputs, list(parameters), differentiable, frozenset(map(refs.param, phase.frozen)), key)
