"""The exceptions that a user's net, file or call can cause."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Base of every error that a net, a file or a call can cause."""


class DefinitionError(Error):
    """A net's layers, wiring, options or shapes do not fit together."""


class FileError(Error):
    """A file cannot be read or written, or is not what it should be."""


class RunError(Error):
    """A call does not fit its net or its scope, or a layer failed while it ran."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, with a leading space; empty when none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    return f' Did you mean "{by_lower_case[close[0]]}"?' if close else ""
