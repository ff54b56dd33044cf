"""Text files that list other files."""

from __future__ import annotations

import codecs
import os

from torchdag.errors import FileError
from torchdag.formats.files import read_bytes


def read_list(path: str, each_line: str) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Their bytes reach the file system unchanged."""
    data = read_bytes(path)
    if b"\0" in data:
        raise FileError(f"{path} is not UTF-8 text. The source is a text file with {each_line} on each line.")
    lines = (os.fsdecode(line.removeprefix(codecs.BOM_UTF8)).strip() for line in data.splitlines())
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not numbered:
        raise FileError(f"{path} is empty. It needs {each_line} on each line.")
    return numbered
