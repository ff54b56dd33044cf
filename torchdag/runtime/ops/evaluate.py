"""Record one op on named values, with all that any op may need: its device, frozen parameters, debug_info."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchdag import limits
from torchdag.errors import Error, RunError
from torchdag.runtime.debug import probe
from torchdag.runtime.ops.op import Op, Setting
from torchdag.runtime.trace.ir import NO_ORIGIN, Origin
from torchdag.runtime.trace.recorder import Recorder
from torchdag.scope import resolve_device


def evaluate(op: Op, values: dict[str, Any], setting: Setting) -> None:
    """Adds what the op writes to `values`."""
    recorder = Recorder.current()
    outer, recorder.origin = recorder.origin, op
    with blaming(op):
        if op.device is not None:
            setting = setting._replace(device=resolve_device(op.device))
        # The op changes a copy of what is frozen or lies on another device.
        copies = {}
        for name in () if op.is_loop else op.updates:
            device = values[name].device if op.kind == "update" else setting.device
            if name in setting.frozen or values[name].device != device:
                copies[name] = values[name].to(device, copy=True)
        results = op.run(
            setting, *[copies[name] if name in copies else values[name] for name in (*op.reads, *op.updates)]
        )
        for name in (name for name in copies if name not in setting.frozen):
            values[name].copy_(copies[name])
        values.update(zip(op.writes, results, strict=True))
        if setting.log is not None:
            probe(op, values, setting.log)
    recorder.origin = outer


@contextmanager
def blaming(op: Origin) -> Iterator[None]:
    """Say which op an error came from."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, Error)
        message = str(error) if ours or isinstance(error, IndexError) else f"{type(error).__name__}: {error}"
        if len(op.labels) == 1 and isinstance(error, IndexError) and "whole number" in message:
            message += f'. Check the values of its bottom "{op.labels[0]}", which count from 0.'
        if limits.is_out_of_memory(error):
            message = limits.out_of_memory(error)
        if op is not NO_ORIGIN and not (ours and f'"{op.name}"' in message):
            message = f"{op}: {message}"
        raise RunError(message) from (error.__cause__ if ours else error)
