"""Ops that are traced as others, so that a few primitives need backward rules. `table.py` says how one is written."""

# These enter their rewrites.
from torchdag.runtime.tracer.rewrites import memory, networks, random, recurrent, second_order, values  # noqa: F401
from torchdag.runtime.tracer.rewrites.table import REWRITES

__all__ = ["REWRITES"]
