"""Reading and writing whole files, with failures as FileErrors."""

from __future__ import annotations

import os
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from torchdag import limits
from torchdag.errors import FileError

FilePath = str | os.PathLike[str]


def read_bytes(path: FilePath, count: int | None = None) -> bytes:
    """The whole file, or its first `count` bytes."""
    try:
        with Path(path).open("rb") as file, holding(path):
            if count is not None:
                return file.read(count)
            limits.FILE.check(size := os.fstat(file.fileno()).st_size, str(path), FileError)
            chunks = [file.read(size)]
            while chunk := file.read(1 << 20):  # a pipe tells no size, and may never end
                limits.FILE.check(size := size + len(chunk), str(path), FileError)
                chunks.append(chunk)
            return b"".join(chunks)
    except (OSError, TypeError, ValueError) as error:
        raise FileError(f"{path}: cannot be read: {_reason(error)}. Check the path.") from error


@contextmanager
def holding(path: FilePath) -> Iterator[None]:
    """For a block that has a file's content in memory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if limits.is_out_of_memory(error):
            raise FileError(f"{path}: {limits.out_of_memory(error)}") from error
        raise


@contextmanager
def replacing(path: FilePath, first: Callable[[], None] | None = None) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends well. Until then, the old one stays whole.

    `first` runs when the new file is safely on the disk, just before it takes that place.
    """
    with replacing_by_name(path, first) as draft, open(draft, "r+b") as file:
        yield file


@contextmanager
def replacing_by_name(path: FilePath, first: Callable[[], None] | None = None) -> Iterator[Path]:
    """The same, for a library that takes a path to write to."""
    try:
        target = Path(os.path.realpath(path))  # keeps a symbolic link a link
        if target.exists() and not target.is_file():
            raise FileError(f"{path}: cannot be written: it is a folder or a device. Give the path of a file.")
        # Not from tempfile, whose files only their owner can read.
        draft = target.with_name(f".torchdag-{uuid.uuid4().hex}.tmp")
        try:
            draft.touch(exist_ok=False)
            mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
            _set_mode(draft, mode | stat.S_IRUSR | stat.S_IWUSR)
            with holding(path):
                yield draft
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            _set_mode(draft, mode)  # a library may have put a file of its own in the draft's place
            if first:
                first()
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise FileError(
            f"{path}: cannot be written: {_reason(error)}. Check that its folder exists, is writable and has room."
        ) from error


def _set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # some file systems have no modes
        path.chmod(mode)


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
