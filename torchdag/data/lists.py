"""Text files that list other files."""

from __future__ import annotations

from torchdag.errors import FileError
from torchdag.formats.files import read_bytes


def read_list(path: str, each_line: str) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Bytes that are not UTF-8 reach the file system as they are."""
    data = read_bytes(path)
    if b"\0" in data:
        raise FileError(f"{path} is not UTF-8 text. The source is a text file with {each_line} on each line.")
    lines = (line.decode("utf-8-sig", "surrogateescape").strip() for line in data.splitlines())
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not numbered:
        raise FileError(f"{path} is empty. It needs {each_line} on each line.")
    return numbered
