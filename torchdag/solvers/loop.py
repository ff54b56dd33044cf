"""Whole training runs, with their tests, snapshots and progress."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from dataclasses import replace
from itertools import count, islice, repeat

import torch
from torch import Tensor

from torchdag.dense import plain_tensors
from torchdag.errors import Error, RunError
from torchdag.formats.files import FilePath
from torchdag.net import graph_of
from torchdag.optional import need
from torchdag.scope import state_of
from torchdag.solvers import snapshots
from torchdag.solvers.distributed import Ranks
from torchdag.solvers.evaluation import Evaluator
from torchdag.solvers.optimizers import scheduled_rate
from torchdag.solvers.progress import Progress
from torchdag.solvers.settings import Report, Settings
from torchdag.solvers.signals import listening
from torchdag.solvers.step import Batch, TrainingStep

MOST_UNREAD = 4096  # iterations


class TrainingLoop:
    """Repeats a step. With several ranks, the root alone reports, tests and writes snapshots."""

    def __init__(self, step: TrainingStep, tests: Iterable[Evaluator]) -> None:
        self.step, self.tests, self.ranks = step, tuple(tests), Ranks()
        self.requests: set[str] = set()  # "stop" and "snapshot", from signals, callbacks and other threads
        self.losses: deque[float] = deque()  # the last ones, whose mean is reported
        self._unread: list[tuple[int, Sequence[Tensor]]] = []  # iterations, and their losses

    @property
    def rate(self) -> float:
        return scheduled_rate(self.step.optimizer, self.step.iteration)

    def solve(self, batches: Iterable[Batch] | None, settings: Settings) -> None:
        self.ranks.follow_root()
        stream, last = self._stream(batches, settings.max_iter)
        self.ranks.from_root(lambda: _prepare_snapshots(settings))
        # The ranks vote after each test, so all must know when one is due.
        interval, at_first = self.ranks.from_root(lambda: (settings.test_interval, settings.test_initialization))
        settings = replace(settings, test_interval=interval, test_initialization=at_first)
        if not self.ranks.is_root:
            settings = replace(settings, progress=False, debug_info=False, callbacks=())
        self.requests.clear()
        self._unread.clear()
        self.losses = deque(self.losses, settings.average_loss)
        with (
            listening(settings, self.requests),
            closing(Progress(settings, self.step.iteration, last, settings.progress)) as progress,
        ):
            try:
                self.run(settings, stream, progress)
            except Error:
                self._take_losses()  # the run may go on after a bad batch
                raise

    def run(self, settings: Settings, stream: Iterator[Batch], progress: Progress, *, last_test: bool = True) -> None:
        step, saved_at = self.step, None

        def tell(report: Report) -> None:
            progress(report)
            self.ranks.call_back(settings.callbacks, report)

        def save() -> None:
            nonlocal saved_at
            self.read_losses()
            if settings.snapshot_prefix is not None and saved_at != step.iteration:
                progress.say(f"Snapshot: {self.snapshot(settings)}")
            saved_at = step.iteration

        def agreed(*own: str, bookmarks: Iterable[Callable[[], None]] = ()) -> set[str]:
            """What any rank asks for, with a snapshot seen to."""
            requests = self.requests.union(own)
            self.requests -= requests & {"snapshot"}
            requests = self.ranks.agree(requests)
            if "stop" in requests:
                for go_back in bookmarks:  # a resumed run starts with these tests
                    go_back()
            if requests & {"stop", "snapshot"}:
                save()
            return requests

        while True:
            has_more = settings.max_iter is None or step.iteration < settings.max_iter
            batches = list(islice(stream, step.iter_size)) if has_more and "stop" not in self.requests else []
            requests = agreed() if len(batches) == step.iter_size else agreed("end")
            if requests & {"stop", "end"}:
                break
            if self.is_due(settings.test_interval) and (step.iteration or settings.test_initialization):
                self.read_losses()
                bookmarks = [test.bookmark() for test in self.tests]
                self.report_tests(tell)
                if "stop" in (requests := agreed(bookmarks=bookmarks)):
                    break
            iteration, rate = step.iteration, self.rate
            outputs, losses = self.train(batches, settings)
            self._unread.append((iteration, losses))
            is_shown = settings.callbacks or progress.shows(iteration)
            if is_shown or not step.scope.is_on_gpu or len(self._unread) >= MOST_UNREAD:
                self.read_losses()
                tell(Report("train", iteration, sum(self.losses) / len(self.losses), rate, outputs))
            else:
                progress.count()
            if self.is_due(settings.snapshot):
                save()
        self.read_losses()
        if "stop" in requests:
            progress.say(f"Stopped at iteration {step.iteration}.")
        else:
            if settings.snapshot_after_train:
                save()
            if last_test:
                self.report_tests(tell)
        agreed()  # no rank leaves before the root's files are whole

    def read_losses(self) -> None:
        """This waits for a GPU, so it is put off until someone is to see them."""
        self.step.scope.wait_for_checks()
        self._take_losses()

    def _take_losses(self) -> None:
        made = [losses for iteration, losses in self._unread if iteration < self.step.iteration]
        self._unread.clear()
        self.losses.extend(_means(made))

    def train(self, batches: Sequence[Batch], settings: Settings) -> tuple[dict[str, Tensor], list[Tensor]]:
        """Make one iteration, and return its outputs and its batches' losses."""
        losses: list[Tensor] = []
        outputs = self.step.run(batches, None, losses, settings.debug_info and self.is_due(settings.display))
        return outputs, losses

    def is_due(self, interval: int) -> bool:
        return interval > 0 and self.step.iteration % interval == 0

    def report_tests(self, tell: Callable[[Report], None]) -> None:
        if not self.ranks.is_root:
            return
        for index, test in enumerate(self.tests):
            if (means := test.score(lambda: "stop" in self.requests)) is not None:
                tell(Report("test", self.step.iteration, test.loss, self.rate, means, index))

    def snapshot(self, settings: Settings) -> str:
        """Write a snapshot where the settings say, and return its state's path."""
        prefix, hdf5 = settings.snapshot_prefix, settings.snapshot_format == "HDF5"
        if prefix is None:
            raise RunError("snapshot needs a prefix, which starts the paths of its files.")
        if not self.ranks.is_root:
            return snapshots.paths(prefix, self.step.iteration, hdf5)[1]
        return snapshots.save(self.step, self.losses, self.nets(), prefix, hdf5)

    def restore(self, path: FilePath | None, prefix: FilePath | None) -> str | None:
        """Go on from a state's file, or else from the last one under the prefix. Returns its path, if there is one."""

        def read() -> str | None:
            found = snapshots.last(prefix) if path is None else path
            if found is None:
                return None
            snapshots.restore(self.step, self.losses, self.nets(), found)
            return os.fspath(found)

        found = self.ranks.from_root(read)
        self.ranks.follow_root()
        return found

    def nets(self) -> snapshots.Nets:
        trained = [(graph, self.step.scope) for graph in self.step.graphs]
        return trained + [(graph_of(test.net), state_of(test.scope)) for test in self.tests]

    def _stream(self, batches: Iterable[Batch] | None, max_iter: int | None) -> tuple[Iterator[Batch], int | None]:
        """The batches, and the iteration at which they end if that is known."""
        if batches is None:
            if inputs := list(self.step.graphs[0].required_inputs):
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
            return iter(batches), None if size is None else self.step.iteration + size // self.step.iter_size
        # A run that is resumed goes on at its place in the epoch.
        epoch, place = divmod(self.step.iteration * self.step.iter_size, size) if size else (0, 0)
        return islice(_epochs(batches, epoch), place, None), max_iter


def _means(iterations: Sequence[Sequence[Tensor]]) -> list[float]:
    """Each iteration's mean loss."""
    if len(iterations) < 2:
        return [sum(loss.item() for loss in losses) / len(losses) for losses in iterations]
    with plain_tensors():
        table = torch.stack([loss for losses in iterations for loss in losses]).view(len(iterations), -1)
    return [sum(losses) / len(losses) for losses in table.tolist()]


def _prepare_snapshots(settings: Settings) -> None:
    """Check that snapshots can be written, to fail now and not hours later."""
    if settings.snapshot_prefix is not None and (settings.snapshot or settings.snapshot_after_train):
        snapshots.make_folder(settings.snapshot_prefix)
        if settings.snapshot_format == "HDF5":
            need("h5py", "data", "snapshot_format HDF5")


def _epochs(batches: Iterable[Batch], first: int) -> Iterator[Batch]:
    """The batches again and again, until a pass gives nothing, as the second of a generator does."""
    for epoch in count(first):
        if hasattr(sampler := getattr(batches, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]  # or a DistributedSampler would repeat its order
        is_empty = True
        for batch in batches:
            is_empty = False
            yield batch
        if is_empty:
            return
