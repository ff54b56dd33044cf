"""How large things may be. Each limit is far above real models, and is checked before the memory or time is spent."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torchdag.errors import DefinitionError, Error


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, count: int, subject: str, error: type[Error] = DefinitionError) -> None:
        if count > self.most:
            raise error(
                f"{subject} has {count:,} {self.unit}, and the limit is {self.most:,}. "
                "Check it for a mistake or damage, or make it smaller."
            )


FILE = Limit(2**31 - 1, "bytes")  # of one that is read whole; protobuf parses no more
PROTOTXT = Limit(2**25, "characters")
NESTING = Limit(40, "levels of braces")
LOOPS = Limit(8, "loops inside one another")
LAYERS = Limit(100_000, "layers")
BLOBS = Limit(100_000, "bottoms and tops")
AXES = Limit(32, "axes")
ELEMENTS = Limit(2**33, "elements")
FRAMES = Limit(10_000_000, "frames")
WINDOW = Limit(4095, "places")
PRIORS = Limit(256, "values")
RECORDS = Limit(2**24, "records")
PREFETCH = Limit(1024, "batches")
ITER_SIZE = Limit(1_000_000, "batches")
WORKERS = Limit(1024, "workers")
TEST_NETS = Limit(256, "test nets")


def check_shape(shape: Sequence[int], subject: str, error: type[Error] = DefinitionError) -> None:
    AXES.check(len(shape), subject, error)
    count = 1
    for size in shape:
        if not isinstance(size, int):
            size = int(size)  # numpy's integers would overflow
        count *= size or 1  # an empty batch does not excuse the other axes, over which kernels still loop
    if count > ELEMENTS.most:
        ELEMENTS.check(count, f"{subject}, of shape {tuple(shape)},", error)


def is_out_of_memory(error: BaseException) -> bool:
    """On the CPU, torch raises a plain RuntimeError."""
    signs = "can't allocate memory", "not enough memory", "out of memory", "bad_alloc"
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


def out_of_memory(error: BaseException) -> str:
    detail = str(error).partition("\n")[0] or type(error).__name__
    return f"Out of memory ({detail}). Use a smaller batch or net, or free some memory."
