"""What every format of weights reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# The blobs of each layer that has some, by position, in their stored shapes and dtypes. Positions may have gaps.
Stored = dict[str, dict[int, Tensor]]


class LayerWeights(NamedTuple):
    name: str
    type: str
    blobs: Sequence[Tensor]
    """One for each blob, or none."""


def caffe_dtype(tensor: Tensor) -> torch.dtype:
    """Caffe reads only these two."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def caffe_array(tensor: Tensor) -> np.ndarray:
    return tensor.to("cpu", caffe_dtype(tensor)).numpy()


def in_order(stored: Stored, layers: Sequence[str]) -> Stored:
    """With these layers first. Order tells apart the layers of unnamed nets that are otherwise alike."""
    return {layer: stored[layer] for layer in layers if layer in stored} | stored


def split_key(key: str) -> tuple[str, int] | None:
    """The layer and the position in a key such as "conv1/0"."""
    layer, _, index = key.rpartition("/")
    return (layer, int(index)) if layer and index.isdecimal() else None
