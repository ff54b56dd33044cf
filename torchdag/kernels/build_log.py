"""Reads the log of a failed build: what went wrong, and whether it would go wrong again."""

from __future__ import annotations

import re

_DIAGNOSTIC = re.compile(
    r"\b(error|fatal)\s*:|: not found"
    r"|\bld(\.\w+)?: (?!warning)|undefined reference|multiple definition"  # GNU ld does not say "error".
    r"|^OSError: "  # The library was linked, but cannot be loaded.
)

_TRANSIENT = re.compile(
    r"\b(Killed|Terminated|Hangup|Interrupt|KeyboardInterrupt)\b|interrupted by user|(due to|terminated with) signal"
    r"|No space left|quota exceeded|(size|time) limit exceeded|Input/output error|Stale file handle"
    r"|[Oo]ut of memory|memory exhausted|Cannot allocate memory|MemoryError|bad_alloc|failed to map segment"
    r"|Resource temporarily unavailable|Too many open files"
    # A compiler that is killed outright says nothing: ninja quotes its command and goes on to its own next line.
    r"|^FAILED: .*\n.*\n(\[\d+/\d+\]|ninja: )",
    re.MULTILINE,
)


def telling_lines(log: str) -> str:
    """The first errors of the compiler, the linker or the loader or, failing that, the end of the log."""
    lines = log.strip().splitlines()
    errors = [line for line in lines if _DIAGNOSTIC.search(line) or _TRANSIENT.search(line)]
    return "\n".join(line[:400] for line in errors[:8] or lines[-8:])


def is_transient(log: str) -> bool:
    """Whether the build was stopped or ran out of something, so that the same build may yet succeed."""
    return _TRANSIENT.search(log) is not None
