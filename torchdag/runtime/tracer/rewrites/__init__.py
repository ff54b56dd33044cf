"""Ops that are traced as other ops, so that a few primitives need backward rules. `table.py` says how one is written."""

from torchdag.runtime.tracer.rewrites import memory, networks, random, recurrent, values  # noqa: F401 (they enter theirs)
from torchdag.runtime.tracer.rewrites.table import REWRITES

__all__ = ["REWRITES"]
