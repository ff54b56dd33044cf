"""A thread that reads the coming batches while the net works on this one."""

from __future__ import annotations

import atexit
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from queue import SimpleQueue

import numpy as np

from torchdag.data.sampling import BatchId

Batch = Sequence[np.ndarray]
Read = Callable[[BatchId], Batch]
"""A reader calls nothing of torch's, so the thread starts no thread pool and touches no setting."""

_Jobs = SimpleQueue[tuple[BatchId, Future[Batch]] | None]  # None ends the thread
_PATIENCE = 2.0  # seconds to wait for the batch under way, when the thread is to end


class Prefetcher:
    """The thread opens the source, and closes it and ends when this object is dropped or Python exits."""

    def __init__(self, open_source: Callable[[], AbstractContextManager[Read]], depth: int) -> None:
        self._depth = depth
        self._ahead: dict[BatchId, Future[Batch]] = {}
        self._jobs: _Jobs = SimpleQueue()
        thread = threading.Thread(target=_work, args=(open_source, self._jobs), name="torchdag-data", daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop, thread, self._jobs, self._ahead)
        # Exit hooks run last to first, and the thread must end before h5py's hook frees what it is reading.
        atexit.register(self.close)

    def get(self, batch_id: BatchId) -> Batch:
        """Raises what reading this batch raised."""
        if batch_id != next(iter(self._ahead), None):
            _cancel(self._ahead)
        for calls in range(batch_id.calls + len(self._ahead), batch_id.calls + self._depth + 1):
            coming = batch_id._replace(calls=calls)
            self._ahead[coming] = future = Future[Batch]()
            self._jobs.put((coming, future))
        return self._ahead.pop(batch_id).result()


def _work(open_source: Callable[[], AbstractContextManager[Read]], jobs: _Jobs) -> None:
    with ExitStack() as stack:
        read = None
        for batch_id, future in iter(jobs.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    read = read or stack.enter_context(open_source())
                    future.set_result(read(batch_id))
                except BaseException as error:  # a forward may be waiting
                    future.set_exception(error)


def _cancel(ahead: dict[BatchId, Future[Batch]]) -> None:
    while ahead:
        ahead.popitem()[1].cancel()


def _stop(thread: threading.Thread, jobs: _Jobs, ahead: dict[BatchId, Future[Batch]]) -> None:
    """Ends the thread and waits, so that the source may be rewritten at once and no exit kills it in a library."""
    if thread.is_alive():  # it is not in a forked child
        _cancel(ahead)
        jobs.put(None)
        if thread is not threading.current_thread():  # the collector may run anywhere
            thread.join(_PATIENCE)
