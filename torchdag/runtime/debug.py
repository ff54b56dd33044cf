"""debug_info: the mean magnitude of everything that a run computes, and where a NaN first appears."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from torch import Tensor

from torchdag.layers.tensors import wide_dtype
from torchdag.runtime.ops.op import Op
from torchdag.runtime.trace.host import call_on_host, held


class Magnitude(NamedTuple):
    kind: str  # "forward" or "backward"
    layer: str
    blob: str
    mean: float  # of the absolute values


@dataclass(frozen=True)
class DebugInfo:
    """It prints as one line for each blob, and a last one about NaN."""

    readings: Sequence[Magnitude]  # in the order of the run, with one for each frame of a loop

    @cached_property
    def magnitudes(self) -> list[Magnitude]:
        """One for each blob, averaged over the frames."""
        means: dict[tuple[str, str, str], list[float]] = {}
        for reading in self.readings:
            means.setdefault(reading[:3], []).append(reading.mean)
        return [Magnitude(*key, sum(values) / len(values)) for key, values in means.items()]

    @property
    def first_nan(self) -> Magnitude | None:
        return next((reading for reading in self.readings if math.isnan(reading.mean)), None)

    def __str__(self) -> str:
        lines = [f"[{kind}] layer {layer}, {blob}: {mean:.6g}" for kind, layer, blob, mean in self.magnitudes]
        if first := self.first_nan:
            lines.append(f'NaN first appears in the {first.kind} of layer "{first.layer}", in {first.blob}.')
        return "\n".join(lines)


def probe(op: Op, values: Mapping[str, Any], log: Tensor) -> None:
    """Have each replay log the op's parameters and what it has written."""
    if op.kind == "update" or op.is_loop or (op.kind, op.type) in (("forward", "Split"), ("forward", "Loss")):
        return
    params = [name for name in op.reads if name.startswith("param(")] if op.kind == "forward" else []
    for name in dict.fromkeys((*params, *op.writes, *op.updates)):
        if isinstance(value := values[name], Tensor) and value.numel():
            mean = value.to(wide_dtype(value.dtype)).abs().mean()
            call_on_host(partial(_note, op.kind, op.name, name), [mean], [log])


def _note(kind: str, layer: str, blob: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    held(outputs[0]).content.append(Magnitude(kind, layer, blob, float(inputs[0])))
