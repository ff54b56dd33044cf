"""Record a job: its ops run once, on placeholders for what each run will pass."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchdag.graph.graph import Graph
from torchdag.runtime import refs
from torchdag.runtime.ops.evaluate import evaluate
from torchdag.runtime.ops.op import Setting, unwritten
from torchdag.runtime.params import Stored
from torchdag.runtime.plan.job import Inputs, Job
from torchdag.runtime.plan.shapes import Passed
from torchdag.runtime.refs import Ref
from torchdag.runtime.trace.ir import Buffer, Saved, Trace, View, map_views
from torchdag.runtime.trace.placeholders import as_number, as_size, map_numbers
from torchdag.runtime.trace.recorder import Recorder
from torchdag.runtime.trace.sizes import assumptions
from torchdag.runtime.trace.substitute import Substitution


def take_inputs(recorder: Recorder, graph: Graph, passed: Passed, stored: Stored) -> Inputs:
    """The run's feeds and carried values as placeholders. They are the first that the trace is given."""
    simplified = assumptions().simplified
    feeds = {name: recorder.give(map_numbers(simplified, view)) for name, view in passed.feeds.items()}
    carried = {ref: _as_recorded(map_numbers(simplified, it), recorder.give) for ref, it in passed.carried.items()}
    return Inputs(graph, feeds, carried, passed.earlier, stored)


def _as_recorded(value: View | Saved, placeholder: Any) -> Any:
    return map_numbers(as_size, map_views(placeholder, value))


def record(recorder: Recorder, job: Job, inputs: Inputs, others: Mapping[Ref, View], setting: Setting) -> Trace:
    """After the inputs, the trace is given the earlier run's bases and then the `others`."""
    values: dict[Ref, Any] = dict(zip(map(refs.fed, job.fed), inputs.feeds.values(), strict=True))
    values |= inputs.carried
    for ref, value in values.items():
        recorder.name(value, ref)
    if inputs.earlier is not None:
        bases = [Buffer(size, device, given=True) for size, device in inputs.earlier.bases]
        recorder.trace.given += bases
        recorder.trace.names |= {base: f"earlier{index}" for index, base in enumerate(bases)}
        used = {*unwritten(job.ops), *job.returns.values(), *job.keep}
        for ref, value in inputs.earlier.views.items():
            if ref in used and ref not in values:
                values[ref] = _as_recorded(value, lambda it: recorder.placeholder(it._replace(buffer=bases[it.buffer])))
    for ref, view in others.items():
        values[ref] = recorder.give(view)
        recorder.name(values[ref], ref)
    params = recorder.trace.params = {recorder.view(values[ref]).buffer: ref for ref in others if ref.kind == "param"}
    if refs.ERROR_NOTICE in others:
        recorder.trace.error_flag = recorder.view(values[refs.ERROR_RECORD]), recorder.view(values[refs.ERROR_NOTICE])
        recorder.trace.returns_unchecked = job.reports == "later"
    setting = setting._replace(log=values.get(refs.LOG))

    # Each value is handed over right after its last use, so that its copy can fuse with the call that makes it.
    last_uses = {ref: op for op in job.ops for ref in op.touches}
    keep, returned = set(job.keep), dict[str, View]()
    names_of: dict[Ref, list[str]] = {}
    for name, ref in job.returns.items():
        names_of.setdefault(ref, []).append(name)

    def hand_over(ref: Ref) -> None:
        value = values.pop(ref)
        if ref in keep:
            if isinstance(value, Tensor) and 0 in recorder.view(value).strides:
                value = value.contiguous()  # a user may write into it
            if isinstance(value, Tensor) and not ref.is_stored and recorder.view(value).buffer in params:
                value = value.clone()  # or that write would change a parameter
            recorder.trace.kept[ref] = map_numbers(as_number, map_views(recorder.view, value, Tensor))
        for name in names_of.get(ref, ()):
            # Labels have a dtype of their own, and a half type would round them.
            dtype = torch.float32 if setting.dtype.itemsize < 4 and value.dtype != setting.dtype else setting.dtype
            dtype = value.dtype if ref in job.own_dtypes else dtype
            copy = value.to(setting.device, dtype, copy=True, memory_format=torch.contiguous_format)
            returned[name] = recorder.view(copy)
            recorder.name(copy, Ref("returned", name))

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
    # Passes compare sizes as they are written, so all must be written with what the recording has shown.
    assumptions().is_learning = False
    return Substitution(assumptions().simplified).trace(trace)
