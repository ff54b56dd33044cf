"""Caffe's Python layer: a user's class with setup, reshape, forward and backward, which work on numpy blobs."""

from __future__ import annotations

import copy
import importlib
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdag.caffe.alias import importing_as_caffe
from torchdag.caffe.blobs import ArrayBlob, BlobList
from torchdag.caffe.layer import TEST, TRAIN
from torchdag.caffe.layer import Layer as CaffeLayer
from torchdag.caffe.stand_ins import STAND_INS
from torchdag.errors import DefinitionError, RunError
from torchdag.layers.base import Context, Cursor, Layer, Param, Shape, require
from torchdag.layers.fillers import Filler
from torchdag.layers.registry import register_layer


@dataclass(frozen=True)
class _Given(Filler):
    """What the layer's setup left in one of its blobs."""

    values: Any = field(default=None, compare=False, repr=False)

    def draw(self, shape: Shape, generator: torch.Generator) -> Tensor:
        return torch.tensor(self.values, device="cpu")


class Instance:
    """One object of the user's class, and the blobs that it works on."""

    def __init__(self, python: Python, shapes: Sequence[Shape], dtype: Any) -> None:
        with importing_as_caffe():
            cls = getattr(importlib.import_module(python.module), python.layer)
        self.dtype, self.forwards, place = dtype, 0, python.place
        self.mirrors_params = False  # whether its blobs are kept equal to the parameters from outside, diffs and all
        self.layer = cls(None) if issubclass(cls, CaffeLayer) else cls()
        self.layer.blobs = BlobList(dtype)
        self.layer.param_str = self.layer.param_str_ = python.param_str
        self.layer.phase = TRAIN if place.training else TEST
        self.bottoms = [ArrayBlob(shape, dtype) for shape in shapes]
        self.tops = [self.bottoms[i] if same else ArrayBlob((), dtype) for i, same in enumerate(place.in_place)]
        self.layer.setup(self.bottoms, self.tops)
        self.reshape(shapes)

    def reshape(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The shapes of the tops, for those of the bottoms."""
        for blob, shape in zip(self.bottoms, shapes, strict=True):
            blob.reshape(*shape)
        self.layer.reshape(self.bottoms, self.tops)
        return [top.shape for top in self.tops]

    @property
    def copied_params(self) -> Sequence[ArrayBlob]:
        return () if self.mirrors_params else self.layer.blobs


@dataclass
class _Place:
    """The layer in one net. Its shapes and parameters are known only from an instance."""

    training: bool
    in_place: Sequence[bool]
    bottoms: Sequence[Shape] = ()
    tops: Sequence[Shape] = ()
    params: Sequence[Param] = ()
    spare: list[Instance] = field(default_factory=list)  # the first scope takes it, so setup runs once, as in Caffe


@register_layer
class Python(Layer):
    module: str
    layer: str
    param_str: str = ""
    share_in_parallel: bool = False

    bottom_count = (0, None)
    top_count = (0, None)
    dynamic = True
    imports_code = True

    @property
    def place(self) -> _Place:
        return vars(self)["_place"]

    def without_import(self) -> Layer | None:
        if (self.module, self.layer) not in STAND_INS:
            return None
        twin = copy.copy(self)  # still a Python layer, so that the net is saved as it was read
        vars(twin)["_imports_nothing"] = True
        return twin

    def placed(self, bottoms: tuple[str, ...], tops: tuple[str, ...], training: bool) -> Layer:
        stand_in = STAND_INS.get((self.module, self.layer))
        if stand_in and (vars(self).get("_imports_nothing") or self._lacks_module()):
            return stand_in(self.param_str, training)
        twin = copy.copy(self)
        vars(twin)["_place"] = _Place(
            training, [bottoms[index : index + 1] == (top,) for index, top in enumerate(tops)]
        )
        return twin

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(self.module and self.layer, "python_param needs a module, and a layer that names a class in it.")
        place = self.place
        try:
            instance = Instance(self, bottoms, np.float32)
        except Exception as error:
            raise DefinitionError(self._explain(error)) from None
        place.bottoms, place.tops, place.spare = bottoms, [top.shape for top in instance.tops], [instance]
        place.params = [Param(blob.shape, _Given(values=blob.data.copy())) for blob in instance.layer.blobs]
        return place.tops

    def params(self, bottoms: Sequence[Shape]) -> Sequence[Param]:
        return self.place.params

    def _lacks_module(self) -> bool:
        try:
            with importing_as_caffe():
                importlib.import_module(self.module)
        except Exception as error:  # one that is there but broken is reported by `top_shapes`
            return self._is_missing_module(error)
        return False

    def _is_missing_module(self, error: Exception) -> bool:
        return isinstance(error, ModuleNotFoundError) and f"{self.module}.".startswith(f"{error.name}.")

    def _explain(self, error: Exception) -> str:
        if self._is_missing_module(error):
            return f'Python finds no module "{self.module}". Put its folder on PYTHONPATH.'
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        return f"setting up {self.module}.{self.layer} raised {type(error).__name__}: {error}{where}."

    def instance(self, cursor: Cursor, dtype: torch.dtype) -> Instance:
        with cursor.lock:
            if cursor.state is None:
                place, wanted = self.place, np.float64 if dtype == torch.float64 else np.float32
                is_spare = place.spare and wanted is np.float32
                cursor.state = place.spare.pop() if is_spare else Instance(self, place.bottoms, wanted)
            return cursor.state

    def forward(self, ctx: Context, *bottoms: Tensor) -> list[Tensor]:
        instance = self.instance(ctx.cursor, ctx.dtype)
        for blob, values in zip([*instance.bottoms, *instance.copied_params], [*bottoms, *ctx.params], strict=False):
            blob.reshape(*values.shape)
            torch.from_numpy(blob.data).copy_(values)
        instance.forwards += 1
        instance.layer.reshape(instance.bottoms, instance.tops)
        instance.layer.forward(instance.bottoms, instance.tops)
        ctx.saved = instance, instance.forwards
        return [torch.from_numpy(top.data) for top in instance.tops]

    def backward(self, ctx: Context, *top_diffs: Tensor) -> list[Tensor | None]:
        instance, forwards = ctx.saved
        if forwards != instance.forwards:
            raise RunError(
                "It has run forward again since the forward that this backward belongs to, and a Python layer keeps "
                "only its last. Call backward straight after forward, or write the layer as a torchdag.Layer."
            )
        for blob in (*instance.bottoms, *instance.copied_params):
            blob.diff.fill(0)
        for top, diff in zip(instance.tops, top_diffs, strict=True):
            torch.from_numpy(top.diff).copy_(diff)
        instance.layer.backward(instance.tops, list(ctx.needs_diff), instance.bottoms)
        for total, blob in zip(ctx.param_diffs, instance.copied_params, strict=False):
            if total is not None:
                total += torch.from_numpy(blob.diff).to(total.device)
        return [
            torch.tensor(bottom.diff, dtype=ctx.dtype, device=ctx.device) if wanted else None
            for bottom, wanted in zip(instance.bottoms, ctx.needs_diff, strict=True)
        ]
