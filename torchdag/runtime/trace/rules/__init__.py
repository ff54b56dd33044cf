"""The shapes, strides and dtypes of ATen's results, found without computing anything.

An op without a rule is tried on zeros instead, which ties the plan to the sizes of its arguments.
"""

from typing import Any

import torch

from torchdag.runtime.trace.ir import Call
from torchdag.runtime.trace.rules import indexing, windows  # noqa: F401 (they enter their rules)
from torchdag.runtime.trace.rules.arithmetic import elementwise
from torchdag.runtime.trace.rules.factories import COPIES, FACTORIES, factory
from torchdag.runtime.trace.rules.table import SHAPE_RULES
from torchdag.runtime.trace.rules.trial import trial_run
from torchdag.runtime.trace.rules.views import VIEW_RULES
from torchdag.runtime.trace.schemas import describe_op


def find_results(call: Call) -> Any:
    """What the call returns, with a view for each tensor."""
    op, info, results = call.op, describe_op(call.op), None
    args = {**info.defaults, **call.args}
    try:
        if op in VIEW_RULES:
            results = VIEW_RULES[op](*args.values())
        elif info.name in FACTORIES or info.name in COPIES:
            results = factory(op, args)
        elif op in SHAPE_RULES or torch.Tag.pointwise in op.tags:
            results = SHAPE_RULES.get(op, elementwise)(op, *args.values())
            if type(results) is list:  # rules list an op's results, however many it has
                results = results[0] if len(results) == 1 else tuple(results)
    except (IndexError, ValueError, RuntimeError, ZeroDivisionError):
        pass  # the arguments or a rule's samples do not fit, and torch says best why
    return trial_run(call) if results is None else results
