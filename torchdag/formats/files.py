"""Reading and writing whole files, with failures as FileErrors."""

from __future__ import annotations

import os
import shutil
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
    except (OSError, ValueError) as error:
        raise FileError(f"{path}: cannot be read: {_reason(error)}. Check the path.") from error


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends well. Until then, the old one stays whole."""
    try:
        target = Path(os.path.realpath(path))  # keeps a symbolic link a link
        if target.exists() and not target.is_file():
            raise FileError(f"{path}: cannot be written: it is a folder or a device. Give the path of a file.")
        # Not from tempfile, whose files only their owner can read.
        draft = target.with_name(f".torchdag-{uuid.uuid4().hex}.tmp")
        try:
            with open(draft, "x+b") as file:
                with suppress(OSError):  # there may be no old file, and some file systems have no modes
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise FileError(
            f"{path}: cannot be written: {_reason(error)}. Check that its folder exists, is writable and has room."
        ) from error


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
