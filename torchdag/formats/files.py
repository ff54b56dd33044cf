"""Reading and writing whole files, with failures as FileErrors that say what a mistaken file is."""

from __future__ import annotations

import io
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from torchdag import limits
from torchdag.errors import FileError


@dataclass(frozen=True)
class InMemory:
    """A file's content, which the caller gave in place of its path."""

    data: bytes = field(repr=False)

    def __str__(self) -> str:
        return "The file in memory"


FilePath = str | os.PathLike[str]
FileSource = FilePath | InMemory
Readable = FileSource | bytes | bytearray | memoryview | BinaryIO  # what a caller may give
First = Callable[[Path], None] | None  # gets a new file that is whole, before that takes the old one's place

_HEAD = 4096
_SHOWN = 400
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # how Python keeps such a byte of a path
SAFETENSORS = rb"(?s).{4}\0{4}\{"  # the length of a JSON header in eight bytes, and then the header

# What a file is when it is not what the caller took it for, judged by its first bytes.
_KNOWN = (
    (rb"\Z", "is empty (0 bytes). Download or save it again."),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, not the file that it stands for. Run `git lfs pull` in its repository.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|body|meta|script)",
        "is an HTML page. Download the file itself, from its raw link, instead of the page that shows it.",
    ),
    (rb"\x89HDF\r\n", "is an HDF5 file, which holds weights or data, not what is needed here. Are two paths swapped?"),
    (SAFETENSORS, "is a safetensors file, which holds weights, not what is needed here. Are two paths swapped?"),
    (rb"\x93NUMPY", "is a numpy array (.npy), not one of Caffe's files. Read it with numpy.load."),
    (rb"PK\x03\x04", "is a zip archive or a torch checkpoint. Unpack it, or give Caffe's own file."),
    (rb"\x1f\x8b", "is compressed with gzip. Unpack it first."),
    (rb"\xff\xfe|\xfe\xff", "is UTF-16 text. If text is needed here, save it as UTF-8."),
)


def as_source(given: Readable) -> FileSource:
    """A file object is read here, once, from where it stands to its end."""
    if isinstance(given, str | os.PathLike | InMemory):
        return given
    try:
        content = given.read() if hasattr(given, "read") else given
        return InMemory(content if isinstance(content, bytes) else memoryview(content).tobytes())
    except (OSError, TypeError, ValueError) as error:
        raise FileError(
            f"The {type(given).__name__} cannot be read as a file: {_reason(error)}. "
            'Give a path, bytes, or a file that is open in the mode "rb".'
        ) from None


def as_sources(given: Readable | Sequence[Readable]) -> list[FileSource]:
    is_several = isinstance(given, Sequence) and not isinstance(given, str | bytes | bytearray | memoryview)
    files: Any = given if is_several else [given]
    return [as_source(file) for file in files]


@contextmanager
def reading(path: FileSource) -> Iterator[BinaryIO]:
    if not isinstance(path, str | os.PathLike | InMemory):
        raise FileError(f"A file's path is needed here, not a {type(path).__name__} object.")
    try:
        with io.BytesIO(path.data) if isinstance(path, InMemory) else open(path, "rb") as file, holding(path):
            yield file
    except (OSError, ValueError) as error:
        # Not chained: the cause would print the whole of a text that was given as a path.
        raise FileError(f"{shown(str(path))}: cannot be read: {_reason(error)}. {_path_remedy(str(path))}") from None


def shown(text: str) -> str:
    """Text for a message: cut if it is long, and with the bytes that are not UTF-8 as escapes."""
    start = _NOT_UTF8.sub(lambda byte: f"\\x{ord(byte[0]) & 0xFF:x}", text[:_SHOWN])
    return start if len(text) <= _SHOWN else f"{start}... ({len(text):,} characters)"


def _path_remedy(path: str) -> str:
    if _NOT_UTF8.search(path):
        return "The path is not UTF-8. If it comes from a list, save that as UTF-8."
    if "\\" in path and os.sep != "\\":
        return "The path has backslashes, as on Windows. Write / in their place."
    return "Check the path."


def read_bytes(path: FileSource, count: int | None = None) -> bytes:
    """The whole file, or its first `count` bytes."""
    if isinstance(path, InMemory):
        return path.data[:count]
    with reading(path) as file:
        if count is not None:
            return file.read(count)
        limits.FILE.check(size := os.fstat(file.fileno()).st_size, str(path), FileError)
        chunks = [file.read(size)]
        while chunk := file.read(1 << 20):  # a pipe tells no size, and may never end
            limits.FILE.check(size := size + len(chunk), str(path), FileError)
            chunks.append(chunk)
        return b"".join(chunks)


def read_checked(path: FilePath) -> bytes:
    """The whole file, unless it is a known mistake, such as an HTML page."""
    data = read_bytes(path)
    if problem := known_mistake(data):
        raise FileError(f"{path} {problem}")
    return data


def read_npy(path: FilePath, dtype: type | None = None) -> np.ndarray:
    """A regular file is mapped, so that a shape which it is too short for allocates nothing."""
    mapped = os.path.isfile(path)
    data = read_bytes(path, 0 if mapped else None)  # says what is wrong with a path
    with holding(path):
        try:
            array = np.lib.format.open_memmap(path, "r") if mapped else np.lib.format.read_array(io.BytesIO(data))
            return np.array(array, dtype)
        except MemoryError:
            raise
        except Exception as error:  # numpy evaluates the header as Python, and lets errors of many types through
            raise FileError(f"{path} is not a .npy file of numbers ({error}). Save it with numpy.save.") from None


def known_mistake(data: bytes) -> str | None:
    """The rest of a sentence that starts with the file's name, for a file that is no Caffe file at all."""
    return next((problem for start, problem in _KNOWN if re.match(start, data[:_HEAD])), None)


def is_binary(data: bytes) -> bool:
    return re.search(rb"[\x00-\x08\x0e-\x19]", data[:_HEAD]) is not None


@contextmanager
def holding(path: FileSource) -> Iterator[None]:
    """Blames the file when a block that holds its content runs out of memory."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if limits.is_out_of_memory(error):
            raise FileError(f"{path}: {limits.out_of_memory(error)}") from error
        raise


@contextmanager
def replacing(path: FilePath, first: First = None) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block ends well. Until then, the old one stays whole.

    `first` runs when the new file is safely on the disk, just before it takes that place.
    """
    with replacing_by_name(path, first) as draft, open(draft, "r+b") as file:
        yield file


@contextmanager
def replacing_by_name(path: FilePath, first: First = None) -> Iterator[Path]:
    """`replacing`, for a library that takes a path to write to."""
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
                first(draft)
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
