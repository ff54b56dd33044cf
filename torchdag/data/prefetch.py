"""A thread that reads the coming batches while the net works on this one."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from queue import SimpleQueue

import numpy as np

from torchdag.data.turn import Turn

Batch = Sequence[np.ndarray]
Read = Callable[[Turn], Batch]
"""It calls nothing of torch's, so the thread starts no thread pool and touches no setting."""

_PATIENCE = 2.0  # seconds to wait for the batch under way, when the thread is to end


class Prefetcher:
    """The thread opens the source, and closes it and ends when this object is dropped or Python exits."""

    def __init__(self, open_source: Callable[[], AbstractContextManager[Read]], depth: int) -> None:
        self._depth = depth
        self._ahead: dict[Turn, Future[Batch]] = {}
        self._jobs: SimpleQueue[tuple[Turn, Future[Batch]] | None] = SimpleQueue()
        thread = threading.Thread(target=_work, args=(open_source, self._jobs), name="torchdag-data", daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop, thread, self._jobs, self._ahead)

    def get(self, turn: Turn) -> Batch:
        """Raises what reading this batch raised."""
        if turn != next(iter(self._ahead), None):
            _cancel(self._ahead)
        for calls in range(turn.calls + len(self._ahead), turn.calls + self._depth + 1):
            coming = turn._replace(calls=calls)
            self._ahead[coming] = future = Future[Batch]()
            self._jobs.put((coming, future))
        return self._ahead.pop(turn).result()


def _work(
    open_source: Callable[[], AbstractContextManager[Read]], jobs: SimpleQueue[tuple[Turn, Future[Batch]] | None]
) -> None:
    with ExitStack() as stack:
        read = None
        for turn, future in iter(jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    read = read or stack.enter_context(open_source())
                    future.set_result(read(turn))
                except BaseException as error:  # a forward may be waiting
                    future.set_exception(error)


def _cancel(ahead: dict[Turn, Future[Batch]]) -> None:
    while ahead:
        ahead.popitem()[1].cancel()


def _stop(
    thread: threading.Thread, jobs: SimpleQueue[tuple[Turn, Future[Batch]] | None], ahead: dict[Turn, Future[Batch]]
) -> None:
    """Waiting lets the caller rewrite the source at once, and Python not end the thread inside a library."""
    if thread.is_alive():  # it is not in a forked child
        _cancel(ahead)
        jobs.put(None)
        if thread is not threading.current_thread():  # the collector may run anywhere
            thread.join(_PATIENCE)
