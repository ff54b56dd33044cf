"""A root scope's random draws, and how those of a worker process part from them."""

from __future__ import annotations

import hashlib
import itertools
import os
from multiprocessing.context import get_spawning_popen
from numbers import Integral
from typing import Any
from weakref import WeakSet

from torchdag.errors import RunError

_streams: WeakSet[RandomStream] = WeakSet()
_workers = 0  # how many this process has handed its streams to


class RandomStream:
    """Gives each run the key of its random draws."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed  # data layers and fillers draw from this, and not from the keys
        self.is_seeded = False
        self._keys = itertools.count()
        self._earlier_workers = _workers
        _streams.add(self)

    def next_key(self) -> int:
        return next(self._keys) % 2**62

    def restart(self, seed: int) -> None:
        seed = whole_seed(seed)
        self.position = seed, seed * 0x9E3779B97F4A7C15
        self._earlier_workers = _workers

    def follow(self, other: RandomStream) -> None:
        """Draw what the other stream will."""
        self.position, self.is_seeded = other.position, other.is_seeded

    @property
    def position(self) -> tuple[int, int]:
        """The seed and the next key, which decide all draws to come."""
        key = next(self._keys)
        self._keys = itertools.count(key)
        return self.seed, key

    @position.setter
    def position(self, position: tuple[int, int]) -> None:
        self.is_seeded, self.seed, self._keys = True, position[0], itertools.count(position[1])

    def worker_position(self) -> tuple[int, int]:
        """Where the latest worker starts. That follows from the position here and from the workers since seeding."""
        digest = hashlib.blake2b(repr((self.position, _workers - self._earlier_workers)).encode()).digest()
        return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:11], "little")

    def pickled_position(self) -> tuple[int, int]:
        """Where a copy starts: here, unless the pickle is how a spawned worker gets the stream."""
        if get_spawning_popen() is None:
            return self.position
        _count_worker()
        return self.worker_position()


def whole_seed(seed: Any) -> int:
    if not isinstance(seed, Integral):
        raise RunError(f"A seed is a whole number, not {seed!r}.")
    return int(seed)


def _count_worker() -> None:
    global _workers
    _workers += 1


def _become_worker() -> None:
    """A forked process has copies of all streams, so each worker would draw what the others do."""
    for stream in _streams:
        # One that was not seeded yet still takes the seed of its first `init`.
        stream.position, stream.is_seeded = stream.worker_position(), stream.is_seeded


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_worker, after_in_child=_become_worker)
