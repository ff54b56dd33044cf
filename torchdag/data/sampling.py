"""Which records a batch holds, and its random choices. Both follow from four numbers, so any batch can come next."""

from __future__ import annotations

import zlib
from typing import NamedTuple

import numpy as np

from torchdag.errors import RunError
from torchdag.layers.base import Cursor


class BatchId(NamedTuple):
    """Identifies the batch of one forward. A record's *position* counts through all epochs and all ranks."""

    seed: int
    calls: int
    rank: int
    ranks: int

    @classmethod
    def of(cls, cursor: Cursor) -> BatchId:
        batch_id = cls(cursor.seed, int(cursor.calls), int(cursor.rank), int(cursor.ranks))
        if batch_id.calls < 0 or not 0 <= batch_id.rank < batch_id.ranks:
            raise RunError(
                f"Its cursor has calls {batch_id.calls}, rank {batch_id.rank} and ranks {batch_id.ranks}. "
                "Set calls and rank to 0 or more, and rank below ranks."
            )
        return batch_id

    def positions(self, batch_size: int, rand_skip: int = 0) -> range:
        """The ranks' batches, side by side, are the batch of one process with all of their records."""
        skipped = int(draw(self.seed, "skip", range(1))[0]) % rand_skip if rand_skip else 0
        start = skipped + (self.calls * self.ranks + self.rank) * batch_size
        return range(start, start + batch_size)


def draw(seed: int, purpose: str, positions: range) -> np.ndarray:
    """A random uint64 for each position. It is a hash, since numpy's streams may change between its versions."""
    stream = _mix(np.array([seed << 32 | zlib.crc32(purpose.encode())], np.uint64))
    counts = np.arange(positions.start, positions.stop, dtype=np.uint64)
    return _mix(stream + counts * np.uint64(0x9E3779B97F4A7C15))


def shuffled(seed: int, purpose: str, epoch: int, count: int) -> np.ndarray:
    """An order of `count` things, new in each epoch."""
    return np.argsort(draw(seed, purpose, range(epoch * count, (epoch + 1) * count)))


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser. It is one to one, so no two positions draw the same."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
