"""A user's mistake ends in one message, and any other failure in a traceback."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable

from torchdag.errors import Error


def reported(command: Callable[[], None]) -> int:
    """The exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"torchdag: warning: {message}", file=sys.stderr)
            command()
    except Error as error:
        print(f"torchdag: error: {error}", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"torchdag: error: Out of memory. {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
