"""Weights files of any format: read by their content, and written by their suffix."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from torchdag.formats.caffemodel import read_caffemodel, write_caffemodel
from torchdag.formats.files import SAFETENSORS, FilePath, FileSource, holding, read_bytes
from torchdag.formats.hdf5 import is_hdf5
from torchdag.formats.hdf5_weights import read_hdf5_weights, write_hdf5_weights
from torchdag.formats.safetensors_weights import read_safetensors, write_safetensors
from torchdag.formats.stored import LayerWeights, Stored
from torchdag.layers.base import Shape


def read_weights(path: FileSource) -> Stored:
    with holding(path):
        if is_hdf5(path):
            return read_hdf5_weights(path)
        if re.match(SAFETENSORS, read_bytes(path, 16)):
            return read_safetensors(path)
        return read_caffemodel(path)


def write_weights(path: FilePath, net_name: str, layers: Sequence[LayerWeights], *, hdf5: bool = False) -> None:
    suffix = Path(path).suffix.lower()
    if hdf5 or suffix in (".h5", ".hdf5"):
        write_hdf5_weights(path, layers)
    elif suffix == ".safetensors":
        write_safetensors(path, layers)
    else:
        write_caffemodel(path, net_name, layers)


def fits(stored: Shape, wanted: Shape) -> bool:
    """Whether one shape is the other with axes of size 1 added before or after it, as old files and forks do."""
    short, long = sorted((tuple(stored), tuple(wanted)), key=len)
    extra = len(long) - len(short)
    return any((1,) * before + short + (1,) * (extra - before) == long for before in range(extra + 1))
