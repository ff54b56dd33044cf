"""debug_info: the mean magnitude of everything that a run computes, and where a NaN first appears."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Magnitude(NamedTuple):
    kind: str  # "forward" or "backward"
    layer: str
    blob: str
    mean: float  # of the absolute values


@dataclass(frozen=True)
class DebugInfo:
    """A report, which prints as one line for each blob, and a last one about NaN."""

    readings: Sequence[Magnitude]  # in the order of the run, with one for each frame of a loop

    @cached_property
    def magnitudes(self) -> list[Magnitude]:
        """One reading for each blob, averaged over the frames."""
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
