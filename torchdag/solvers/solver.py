"""Solver: whole training runs, with their tests, snapshots and progress."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from dataclasses import replace
from itertools import count, islice, repeat
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchdag.errors import DefinitionError, FileError, RunError
from torchdag.formats.files import FilePath
from torchdag.formats.solvers import locate, read_solver
from torchdag.net import Net, NetOptions
from torchdag.optional import need
from torchdag.runtime.feeds import name_list
from torchdag.scope import Scope
from torchdag.solvers import loading, snapshots
from torchdag.solvers.optimizers import Optimizer
from torchdag.solvers.progress import Progress
from torchdag.solvers.scoring import Scorer
from torchdag.solvers.settings import Report, Settings, SnapshotFormat
from torchdag.solvers.signals import listening
from torchdag.solvers.stepper import Batch, Stepper

T = TypeVar("T")


class Solver(Stepper):
    """It creates the parameters that the scope cannot see yet, as `net.init(scope)` does.

    `iter_size` batches make one iteration, whose diffs are averaged. `clip_gradients` limits the L2 norm of their sum.
    Each of `tests` is a net with its batches, or with how many to take from its data layers. `settings` steer `solve`.
    With a torch.distributed `group`, its ranks average their diffs, and rank 0 alone reports, tests and snapshots.
    """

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
        self.settings = Settings().changed(settings)
        super().__init__(net, scope, optimizer, iter_size, clip_gradients)
        self.tests = tuple(Scorer(test, scope) for test in tests)
        self._requests: set[str] = set()
        self._join(group)

    @property
    def _is_root(self) -> bool:
        return self._team is None or self._team.rank == 0

    def _from_root(self, make: Callable[[], T]) -> T:
        return self._team.from_root(make) if self._team else make()

    @classmethod
    def load(
        cls,
        path: FilePath,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        weights: FilePath | Sequence[FilePath] | None = None,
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
        scope = Scope(loading.device_of(definition, path) if device is None else device, dtype)
        net.init(scope, seed := max(definition.fields["random_seed"], 0))
        try:
            arguments = {"tests": tests, **loading.settings_of(definition, path), **options}
            solver = cls(net, scope, loading.optimizer_of(definition), **arguments)
        except DefinitionError as error:
            raise DefinitionError(f"{path}: {error}") from None
        if weights is None:
            weights = [locate(name, path, "weights file") for name in definition.weights]
        if weights:
            solver._fine_tune(weights, seed)
        return solver

    def _fine_tune(self, weights: FilePath | Sequence[FilePath], seed: int) -> None:
        for test in self.tests:
            if test.scope._params:  # layers of its own; those that it shares are filled again below
                test.net.load_weights(test.scope, weights, strict=False, seed=seed)
        if fresh := self.net.load_weights(self.scope, weights, strict=False, seed=seed):
            files = os.fspath(weights) if isinstance(weights, str | os.PathLike) else ", ".join(map(str, weights))
            if len(fresh) == len(self.net._graph.holders):
                raise FileError(f"{files} fills none of the net's layers. Are these the weights of another net?")
            warnings.warn(f"{files} has no weights that fit the layers {fresh}, which start afresh.", stacklevel=3)

    def solve(self, batches: Iterable[Batch] | None = None, **settings: Any) -> None:
        """Train up to `max_iter`, on the net's data layers or on `batches`. `settings` hold for this call.

        A collection such as a DataLoader is gone through again and again, or just once if there is no `max_iter`.
        """
        run = self.settings.changed(settings)
        self._follow_root()
        stream, last = self._stream(batches, run.max_iter)
        self._from_root(lambda: _prepare_snapshots(run))
        # The ranks vote after each test, so all must know when one is due.
        interval, at_first = self._from_root(lambda: (run.test_interval, run.test_initialization))
        run = replace(run, test_interval=interval, test_initialization=at_first)
        if not self._is_root:
            run = replace(run, progress=False, debug_info=False, callbacks=())
        self._requests.clear()
        self._losses = deque(self._losses, run.average_loss)
        with listening(run, self._requests), closing(Progress(run, self.iteration, last, run.progress)) as progress:
            self._loop(run, stream, progress)

    def _loop(self, run: Settings, stream: Iterator[Batch], progress: Progress, *, last_test: bool = True) -> None:
        saved = None

        def tell(report: Report) -> None:
            progress(report)
            for callback in run.callbacks:
                callback(report)

        def save() -> None:
            nonlocal saved
            if run.snapshot_prefix is not None and saved != self.iteration:
                progress.say(f"Snapshot: {self.snapshot(run.snapshot_prefix, run.snapshot_format)}")
            saved = self.iteration

        def agreed(*own: str, bookmarks: Iterable[Callable[[], None]] = ()) -> set[str]:
            """What any rank asks for, with a snapshot seen to."""
            requests = self._requests.union(own)
            self._requests -= requests & {"snapshot"}
            requests = self._agree(requests)
            for go_back in bookmarks if "stop" in requests else ():  # a resumed run starts with these tests
                go_back()
            if requests & {"stop", "snapshot"}:
                save()
            return requests

        while True:
            has_more = run.max_iter is None or self.iteration < run.max_iter
            batches = list(islice(stream, self._iter_size)) if has_more and "stop" not in self._requests else []
            if (requests := agreed() if len(batches) == self._iter_size else agreed("end")) & {"stop", "end"}:
                break
            if self._is_due(run.test_interval) and (self.iteration or run.test_initialization):
                bookmarks = [scorer.bookmark() for scorer in self.tests]
                self._report_tests(tell)
                if "stop" in (requests := agreed(bookmarks=bookmarks)):
                    break
            iteration, rate = self.iteration, self.rate
            outputs, loss = self._step_with_loss(batches, debug=run.debug_info and self._is_due(run.display))
            self._losses.append(loss)
            tell(Report("train", iteration, sum(self._losses) / len(self._losses), rate, outputs))
            if self._is_due(run.snapshot):
                save()
        if "stop" in requests:
            progress.say(f"Stopped at iteration {self.iteration}.")
        else:
            if run.snapshot_after_train:
                save()
            if last_test:
                self._report_tests(tell)
        agreed()  # no rank leaves before the root's files are whole

    def _is_due(self, interval: int) -> bool:
        return interval > 0 and self.iteration % interval == 0

    def _report_tests(self, tell: Callable[[Report], None]) -> None:
        for index, scorer in enumerate(self.tests if self._is_root else ()):
            if (means := scorer.score(lambda: "stop" in self._requests)) is not None:
                tell(Report("test", self.iteration, scorer.loss, self.rate, means, index))

    def _stream(self, batches: Iterable[Batch] | None, max_iter: int | None) -> tuple[Iterator[Batch], int | None]:
        """The batches, and the iteration at which they end if that is known."""
        if batches is None:
            if inputs := list(self.net._graph.required_inputs):
                raise RunError(
                    f"The net has the inputs {inputs}, so give solve an iterable of batches, or data layers."
                )
            if max_iter is None:
                raise RunError("Data layers never end, so solve needs a max_iter.")
            return repeat({}), max_iter
        if not isinstance(batches, Iterable) or isinstance(batches, dict | str):
            raise RunError(f"solve takes an iterable of batches, such as a list, not a {type(batches).__name__}.")
        try:
            size = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # a DataLoader over a stream
            size = None
        if max_iter is None:
            return iter(batches), None if size is None else self.iteration + size // self._iter_size
        # A run that is resumed goes on at its place in the epoch.
        epoch, place = divmod(self.iteration * self._iter_size, size) if size else (0, 0)
        return islice(_epochs(batches, epoch), place, None), max_iter

    def stop(self) -> None:
        """From a callback or another thread: have `solve` finish its iteration, write a snapshot and return."""
        self._requests.add("stop")

    def test(self) -> list[dict[str, Tensor]]:
        """For each test net, the mean of each output over its batches."""
        return [scorer.score() or {} for scorer in self.tests]

    def snapshot(self, prefix: FilePath | None = None, format: SnapshotFormat | None = None) -> str:
        """Write `<prefix>_iter_<n>.caffemodel` and `.solverstate`, and return the path of the second."""
        run = replace(
            self.settings,
            snapshot_prefix=self.settings.snapshot_prefix if prefix is None else prefix,
            snapshot_format=format or self.settings.snapshot_format,
        )
        if run.snapshot_prefix is None:
            raise RunError("snapshot needs a prefix, which starts the paths of its files.")
        if not self._is_root:
            return snapshots.paths(run.snapshot_prefix, self.iteration, run.snapshot_format == "HDF5")[1]
        return snapshots.save(self, self._runs(), run.snapshot_prefix, run.snapshot_format == "HDF5")

    def restore(self, path: FilePath | None = None) -> str | None:
        """Go on from a .solverstate file, be it Caffe's or ours, and return its path.

        Without a path it takes the last one under `snapshot_prefix`, and returns None if there is none yet.
        """

        def read() -> str | None:
            if (found := snapshots.last(self.settings.snapshot_prefix) if path is None else path) is None:
                return None
            snapshots.restore(self, self._runs(), found)
            return os.fspath(found)

        found = self._from_root(read)
        self._follow_root()
        return found

    def _runs(self) -> snapshots.Runs:
        return [*((net, self.scope) for net in self._nets), *((test.net, test.scope) for test in self.tests)]


def _prepare_snapshots(run: Settings) -> None:
    """To fail now, and not hours later."""
    if run.snapshot_prefix is not None and (run.snapshot or run.snapshot_after_train):
        snapshots.make_folder(run.snapshot_prefix)
        if run.snapshot_format == "HDF5":
            need("h5py", "data", "snapshot_format HDF5")


def _epochs(batches: Iterable[Batch], first: int) -> Iterator[Batch]:
    """It ends with the first pass that gives nothing, as a generator's second does."""
    for epoch in count(first):
        if hasattr(sampler := getattr(batches, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]  # or a DistributedSampler would repeat its order
        is_empty = True
        for batch in batches:
            is_empty = False
            yield batch
        if is_empty:
            return
