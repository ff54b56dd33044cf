"""The strings of a prototxt that did not come through as their author typed them."""

from __future__ import annotations

import re
import warnings

from torchdag.errors import DefinitionError
from torchdag.formats.options import DROPPED
from torchdag.formats.schema import Message, is_repeated

UNDECODED = "\N{REPLACEMENT CHARACTER}"  # what bytes that are not UTF-8 were read as
NOT_UTF8 = "is not UTF-8 text. Save the file as UTF-8."
BACKSLASHES = "In a prototxt a backslash starts an escape, so write a Windows path with / or with two backslashes."

_PATHS = {
    *("source", "mean_file", "root_folder", "file_name"),
    *("net", "train_net", "test_net", "snapshot_prefix", "weights"),
}


def check_strings(message: Message) -> None:
    """Checks a layer or a solver, with its blocks of options. A net inside it has a turn of its own."""
    for field, value in message.ListFields():
        if field.name in DROPPED:
            continue
        if field.message_type and field.message_type.name != "NetParameter":
            for block in value if is_repeated(field) else [value]:
                check_strings(block)
        elif field.type == field.TYPE_STRING:
            for text in value if is_repeated(field) else [value]:
                _check(field.name, text)


def _check(field: str, text: str) -> None:
    if UNDECODED in text and field == "name":  # a weights file's names are read the same way, so they still match
        warnings.warn(f"The name {text[:200]!r} in a prototxt {NOT_UTF8}", stacklevel=1)
    elif UNDECODED in text:
        raise DefinitionError(f"its {field} {text[:200]!r} {NOT_UTF8}")
    if field in _PATHS and re.search(r"[\x00-\x1f]", text):
        raise DefinitionError(f"its {field} has a control character: {text[:200]!r}. {BACKSLASHES}")
