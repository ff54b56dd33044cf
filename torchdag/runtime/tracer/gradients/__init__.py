"""The backward of each ATen op that traced code may use. `table.py` says how a rule is written."""

from torchdag.runtime.tracer.gradients import elementwise, networks, reductions, shaping  # noqa: F401 (they enter rules)
from torchdag.runtime.tracer.gradients.table import RULES

__all__ = ["RULES"]
