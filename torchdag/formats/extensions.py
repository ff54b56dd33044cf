"""The prototxt schema, extended with the options of whichever layers are registered."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

from torchdag.formats import nets, schema  # noqa: F401  (nets adds to NESTED)
from torchdag.formats.fields import Option, options_of
from torchdag.formats.options import NESTED
from torchdag.formats.schema import Message
from torchdag.layers.base import Layer
from torchdag.layers.registry import layer_types

# Only text is ever saved through these numbers, so they may differ from one process to the next.
_FIRST_NUMBER = 100_000

_SCALARS = {
    bool: FieldDescriptorProto.TYPE_BOOL,
    int: FieldDescriptorProto.TYPE_INT64,
    float: FieldDescriptorProto.TYPE_DOUBLE,
    str: FieldDescriptorProto.TYPE_STRING,
}


def messages() -> dict[str, type[Message]]:
    classes: tuple[Any, ...] = tuple(layer_types().values())  # mypy takes a dataclass type for unhashable
    return _messages(classes)


@functools.lru_cache(maxsize=1)
def _messages(classes: tuple[type[Layer], ...]) -> dict[str, type[Message]]:
    file = schema.compiled("caffe.proto")
    kinds = {f".{file.package}.{kind.name}": kind for kind in file.message_type}
    layer = kinds[f".{file.package}.LayerParameter"]
    blocks = {field.name: kinds[field.type_name] for field in layer.field if field.name.endswith("_param")}
    fixed = {name: {field.name for field in block.field} for name, block in blocks.items()}
    for cls in classes:
        names = [name for name in cls.option_blocks if _is_word(name) and name.endswith("_param")]
        for name in names:
            if name not in blocks:
                blocks[name] = file.message_type.add(name=name)
                _add_field(layer, name, FieldDescriptorProto.TYPE_MESSAGE).type_name = f".{file.package}.{name}"
        for option in options_of(cls).values():
            if names and _is_word(option.name) and not any(option.name in fixed.get(name, ()) for name in names):
                _add_option(file, blocks[_home(cls, option.name, names)], option)
    return schema.build(file)


def _home(cls: type[Layer], option: str, blocks: list[str]) -> str:
    """The block of the first class to have the option, so that a subclass spells it as its base does."""
    for base in reversed(cls.__mro__):
        own = [block for block in getattr(base, "option_blocks", ()) if block in blocks]
        if own and option in getattr(base, "__dataclass_fields__", ()):
            return own[-1]
    return blocks[-1]


def _add_option(file: FileDescriptorProto, block: DescriptorProto, option: Option) -> None:
    """An option of a type that a prototxt cannot hold is left out, and refused only when a net needs it."""
    scope = f".{file.package}"
    is_enum = bool(option.choices) and all(map(_is_word, option.choices))
    if is_enum:
        enum = _add_enum(block, option.name, option.choices)
    if any(field.name == option.name for field in block.field):  # another layer shares the block
        return
    item = option.item_type
    nested = next((name for name, kind in NESTED.items() if kind.annotation == item), None)
    if is_enum:
        field = _add_field(block, option.name, FieldDescriptorProto.TYPE_ENUM)
        field.type_name = f"{scope}.{block.name}.{enum}"
    elif nested:
        field = _add_field(block, option.name, FieldDescriptorProto.TYPE_MESSAGE)
        field.type_name = f"{scope}.{nested}"
    elif isinstance(item, type) and item in _SCALARS:
        field = _add_field(block, option.name, _SCALARS[item])
    else:
        return
    if option.many:
        field.label = FieldDescriptorProto.LABEL_REPEATED


def _add_enum(block: DescriptorProto, option: str, choices: Iterable[str]) -> str:
    # An enum's values are names in the scope around it, so each enum gets a message to itself.
    name = f"Choices_of_{option}"
    holder = next((held for held in block.nested_type if held.name == name), None) or block.nested_type.add(name=name)
    enum = holder.enum_type[0] if holder.enum_type else holder.enum_type.add(name=name)
    for choice in choices:
        if all(value.name != choice for value in enum.value):
            enum.value.add(name=choice, number=len(enum.value))
    return f"{name}.{name}"


def _add_field(message: DescriptorProto, name: str, kind: FieldDescriptorProto.Type.ValueType) -> FieldDescriptorProto:
    number = _FIRST_NUMBER + len(message.field)
    return message.field.add(
        name=name, json_name=name, number=number, type=kind, label=FieldDescriptorProto.LABEL_OPTIONAL
    )


def _is_word(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) is not None
