"""The torchdag command."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Sequence

from torchdag.cli.arguments import make_parser
from torchdag.cli.reporting import reported


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that its encoding lacks
    if getattr(args, "allow_python", False):
        sys.path.append(os.getcwd())  # where `python -m` looks too
    return reported(lambda: args.run(args))
