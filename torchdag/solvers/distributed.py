"""Data parallelism: keeps the solvers of several ranks in step. Their diffs are summed in buckets.py."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from torchdag.solvers.process_group import ProcessGroup
from torchdag.solvers.settings import Report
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

    def call_back(self, callbacks: Sequence[Callable[[Report], object]], report: Report) -> None:
        for callback in callbacks:
            callback(report)

    def follow_root(self) -> None:
        """Take the root's parameters, history and place in the run."""


class DataParallel(Ranks):
    def __init__(self, step: TrainingStep, group: Any) -> None:
        self._step = step
        self._group = group = ProcessGroup(group, step.scope.device)
        step.join(group)
        self.is_root = group.rank == 0
        self._steered: tuple[float, int] | None = None  # lr and the scope's version, as the other ranks last heard
        self._has_new_weights = False  # from a callback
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
        is_steered = self._steered != (self._step.optimizer.lr, self._step.scope.shared.version)
        if self.is_root and (is_steered or self._has_new_weights):
            requests = requests | {"steer"}
        requests = self._group.agree(requests)
        if "steer" in requests:
            self._steer()
        return requests

    def call_back(self, callbacks: Sequence[Callable[[Report], object]], report: Report) -> None:
        if not callbacks:
            return
        # Only the values tell of a write through numpy or `.data`.
        weights = list({blob.block.data for blob in self._step.state.binding.blobs.values()})
        before = [tensor.clone() for tensor in weights]
        super().call_back(callbacks, report)
        self._has_new_weights |= not all(map(torch.equal, weights, before))

    def follow_root(self) -> None:
        step, shared = self._step, self._step.scope.shared
        place = step.iteration, step.resumed_at, shared.random.position, [cursor.calls for cursor in self._cursors]
        step.iteration, resumed_at, (seed, key), calls = self.from_root(lambda: place)
        step.resume_schedule(*resumed_at)
        step.state.steps = self.from_root(lambda: step.state.steps)
        shared.random.position = seed, key + (self._group.rank << 48)  # one order for the data, but masks of its own
        for cursor, count in zip(self._cursors, calls, strict=True):
            cursor.calls = count
        self._has_new_weights = True
        self._steer()

    def _steer(self) -> None:
        """Take the root's `lr` and any new weights, and freeze what it has frozen."""
        step, scope = self._step, self._step.scope
        slots = [slot for graph in step.graphs for slot in graph.slots]
        lr, frozen, has_new_weights = self.from_root(
            lambda: (step.optimizer.lr, set(filter(scope.is_frozen, slots)), self._has_new_weights)
        )
        if has_new_weights:
            with scope.shared.lock:
                self._group.broadcast(step.state.tensors())
                scope.shared.writes.note(step.state.tensors())
        step.set_lr(lr)
        for slot in slots:
            if scope.is_frozen(slot) != (slot in frozen):
                scope.set_frozen(*slot, slot in frozen)
        self._steered, self._has_new_weights = (lr, scope.shared.version), False
