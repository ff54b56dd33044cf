"""Drop the calls whose results nothing uses, so that a layer need not check which diffs are wanted."""

from __future__ import annotations

from dataclasses import replace

import torch

from torchdag.runtime.trace.host import HOST
from torchdag.runtime.trace.ir import Buffer, Item, Loop, Trace

MAX_POOL = torch.ops.torchdag.max_pool.default


def drop_dead_calls(trace: Trace) -> None:
    trace.calls = _alive(trace.calls, trace.lasting_buffers())


def _alive(items: list[Item], used: set[Buffer]) -> list[Item]:
    """The items that matter, whose reads are added to `used`. A call that writes nothing is a check, and stays."""
    alive: list[Item] = []
    for item in reversed(items):
        if isinstance(item, Loop):
            known = -1
            while known < len(used):  # a frame reads what the one before it wrote
                known, calls = len(used), _alive(item.calls, used)
            if calls:
                alive.append(replace(item, calls=calls))
        elif (
            item.op is HOST or not item.writes or any(view.buffer.given or view.buffer in used for view in item.writes)
        ):
            if item.op is MAX_POOL and item.writes[-1].buffer not in used:
                item = replace(item, args={**item.args, "winners": None})
            alive.append(item)
            used.update(view.buffer for view in item.reads)
    return alive[::-1]
