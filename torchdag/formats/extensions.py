"""The prototxt schema, extended with the options of whichever layers are registered."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto

from torchdag.formats import nets, schema  # noqa: F401  (nets adds to NESTED)
from torchdag.formats.fields import Option, options_of
from torchdag.formats.options import NESTED, whole_blocks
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
    extended = _Schema()
    for cls in classes:
        extended.add_layer(cls)
    return schema.build(extended.file)


class _Schema:
    """Caffe's schema while it grows. An option of a type that it cannot hold is refused only when a net needs it."""

    def __init__(self) -> None:
        self.file = schema.compiled("caffe.proto")
        self.kinds = {self._path(kind.name): kind for kind in self.file.message_type}
        self.layer = self.kinds[self._path("LayerParameter")]
        self.blocks = {
            field.name: self.kinds[field.type_name] for field in self.layer.field if field.name.endswith("_param")
        }
        self.fixed = {name: {field.name for field in block.field} for name, block in self.blocks.items()}
        self.records: dict[type, DescriptorProto] = {}

    def add_layer(self, cls: type[Layer]) -> None:
        whole = whole_blocks(cls)
        names = [name for name in cls.option_blocks if _is_word(name) and name.endswith("_param") and name not in whole]
        for name in names:
            if name not in self.blocks:
                self.blocks[name] = self._add_message(name)
                field = _add_field(self.layer, name)
                field.type, field.type_name = FieldDescriptorProto.TYPE_MESSAGE, self._path(name)
        for option in options_of(cls).values():
            if option.name in whole:
                self._add_option(self.layer, option)
            elif names and not any(option.name in self.fixed.get(name, ()) for name in names):
                self._add_option(self.blocks[_home(cls, option.name, names)], option)

    def _add_option(self, block: DescriptorProto, option: Option) -> None:
        if not _is_word(option.name):
            return
        known = next((field for field in block.field if field.name == option.name), None)
        item = option.item_type
        nested = next((name for name, kind in NESTED.items() if kind.annotation == item), None)
        if option.choices and all(map(_is_word, option.choices)):
            kind = FieldDescriptorProto.TYPE_ENUM
            path = self._path(f"{block.name}.{_add_enum(block, option.name, option.choices)}")
        elif nested:
            kind, path = FieldDescriptorProto.TYPE_MESSAGE, self._path(nested)
        elif option.record:
            message = self._add_record(option.record, f"{block.name}_{option.name}", known)
            kind, path = FieldDescriptorProto.TYPE_MESSAGE, self._path(message.name)
        elif isinstance(item, type) and item in _SCALARS:
            kind, path = _SCALARS[item], ""
        else:
            return
        if known:  # another layer shares the block
            return
        field = _add_field(block, option.name)
        field.type = kind
        if path:
            field.type_name = path
        if option.many:
            field.label = FieldDescriptorProto.LABEL_REPEATED

    def _add_record(self, record: type, name: str, known: FieldDescriptorProto | None) -> DescriptorProto:
        """The message for a dataclass: the one that its field has already, or else a new one."""
        if record not in self.records:
            message = self.kinds.get(known.type_name) if known else None
            self.records[record] = message or self._add_message(name)  # first, as a record may hold its own kind
            for option in options_of(record).values():
                self._add_option(self.records[record], option)
        return self.records[record]

    def _add_message(self, name: str) -> DescriptorProto:
        self.kinds[self._path(name)] = self.file.message_type.add(name=name)
        return self.kinds[self._path(name)]

    def _path(self, name: str) -> str:
        return f".{self.file.package}.{name}"


def _home(cls: type[Layer], option: str, blocks: list[str]) -> str:
    """The block of the first class to have the option, so that a subclass spells it as its base does."""
    for base in reversed(cls.__mro__):
        own = [block for block in getattr(base, "option_blocks", ()) if block in blocks]
        if own and option in getattr(base, "__dataclass_fields__", ()):
            return own[-1]
    return blocks[-1]


def _add_enum(block: DescriptorProto, option: str, choices: Iterable[str]) -> str:
    # An enum's values are names in the scope around it, so each enum gets a message to itself.
    name = f"Choices_of_{option}"
    holder = next((held for held in block.nested_type if held.name == name), None) or block.nested_type.add(name=name)
    enum = holder.enum_type[0] if holder.enum_type else holder.enum_type.add(name=name)
    for choice in choices:
        if all(value.name != choice for value in enum.value):
            enum.value.add(name=choice, number=len(enum.value))
    return f"{name}.{name}"


def _add_field(message: DescriptorProto, name: str) -> FieldDescriptorProto:
    number = _FIRST_NUMBER + len(message.field)
    return message.field.add(name=name, json_name=name, number=number, label=FieldDescriptorProto.LABEL_OPTIONAL)


def _is_word(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) is not None
