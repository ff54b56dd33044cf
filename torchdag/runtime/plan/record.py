"""Record a job: its ops run once, on stand-ins for what each run will pass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchdag.runtime import refs
from torchdag.runtime.ops.evaluate import evaluate
from torchdag.runtime.ops.op import Setting, unwritten
from torchdag.runtime.plan.job import Inputs, Job
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.ir import Trace, View, map_views
from torchdag.runtime.trace.recorder import Recorder


def record(job: Job, inputs: Inputs, others: Mapping[Ref, Tensor], setting: Setting) -> Trace:
    """The trace is given the feeds, the carried values, the earlier run's bases and the `others`, in that order."""
    recorder = Recorder()
    passed = {**dict(zip(map(refs.fed, job.fed), inputs.feeds.values(), strict=True)), **inputs.carried}
    values: dict[Ref, Any] = {ref: map_views(recorder.give, value, Tensor) for ref, value in passed.items()}
    if inputs.earlier is not None:
        bases = [recorder.give(base) for base in inputs.earlier.bases]
        for index, base in enumerate(bases):
            recorder.name(base, f"earlier{index}")
        used = {*unwritten(job.ops), *job.returns.values(), *job.keep}
        for ref, value in inputs.earlier.kept.views.items():
            if ref in used and ref not in values:
                values[ref] = map_views(lambda view: view.within(bases[view.buffer]), value)
    values |= {ref: recorder.give(tensor) for ref, tensor in others.items()}
    setting = setting._replace(log=values.get(refs.LOG))

    # Each value is handed over after its last use, so that recording needs no more memory than a run.
    last_uses = {ref: op for op in job.ops for ref in op.touches}
    keep, returned = set(job.keep), dict[str, View]()
    names_of: dict[Ref, list[str]] = {}
    for name, ref in job.returns.items():
        names_of.setdefault(ref, []).append(name)

    def hand_over(ref: Ref) -> None:
        value = values.pop(ref)
        if ref in keep:
            if isinstance(value, Tensor) and 0 in value.stride():
                value = value.contiguous()  # a user may write into it
            recorder.trace.kept[ref] = map_views(recorder.view, value, Tensor)
        for name in names_of.get(ref, ()):
            # Labels have a dtype of their own, and a half type would round them.
            dtype = torch.float32 if setting.dtype.itemsize < 4 and value.dtype != setting.dtype else setting.dtype
            copy = value.to(setting.device, dtype, copy=True, memory_format=torch.contiguous_format)
            returned[name] = recorder.view(copy)
            recorder.trace.names[returned[name].buffer] = Ref("returned", name)

    for ref in (*passed, *others):
        recorder.name(values[ref], ref)
    with recorder.recording():
        for op in job.ops:
            recorder.origin = op
            evaluate(op, values, setting)
            for ref in op.touches:
                if last_uses[ref] is op:
                    hand_over(ref)
        for ref in list(values):
            hand_over(ref)
    trace = recorder.finish()
    trace.returned = [returned[name] for name in job.returns]
    return trace
