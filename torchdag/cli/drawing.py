"""The draw command."""

from __future__ import annotations

from argparse import Namespace

from torchdag.cli import opening
from torchdag.interop import drawing


def draw(args: Namespace) -> None:
    """Save a picture of a net."""
    drawing.draw(opening.load_net(args, args.phase), args.output, rankdir=args.rankdir)
