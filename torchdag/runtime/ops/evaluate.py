"""Record one op, with all that any op may need: its device, frozen parameters, debug_info."""

from functools import partial
from typing import Any

from torch import Tensor

from torchdag.layers.tensors import widened
from torchdag.runtime.debug import Magnitude
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.refs import Ref
from torchdag.runtime.state import resolve_device
from torchdag.runtime.trace.blame import blaming
from torchdag.runtime.trace.host import call_on_host, find_handle
from torchdag.runtime.trace.recorder import Recorder


def evaluate(op: Op, values: dict[Ref, Any], setting: Setting) -> None:
    """Run the op under the current recorder, and add what it writes to `values`."""
    recorder = Recorder.current()
    outer, recorder.origin = recorder.origin, op
    with blaming(op):
        if op.device is not None:
            setting = setting._replace(device=resolve_device(op.device))
        # The op changes a copy of what is frozen or lies on another device. A loop leaves that to the ops inside it.
        copies = {}
        for ref in op.updates:
            device = values[ref].device if op.kind == "update" else setting.device
            if not op.is_loop and (ref in setting.frozen or values[ref].device != device):
                copies[ref] = values[ref].to(device, copy=True)
        results = op.run(setting, *[copies.get(ref, values[ref]) for ref in (*op.reads, *op.updates)])
        for ref, copy in copies.items():
            if ref not in setting.frozen:
                values[ref].copy_(copy)
        for ref, result in zip(op.writes, results, strict=True):
            values[ref] = result
            recorder.name(result, ref)
        if setting.log is not None:
            _log_magnitudes(op, values, setting.log)
    recorder.origin = outer


def _log_magnitudes(op: Op, values: dict[Ref, Any], log: Tensor) -> None:
    """Have each replay log the op's parameters and what it has written."""
    if op.kind == "update" or op.is_loop or (op.kind == "forward" and op.type in ("Split", "Loss")):
        return
    params = [ref for ref in op.reads if ref.kind == "param" and op.kind == "forward"]
    for ref in dict.fromkeys((*params, *op.writes, *op.updates)):
        if isinstance(value := values[ref], Tensor) and value.numel():
            call_on_host(partial(_note, op, ref), [widened(value).abs().mean()], [log])


def _note(op: Op, ref: Ref, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    find_handle(outputs[0]).content.append(Magnitude(op.kind, op.name, str(ref), float(inputs[0])))
