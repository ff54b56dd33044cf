"""Single training iterations, for a net or for several in one scope."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdag import limits
from torchdag.blobs import is_half
from torchdag.dense import plain_tensors
from torchdag.errors import DefinitionError, RunError
from torchdag.graph.cut import whole
from torchdag.graph.parameters import Parameter
from torchdag.net import Net, engine_of, graph_of
from torchdag.runtime import refs
from torchdag.runtime.engine import Engine
from torchdag.runtime.feeds import Feeds
from torchdag.runtime.ops.from_graph import backward_ops
from torchdag.runtime.ops.op import Op
from torchdag.runtime.params import Binding
from torchdag.runtime.plan.job import Inputs, Job
from torchdag.runtime.refs import Ref
from torchdag.runtime.requests.forward import forward_job
from torchdag.scope import Scope, state_of
from torchdag.solvers.buckets import Reducer
from torchdag.solvers.optimizers import Optimizer, coefficients, counts_steps, step_size
from torchdag.solvers.process_group import ProcessGroup
from torchdag.solvers.reach import with_gradient
from torchdag.solvers.schedules import resumed
from torchdag.solvers.update import SolverState, update_ops, zero_op

Batch = Feeds | Sequence[Any]


@dataclass(frozen=True)
class Update:
    """The request of `Solver.update`. Solvers with equal settings share its plans."""

    settings: str  # all that the ops depend on besides the parameters
    trained: tuple[Parameter, ...]
    zeroed: tuple[Parameter, ...]
    reducer: Reducer | None  # with several ranks
    skips: bool  # a step leaves alone the parameters that get no gradient
    heeds_flag: bool  # the scope's error flag stops it, so a step need not wait for its checks
    ops_for: Callable[[Sequence[Parameter]], list[Op]] = field(compare=False)

    def __hash__(self) -> int:
        return hash(self.settings)

    def job(self, inputs: Inputs) -> Job:
        return Job(self.after([]))

    def after(self, ops: list[Op], reached: Collection[Parameter] | None = None) -> list[Op]:
        updated = self.trained if reached is None else [item for item in self.trained if item in reached]
        ops = (ops if self.reducer is None else self.reducer.woven_into(ops)) + self.ops_for(updated)
        return [*ops, zero_op(self.zeroed)] if self.zeroed else ops


class TrainBatch(NamedTuple):
    """The request of `Solver.step`, for one batch of an iteration."""

    outputs: tuple[str, ...] | None
    is_first: bool
    is_last: bool
    update: Update

    def job(self, inputs: Inputs) -> Job:
        job, cut = forward_job(inputs.graph, inputs.feeds, self.outputs, whole=True, saving=True, copy=False)
        if not cut.loss_weights:
            raise RunError("The net has no loss to minimise. Add a loss layer, or give a top a loss_weight.")
        ops = list(job.ops)
        if self.is_first:
            ops.append(zero_op(self.update.trained))
        ops += backward_ops(inputs.graph, cut, set(self.update.trained))
        if self.is_last:
            reached = None
            if self.update.skips:
                is_alone = self.is_first and self.update.reducer is None  # other batches may be fed at other blobs
                reached = with_gradient(inputs.graph, cut if is_alone else whole(inputs.graph))
            ops = self.update.after(ops, reached)
        return job._replace(
            ops=ops, keep={refs.LOSS}, leaves="blobs", reports="later" if self.update.heeds_flag else "at_once"
        )


class TrainingStep:
    """Makes iterations and counts them. It creates the parameters that the scope cannot see yet."""

    def __init__(
        self, net: Net | Sequence[Net], scope: Scope, optimizer: Optimizer, iter_size: int, clip_gradients: float | None
    ) -> None:
        self.nets = list(net) if isinstance(net, Sequence) else [net]
        if not self.nets or not all(isinstance(item, Net) for item in self.nets):
            raise DefinitionError(f"A Solver takes a Net, or a list of them, not {net!r}.")
        if not isinstance(optimizer, Optimizer):
            raise DefinitionError(f"A Solver takes an optimizer such as torchdag.SGD(lr=0.01), not {optimizer!r}.")
        if not (isinstance(iter_size, int) and iter_size > 0):
            raise DefinitionError(f"iter_size must be a whole number of 1 or more, not {iter_size!r}.")
        limits.ITER_SIZE.check(iter_size, "iter_size")
        if clip_gradients is not None and not clip_gradients > 0:
            raise DefinitionError(f"clip_gradients must be above 0, or None for no clipping, not {clip_gradients!r}.")
        self.scope, self.graphs = state_of(scope), [graph_of(item) for item in self.nets]
        self.optimizer, self.iter_size, self.clip_gradients = optimizer, iter_size, clip_gradients
        self._iteration, self._errors_seen = 0, 0
        self._rate: float | None = None  # as the state has it
        self.given_schedule, self.resumed_at = optimizer.schedule, (0, 0)
        self.group: ProcessGroup | None = None  # the ranks whose diffs are summed
        for item in self.nets:
            item.init(scope)
        self.state = SolverState(Binding(self.graphs, self.scope), self.scope, optimizer)
        self._engine = engine_of(self.nets[0])
        self._debug_engine = Engine(self.graphs[0], replace(self._engine.definition, debug_info=True))
        self._version, self._updates = -1, dict[frozenset[Ref], Update]()  # by what is frozen

    @property
    def iteration(self) -> int:
        """The host counts the updates that it queues. After an error, the device knows how many were made."""
        flag = self.scope.error_flag
        if flag is not None and flag.raised != self._errors_seen:
            self._errors_seen = flag.raised
            if self._heeds_flag():
                self._iteration = int(self.state[refs.ITERATION])
        return self._iteration

    @iteration.setter
    def iteration(self, value: int) -> None:
        self._iteration = value
        if self._heeds_flag():
            self.state[refs.ITERATION].fill_(value)

    def _heeds_flag(self) -> bool:
        """Other ranks and other devices would not hear of the flag."""
        devices = {self.scope.device, *(device for device, _ in self.state.placement)}
        return self.group is None and len(devices) == 1 and self.scope.device.type != "cpu"

    def join(self, group: ProcessGroup) -> None:
        """Sum the diffs over these ranks. Plans then hold the group, so they get an engine that goes with the step."""
        self.group, self._engine = group, Engine(self._engine.graph, self._engine.definition)

    def set_lr(self, lr: float) -> None:
        self.optimizer = replace(self.optimizer, lr=lr)

    def resume_schedule(self, iteration: int, steps: int) -> None:
        """Follow a snapshot whose rate had stepped that often by that iteration."""
        self.resumed_at = iteration, steps
        self.optimizer = replace(self.optimizer, schedule=resumed(self.given_schedule, iteration, steps))

    def run(
        self,
        batches: Sequence[Batch],
        outputs: tuple[str, ...] | None = None,
        losses: list[Tensor] | None = None,
        debug: bool = False,
    ) -> dict[str, Tensor]:
        """One iteration. Each batch's loss is added to `losses`, if there is such a list."""
        net = self.nets[0]
        if len(self.nets) > 1:
            raise RunError("A solver of several nets cannot step. Call forward and backward on each, then update().")
        if len(batches) != self.iter_size:
            if batches or net.inputs:
                raise RunError(
                    f"step takes iter_size = {self.iter_size} batch(es), but got {len(batches)}. A batch is one "
                    f"argument: a mapping or a sequence with the inputs {net.inputs}."
                )
            batches = [{}] * self.iter_size
        engine, results = self._debug_engine if debug else self._engine, []
        with self.scope.claim():
            update = self._prepare()
            for index, batch in enumerate(batches):
                request = TrainBatch(outputs, index == 0, index == self.iter_size - 1, update)
                results.append(engine.run(request, self.scope, as_feeds(net, batch), stored=self.state)[0])
                if losses is not None:
                    losses.append(engine.loss(self.scope))
            self._iteration += 1
        return results[0] if len(results) == 1 else _combine(results)

    def update(self) -> None:
        with self.scope.claim():
            self._engine.run(self._prepare(), self.scope, stored=self.state)
            self._iteration += 1

    def _prepare(self) -> Update:
        """Set the rate, follow what has been frozen since the last iteration, and announce the update."""
        state = self.state
        if (rate := step_size(self.optimizer, self.iteration)) != self._rate:
            state.set_rate(rate)
            self._rate = rate
        if self._version != self.scope.shared.version:
            binding = Binding(self.graphs, self.scope)
            self._version, state.frozen = binding.version, binding.frozen
        if state.frozen not in self._updates:
            self._updates[state.frozen] = self._new_update()
        update = self._updates[state.frozen]
        self.scope.shared.writes.note(state[refs.param(parameter.slot)] for parameter in update.trained)
        return update

    def _new_update(self) -> Update:
        state, ranks = self.state, self.group.size if self.group else 1
        unfrozen = state.unfrozen(state.parameters)
        trained = [parameter for parameter in state.parameters if parameter.lr_mult and parameter in unfrozen]
        optimizer, clip = replace(self.optimizer, schedule=None), self.clip_gradients  # plans outlive the solver
        half, heeds_flag = is_half(self.scope.dtype), self._heeds_flag()
        ops_for = partial(
            update_ops, optimizer, iter_size=self.iter_size, clip=clip, ranks=ranks, half=half, heeds_flag=heeds_flag
        )
        zeroed = []
        if any(graph.force_backward for graph in self.graphs):  # which gives diffs even to those with lr_mult 0
            zeroed = [item for item in state.parameters if item.learned and not item.lr_mult]
        rule = type(optimizer).__name__, coefficients(optimizer), optimizer.weight_decay, optimizer.regularization_type
        reducer = Reducer(self.group, trained, state.binding) if self.group else None
        settings = repr((rule, self.iter_size, clip))
        return Update(settings, tuple(trained), tuple(zeroed), reducer, counts_steps(optimizer), heeds_flag, ops_for)


def as_feeds(net: Net, batch: Batch) -> Feeds:
    if type(batch) is dict or isinstance(batch, Mapping):
        return batch
    inputs = net.inputs
    values = batch if isinstance(batch, Sequence) else [batch]
    if not len(graph_of(net).required_inputs) <= len(values) <= len(inputs):
        raise RunError(f"A batch needs {len(inputs)} value(s), for the inputs {inputs}, but has {len(values)}.")
    return dict(zip(inputs, values, strict=False))


def _combine(results: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Scalars averaged over the batches, and other outputs from the last one."""
    with plain_tensors():
        return {
            name: value if value.dim() else torch.stack([result[name] for result in results]).mean()
            for name, value in results[-1].items()
        }
