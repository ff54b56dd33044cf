"""Packages that only some features need."""

from __future__ import annotations

import importlib
from typing import Any

from torchdag.errors import Error


def need(module: str, extra: str, purpose: str) -> Any:
    """The imported module. `purpose` starts a sentence, as in "Reading an LMDB"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Error(f'{purpose} needs {module} ({error}). Install it with: pip install "torchdag[{extra}]"') from None
