"""The torchdag command. A user's mistake ends in one message, and any other failure in a traceback."""

from __future__ import annotations

import io
import os
import sys
import warnings
from collections.abc import Sequence

from torchdag.cli.arguments import make_parser
from torchdag.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that its encoding lacks
    if getattr(args, "allow_python", False):
        sys.path.append(os.getcwd())  # where `python -m` looks too
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"torchdag: warning: {message}", file=sys.stderr)
            args.run(args)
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
