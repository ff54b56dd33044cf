"""Fillers: how a parameter gets its first values."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Literal

import torch
from torch import Tensor

from torchdag.errors import DefinitionError
from torchdag.layers.options import check_choice, check_floats, check_ints

FillerType = Literal["constant", "uniform", "gaussian", "positive_unitball", "xavier", "msra", "bilinear", "orthogonal"]
VarianceNorm = Literal["FAN_IN", "FAN_OUT", "AVERAGE"]


@dataclass(frozen=True)
class Filler:
    """A rule for first values. Each `type` reads only the options that apply to it."""

    type: str = "constant"
    value: float = 0.0
    min: float = 0.0
    max: float = 1.0
    mean: float = 0.0
    std: float = 1.0
    sparse: int = -1
    variance_norm: VarianceNorm = "FAN_IN"
    gain: float = 1.0

    def __post_init__(self) -> None:
        check_choice("The filler's type", self.type, FillerType)
        check_choice("variance_norm", self.variance_norm, VarianceNorm)
        check_floats(self, "value", "min", "max", "mean", "std", "gain")
        check_ints(self, "sparse", least=-1)
        if self.sparse >= 0 and self.type != "gaussian":
            raise DefinitionError(f"Only the gaussian filler can be sparse, not {self.type}.")
        if self.type == "uniform" and not self.min <= self.max:
            raise DefinitionError(f"The filler's min ({self.min}) must not exceed its max ({self.max}).")
        if self.type == "gaussian" and not self.std >= 0:
            raise DefinitionError(f"The filler's std must not be negative, but is {self.std}.")

    def __repr__(self) -> str:
        # Pickles find a data layer's cursor by this text, which had no gain in release 0.1.
        names = [field.name for field in fields(self) if field.name != "gain" or self.gain != 1]
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def draw(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Values on the CPU, so that a seed gives the same parameters on every device."""
        values = torch.empty(shape, dtype=torch.float32, device="cpu")
        if self.type == "constant" or values.numel() == 0:
            return values.fill_(self.value)
        rows = shape[0] if shape else 1
        if self.type == "uniform":
            return values.uniform_(self.min, self.max, generator=generator)
        if self.type == "gaussian":
            values.normal_(self.mean, self.std, generator=generator)
            if self.sparse >= 0:
                values *= torch.empty_like(values).uniform_(generator=generator) < self.sparse / rows
            return values
        if self.type == "positive_unitball":
            positive = 1 - values.uniform_(generator=generator).view(rows, -1)
            return (positive / positive.sum(1, keepdim=True)).view(shape)
        if self.type == "xavier":
            bound = math.sqrt(3 / self._fan(shape))
            return values.uniform_(-bound, bound, generator=generator)
        if self.type == "msra":
            return values.normal_(0, math.sqrt(2 / self._fan(shape)), generator=generator)
        if self.type == "orthogonal":
            return values.copy_(self.gain * _orthogonal(values.normal_(generator=generator)))
        return values.copy_(_bilinear_kernel(shape))

    def _fan(self, shape: tuple[int, ...]) -> float:
        fan_in = math.prod(shape[1:])
        fan_out = math.prod(shape[:1] + shape[2:])
        return {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}[self.variance_norm]


def _orthogonal(noise: Tensor) -> Tensor:
    """Orthonormal rows, or columns if there are fewer of those. All axes after the first count as columns."""
    if noise.dim() < 2:
        raise DefinitionError(f"The orthogonal filler needs 2 or more axes, not the shape {tuple(noise.shape)}.")
    matrix = noise.flatten(1).double()
    is_wide = matrix.shape[0] < matrix.shape[1]
    basis, triangle = torch.linalg.qr(matrix.T if is_wide else matrix)
    basis = torch.where(triangle.diagonal() < 0, -basis, basis)  # QR's own choice of signs would bias the draw
    return (basis.T if is_wide else basis).reshape(noise.shape)


def _bilinear_kernel(shape: tuple[int, ...]) -> Tensor:
    if len(shape) != 4 or shape[2] != shape[3]:
        raise DefinitionError(f"The bilinear filler needs 4 axes and a square kernel, not the shape {shape}.")
    size = shape[3]
    from_centre = torch.arange(size, dtype=torch.float32, device="cpu") - (size - 1) / 2
    ramp = 1 - from_centre.abs() / math.ceil(size / 2)
    return torch.outer(ramp, ramp)


def check_fillers(layer: object, *names: str) -> None:
    for name in names:
        value = getattr(layer, name)
        if not isinstance(value, Filler):
            raise DefinitionError(f'{name} must be a Filler, such as Filler("xavier"), not {value!r}.')
