"""Drop the calls whose results nothing uses, so that a layer need not check which diffs are wanted."""

from __future__ import annotations

from torchdag.runtime.host import HOST
from torchdag.runtime.trace import Trace


def drop_dead_calls(trace: Trace) -> None:
    used = {*trace.kept_buffers(), *(view.buffer for view in trace.returned)}
    alive = []
    for call in reversed(trace.calls):
        if call.op is HOST or any(view.buffer.given or view.buffer in used for view in call.writes):
            alive.append(call)
            used.update(view.buffer for view in call.reads)
    trace.calls = alive[::-1]
