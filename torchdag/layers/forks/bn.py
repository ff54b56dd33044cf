"""The two batch normalisations that go by the name BN."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from torchdag.layers.base import Param, Shape, require
from torchdag.layers.fillers import Filler, check_fillers
from torchdag.layers.normalization import ChannelNorm
from torchdag.layers.options import check_choice, check_floats
from torchdag.layers.registry import register_layer

BNMode = Literal["LEARN", "INFERENCE"]

_SEGNET = ("bn_mode", "scale_filler", "shift_filler")
_PSPNET = ("frozen", "momentum", "eps", "slope_filler", "bias_filler")


@register_layer
class BN(ChannelNorm):
    """A batch normalisation with a gain and a bias. The options that are given tell whose it is.

    SegNet's keeps no statistics. It uses the batch's in either phase, or with `bn_mode` INFERENCE none at all.
    PSPNet's has moving averages of the mean and the variance as two more parameters. A `frozen` one learns nothing.
    """

    bn_mode: BNMode | None = None
    scale_filler: Filler | None = None
    shift_filler: Filler | None = None

    frozen: bool | None = None
    momentum: float | None = None
    eps: float | None = None
    slope_filler: Filler | None = None
    bias_filler: Filler | None = None

    def __post_init__(self) -> None:
        segnets, pspnets = self._given(*_SEGNET), self._given(*_PSPNET)
        require(segnets or pspnets, "two forks have a BN. Give bn_mode for SegNet's, or frozen for PSPNet's.")
        require(not (segnets and pspnets), f"it mixes SegNet's options {segnets} with PSPNet's {pspnets}; keep one.")
        check_fillers(self, *(name for name in segnets + pspnets if name.endswith("_filler")))
        check_floats(self, *self._given("momentum", "eps"))
        check_choice("bn_mode", self.bn_mode or "LEARN", BNMode)
        require(0 <= (self.momentum or 0) <= 1, f"momentum must be from 0 to 1, not {self.momentum}.")
        require(self.epsilon >= 0, f"eps must not be negative, but is {self.eps}.")

    def _given(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    @property
    def _is_segnets(self) -> bool:
        return bool(self._given(*_SEGNET))

    @property
    def gain_index(self) -> int:
        return 0

    @property
    def epsilon(self) -> float:
        if self.eps is not None:
            return self.eps
        return 1e-9 if self._is_segnets else 1e-5

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        require(len(bottoms[0]) >= 2, "the bottom needs a batch axis and a channel axis.")
        shape = (1, bottoms[0][1], 1, 1)
        gain = Param(shape, self.scale_filler or self.slope_filler or Filler(value=1), learned=not self.frozen)
        bias = Param(shape, self.shift_filler or self.bias_filler or Filler(), learned=not self.frozen)
        if self._is_segnets:
            return [gain, bias]
        variance = Param(shape, Filler(value=1 if self.frozen else 0), learned=False)
        return [gain, bias, Param(shape, learned=False), variance]

    def uses_batch(self, training: bool) -> bool:
        return self.bn_mode != "INFERENCE" if self._is_segnets else training and not self.frozen

    def stored(self, params: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
        return None if self._is_segnets else (params[2].flatten(), params[3].flatten())

    def remember(self, params: Sequence[Tensor], mean: Tensor, variance: Tensor, samples: int) -> None:
        momentum = 0.9 if self.momentum is None else self.momentum
        biased = variance * ((samples - 1) / samples)
        for average, new in zip(params[2:], (mean, biased), strict=False):
            average.mul_(momentum).add_(new.view(average.shape), alpha=1 - momentum)
