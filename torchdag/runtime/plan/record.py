"""What to plan, and its recording: the ops run once, on stand-ins for what each run will pass."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torchdag.runtime.ops import op as names
from torchdag.runtime.ops.evaluate import evaluate
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.trace.ir import Saved, Trace, View, map_views
from torchdag.runtime.trace.recorder import Recorder

if TYPE_CHECKING:
    from torchdag.runtime.plan.plan import Result


class Request(NamedTuple):
    ops: Sequence[Op]
    feeds: Mapping[str, Tensor | Saved]  # examples of what each run will pass, in this order
    earlier: Sequence[Result] = ()  # likewise: results whose values the ops read, a later one hiding an earlier
    keep: Collection[str] = ()
    returns: Mapping[str, str] = {}  # the caller's name -> the value's
    frozen: frozenset[str] = frozenset()


def unwritten(ops: Sequence[Op]) -> list[str]:
    """What the ops use before any of them has written it."""
    written: set[str] = set()
    needed: dict[str, None] = {}
    for op in ops:
        needed.update((name, None) for name in (*op.reads, *op.updates) if name not in written)
        written.update(op.writes)
    return list(needed)


def record(request: Request, stored: Mapping[str, Tensor], setting: Setting) -> Trace:
    recorder = Recorder()
    feeds = {name: map_views(recorder.give, value, Tensor) for name, value in request.feeds.items()}
    used = {*unwritten(request.ops), *request.returns.values(), *request.keep}
    values: dict[str, Any] = {}
    for result in request.earlier:
        bases = [recorder.give(base) for base in result.bases]
        for name in used & result.plan.kept.keys():
            values[name] = map_views(lambda view: view.within(bases[view.buffer]), result.plan.kept[name])  # noqa: B023
    values |= feeds | {name: recorder.give(tensor) for name, tensor in stored.items()}
    setting = setting._replace(log=values.get(names.LOG))

    # Each value is handed over after its last use, so that recording needs no more memory than a run.
    last_uses = {name: op for op in request.ops for name in (*op.reads, *op.updates, *op.writes)}
    keep, returned = set(request.keep), dict[str, list[View]]()
    for name in request.returns.values():
        returned.setdefault(name, []).append(None)  # type: ignore[arg-type]

    def hand_over(name: str) -> None:
        value = values.pop(name)
        if name in keep:
            if isinstance(value, Tensor) and 0 in value.stride():
                value = value.contiguous()  # a user may write into it
            recorder.trace.kept[name] = map_views(recorder.view, value, Tensor)
        for index in range(len(returned.get(name, ()))):
            # Labels have a dtype of their own, and a half type would round them.
            dtype = torch.float32 if setting.dtype.itemsize < 4 and value.dtype != setting.dtype else setting.dtype
            copy = value.to(setting.device, dtype, copy=True, memory_format=torch.contiguous_format)
            returned[name][index] = recorder.view(copy)

    with recorder.recording():
        for op in request.ops:
            recorder.origin = op
            evaluate(op, values, setting)
            for name in dict.fromkeys((*op.reads, *op.updates, *op.writes)):
                if last_uses[name] is op:
                    hand_over(name)
        for name in list(values):
            hand_over(name)
    trace = recorder.finish()
    trace.returned = [returned[name].pop() for name in request.returns.values()]
    return trace
