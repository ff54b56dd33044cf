"""Data parallelism: keeps the solvers of several ranks in step. Their diffs are summed in buckets.py."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from torchdag.solvers.process_group import ProcessGroup
from torchdag.solvers.step import TrainingStep

T = TypeVar("T")


class Ranks:
    """What a training loop asks of the other ranks. This class is for a process that trains alone."""

    is_root = True

    def from_root(self, make: Callable[[], T]) -> T:
        """What the function gives on the root."""
        return make()

    def agree(self, requests: set[str]) -> set[str]:
        """What any rank asks for."""
        return requests

    def follow_root(self) -> None:
        """Take the root's parameters, history and place in the run."""


class DataParallel(Ranks):
    def __init__(self, step: TrainingStep, group: Any) -> None:
        self._step = step
        self._group = group = ProcessGroup(group, step.scope.device)
        step.join(group)
        self.is_root = group.rank == 0
        self._steered: tuple[float, int] | None = None  # lr and the scope's version, as the other ranks last heard
        self._cursors = [cursor for graph in step.graphs for cursor in step.scope.cursors_of(graph).values()]

        group.require_reach([step.scope.device, *(tensor.device for tensor in step.state.tensors())])
        parameters = [(item.slot, item.shape, item.lr_mult, item.decay_mult) for item in step.state.parameters]
        group.require_same("their parameters or dtype", (parameters, step.scope.dtype))
        optimizer = repr(replace(step.optimizer, schedule=None))  # a function cannot be compared
        update = optimizer, step.iter_size, step.clip_gradients
        group.require_same("their optimizer, its settings, iter_size or clip_gradients", update)
        for cursor in self._cursors:
            cursor.rank, cursor.ranks = group.rank, group.size
        self.follow_root()

    def from_root(self, make: Callable[[], T]) -> T:
        return self._group.from_root(make)

    def agree(self, requests: set[str]) -> set[str]:
        # Callbacks run on the root alone, so the others also hear how they have steered it.
        if self.is_root and self._steered != (self._step.optimizer.lr, self._step.scope.shared.version):
            requests = requests | {"steer"}
        requests = self._group.agree(requests)
        if "steer" in requests:
            self._steer()
        return requests

    def follow_root(self) -> None:
        step, shared = self._step, self._step.scope.shared
        place = step.iteration, shared.random.position, [cursor.calls for cursor in self._cursors]
        step.iteration, (seed, key), calls = self.from_root(lambda: place)
        step.state.steps[:] = self.from_root(step.state.steps.tolist)
        shared.random.position = seed, key + (self._group.rank << 48)  # one order for the data, but masks of its own
        for cursor, count in zip(self._cursors, calls, strict=True):
            cursor.calls = count
        with shared.lock:
            self._group.broadcast(step.state.tensors())
        self._steer()

    def _steer(self) -> None:
        """Take the root's `lr`, and freeze what it has frozen."""
        step, scope = self._step, self._step.scope
        slots = [slot for graph in step.graphs for slot in graph.slots]
        lr, frozen = self.from_root(lambda: (step.optimizer.lr, set(filter(scope.is_frozen, slots))))
        step.set_lr(lr)
        for slot in slots:
            if scope.is_frozen(slot) != (slot in frozen):
                scope.set_frozen(*slot, slot in frozen)
        self._steered = lr, scope.shared.version
