"""Solver: the face of a training step, the loop that repeats it, and the ranks that share it."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.errors import DefinitionError, FileError
from torchdag.formats.files import FilePath, FileSource, Readable, as_sources
from torchdag.formats.solvers import locate, read_solver
from torchdag.net import Net, NetOptions, graph_of
from torchdag.runtime.feeds import name_list
from torchdag.scope import Scope, state_of
from torchdag.solvers import from_file, pickling
from torchdag.solvers.distributed import DataParallel
from torchdag.solvers.evaluation import Evaluator
from torchdag.solvers.loop import TrainingLoop
from torchdag.solvers.optimizers import Optimizer
from torchdag.solvers.settings import Settings, SnapshotFormat
from torchdag.solvers.step import Batch, TrainingStep
from torchdag.torch_habits import check_solver_arguments


class Solver:
    """Trains a net. It creates the parameters that the scope cannot see yet, as `net.init(scope)` does.

    `iter_size` batches make one iteration, whose diffs are averaged. `clip_gradients` limits the L2 norm of their sum.
    Each of `tests` is a net with its batches, or with how many to take from its data layers. `settings` steer `solve`.
    With a torch.distributed `group`, its ranks average their diffs, and rank 0 alone reports, tests and snapshots.
    """

    __module__ = "torchdag"  # what pickles name, so that this file may move

    def __init__(
        self,
        net: Net | Sequence[Net],
        scope: Scope,
        optimizer: Optimizer,
        *,
        iter_size: int = 1,
        clip_gradients: float | None = None,
        tests: Iterable[tuple[Net, int | Iterable[Batch]]] = (),
        group: Any = None,
        **settings: Any,
    ) -> None:
        check_solver_arguments(net, scope, optimizer)
        self.settings = Settings().changed(settings)
        self._scope, self._step = scope, TrainingStep(net, scope, optimizer, iter_size, clip_gradients)
        self._loop = TrainingLoop(self._step, [Evaluator(test, scope) for test in tests])
        join_group(self, group)

    @classmethod
    def load(
        cls,
        path: FilePath,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        weights: Readable | Sequence[Readable] | None = None,
        allow_python: bool = False,
        **options: Any,
    ) -> Solver:
        """Read a solver prototxt. `weights` replaces the file's, and `options` its settings or its nets' options.

        `stages` are added to the training net's, and `level` is set for that net alone.
        """
        definition = read_solver(path, allow_python)
        shared = {name: options.pop(name) for name in NetOptions.__annotations__.keys() & options.keys()}
        train = {name: shared.pop(name) for name in ("phase", "level", "stages") if shared.get(name) is not None}
        train["stages"] = (*definition.train_net.state.stages, *(name_list(train.get("stages")) or ()))
        net = Net(definition.train_net, **shared | train)
        tests = [(Net(test, **shared), batches) for test, batches in definition.tests]
        scope = Scope(from_file.device_of(definition, path) if device is None else device, dtype)
        net.init(scope, seed := max(definition.fields["random_seed"], 0))
        try:
            arguments = {"tests": tests, **from_file.settings_of(definition, path), **options}
            solver = cls(net, scope, from_file.optimizer_of(definition), **arguments)
        except DefinitionError as error:
            raise DefinitionError(f"{path}: {error}") from None
        if weights is None:
            weights = [locate(name, path, "weights file") for name in definition.weights]
        if weights or isinstance(weights, bytes | bytearray | memoryview):  # no bytes are an empty file, so an error
            _fine_tune(solver, as_sources(weights), seed)
        return solver

    @property
    def net(self) -> Net:
        """The net, or the first of several."""
        return self._step.nets[0]

    @property
    def scope(self) -> Scope:
        return self._scope

    @property
    def optimizer(self) -> Optimizer:
        return self._step.optimizer

    @property
    def tests(self) -> tuple[Evaluator, ...]:
        return self._loop.tests

    @tests.setter
    def tests(self, tests: Iterable[Evaluator]) -> None:
        self._loop.tests = tuple(tests)

    @property
    def iteration(self) -> int:
        """The updates made so far. It may be set."""
        return self._step.iteration

    @iteration.setter
    def iteration(self, value: int) -> None:
        self._step.iteration = value

    @property
    def lr(self) -> float:
        """The base learning rate. It may be set between iterations."""
        return self.optimizer.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._step.set_lr(value)

    @property
    def rate(self) -> float:
        """The learning rate of the next iteration: `lr` times the schedule's factor."""
        return self._loop.rate

    @property
    def gradient_norm(self) -> Tensor | None:
        """The norm that the last update compared with `clip_gradients`, or None without that. It waits for no GPU."""
        if self._step.clip_gradients is None:
            return None
        with plain_tensors():
            return self._step.state.gradient_norm.clone()

    def step(self, *batches: Batch, outputs: Iterable[str] | None = None) -> dict[str, Tensor]:
        """One iteration from zero diffs: forward and backward for each batch, then the update.

        A batch is a mapping, or a sequence in the order of `net.inputs`. Returns the net's outputs, or the blobs in
        `outputs`, from before the update: scalars averaged over the batches, others from the last one.
        """
        return self._step.run(batches, name_list(outputs))

    def update(self) -> None:
        """After backward calls of your own: clip, decay, apply, and zero the diffs."""
        self._step.update()

    def solve(self, batches: Iterable[Batch] | None = None, **settings: Any) -> None:
        """Train up to `max_iter`, on the net's data layers or on `batches`. `settings` hold for this call.

        A collection such as a DataLoader is gone through again and again, or just once if there is no `max_iter`.
        """
        self._loop.solve(batches, self.settings.changed(settings))

    def stop(self) -> None:
        """From a callback or another thread: have `solve` finish its iteration, write a snapshot and return."""
        self._loop.requests.add("stop")

    def test(self) -> list[dict[str, Tensor]]:
        """For each test net, the mean of each output over its batches."""
        self._step.scope.wait_for_checks()
        return [test.score() or {} for test in self.tests]

    def snapshot(self, prefix: FilePath | None = None, format: SnapshotFormat | None = None) -> str:
        """Write `<prefix>_iter_<n>.caffemodel` and `.solverstate`, and return the path of the second."""
        prefix = self.settings.snapshot_prefix if prefix is None else prefix
        format = format or self.settings.snapshot_format
        return self._loop.snapshot(replace(self.settings, snapshot_prefix=prefix, snapshot_format=format))

    def restore(self, path: FilePath | None = None) -> str | None:
        """Go on from a .solverstate file, be it Caffe's or ours, and return its path.

        Without a path it takes the last one under `snapshot_prefix`, and returns None if there is none yet.
        """
        return self._loop.restore(path, self.settings.snapshot_prefix)

    def __getstate__(self) -> dict[str, Any]:
        return pickling.pack(self._loop, self._scope, self.settings)

    def __setstate__(self, packed: dict[str, Any]) -> None:
        self._loop, self._scope, self.settings = pickling.unpack(packed)
        self._step = self._loop.step

    def __copy__(self) -> Solver:
        """A shallow copy shares all of its state with this one."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def join_group(solver: Solver, group: Any) -> None:
    """Before its first iteration, make a solver one rank of a torch.distributed group, if there is one."""
    if group is not None:
        loop = solver._loop  # noqa: SLF001  # the command line loads its solver before the other ranks exist
        loop.ranks = DataParallel(loop.step, group)


def _fine_tune(solver: Solver, weights: Sequence[FileSource], seed: int) -> None:
    for test in solver.tests:
        if state_of(test.scope).params:  # layers of its own; those that it shares are filled again below
            test.net.load_weights(test.scope, weights, strict=False, seed=seed)
    if fresh := solver.net.load_weights(solver.scope, weights, strict=False, seed=seed):
        files = ", ".join(map(str, weights))
        if len(fresh) == len(graph_of(solver.net).holders):
            raise FileError(f"{files} fills none of the net's layers. Are these the weights of another net?")
        warnings.warn(f"{files} has no weights that fit the layers {fresh}, which start afresh.", stacklevel=3)
