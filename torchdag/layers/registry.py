"""The layer types that a prototxt may name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from torchdag.errors import DefinitionError
from torchdag.layers.base import Layer

LayerClass = TypeVar("LayerClass", bound=type[Layer])

_types: dict[str, type[Layer]] = {}
_built_in_blocks: dict[str, tuple[str, ...]] = {}


def register_layer(cls: LayerClass) -> LayerClass:
    """A class decorator that lets prototxts name the layer. It replaces an earlier layer of the same type."""
    if not (isinstance(cls, type) and issubclass(cls, Layer)):
        raise DefinitionError(f"register_layer takes a subclass of torchdag.Layer, not {cls!r}.")
    _types[cls.type] = cls
    if cls.__module__.startswith("torchdag."):
        _built_in_blocks[cls.type] = cls.option_blocks
    return cls


def layer_types() -> Mapping[str, type[Layer]]:
    return _types


def replaced_blocks(cls: type[Layer]) -> tuple[str, ...]:
    """The blocks in which files hold the options of the built-in layer that the class replaces, beyond its own."""
    return tuple(block for block in _built_in_blocks.get(cls.type, ()) if block not in cls.option_blocks)
