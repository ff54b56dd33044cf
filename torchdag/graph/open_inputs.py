"""Inputs that have no shape, or a placeholder for an image's size, as in files for OpenCV.

A graph needs shapes to size its parameters, so these get a common one. That cannot give a wrong number: each call's own
shapes decide what it computes, and weights or feeds that need other parameters are refused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torchdag.layers import Input, Shape
from torchdag.layers.definition import LayerDef

IMAGE = (1, 3, 224, 224)
GIVE_A_SHAPE = 'pass shapes={{"{0}": (1, 3, 227, 227)}} to Net.load, or -shape {0}=1,3,227,227 on the command line'


def is_placeholder(shape: Shape) -> bool:
    return len(shape) == 4 and max(shape[2:]) <= 1


def assume_shapes(layers: Sequence[LayerDef], *, placeholders: bool) -> tuple[list[LayerDef], list[str]]:
    """The layers with a shape for each input that has none, and for `placeholders` too; and those inputs' names."""
    settled, assumed = [], list[str]()
    for layer in layers:
        if isinstance(layer.layer, Input) and not layer.layer.shape:
            assumed += layer.tops
            layer = replace(layer, layer=Input(shape=(IMAGE,)))
        elif isinstance(layer.layer, Input) and placeholders:
            old = layer.layer.shape * len(layer.tops) if len(layer.layer.shape) == 1 else layer.layer.shape
            assumed += [top for top, shape in zip(layer.tops, old, strict=False) if is_placeholder(shape)]
            new = tuple((*shape[:2], *IMAGE[2:]) if is_placeholder(shape) else shape for shape in old)
            layer = replace(layer, layer=Input(shape=new))
        settled.append(layer)
    return settled, assumed
