"""Caffe's fillers: how a parameter gets its first values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True)
class Filler:
    type: str = "constant"
    value: float = 0.0
    min: float = 0.0
    max: float = 1.0
    mean: float = 0.0
    std: float = 1.0
    sparse: int = -1
    variance_norm: Literal["FAN_IN", "FAN_OUT", "AVERAGE"] = "FAN_IN"

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Values on the CPU, so that a seed gives the same parameters on every device."""
        return torch.full(shape, self.value)
