"""Reading and writing whole files, with failures as FileErrors."""

from __future__ import annotations

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from torchdag.errors import FileError

FilePath = str | os.PathLike[str]


def read_bytes(path: FilePath, limit: int = -1) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(limit)
    except (OSError, TypeError, ValueError) as error:
        raise FileError(f"{path}: cannot be read: {_reason(error)}. Check the path.") from error


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends well. Until then, the old one stays whole."""
    with replacing_by_name(path) as draft, open(draft, "r+b") as file:
        yield file


@contextmanager
def replacing_by_name(path: FilePath) -> Iterator[Path]:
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
            yield draft
            with open(draft, "r+b") as file:
                os.fsync(file.fileno())
            _set_mode(draft, mode)  # a library may have put a file of its own in the draft's place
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
