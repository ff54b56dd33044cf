"""The base class of Python layers, which also stands for the others in `net.layers`."""

from __future__ import annotations

from collections.abc import Sequence

from torchdag.caffe.blobs import ArrayBlob, BlobList
from torchdag.layers.registry import layer_types

TRAIN, TEST = 0, 1


class Layer:
    type = "Python"
    blobs: BlobList  # its parameters, which `setup` adds with `self.blobs.add_blob(*shape)`
    param_str: str
    param_str_: str  # the same, under its name in Fast R-CNN's fork
    phase: int

    def __init__(self, param: object = None) -> None:
        pass

    def setup(self, bottom: Sequence[ArrayBlob], top: Sequence[ArrayBlob]) -> None:
        pass

    def reshape(self, bottom: Sequence[ArrayBlob], top: Sequence[ArrayBlob]) -> None:
        pass


def layer_type_list() -> list[str]:
    return sorted(layer_types())
