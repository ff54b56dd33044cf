"""The prototxt schema, extended with the options of whichever layers are registered."""

from __future__ import annotations

import functools
import re
from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto

from torchdag.formats import nets, schema  # noqa: F401  (nets adds to NESTED)
from torchdag.formats.fields import Option, options_of
from torchdag.formats.options import NESTED, whole_blocks
from torchdag.formats.schema import Message
from torchdag.layers.base import Layer
from torchdag.layers.registry import layer_types, replaced_blocks

# Only text is ever saved through these numbers, so they may differ from one process to the next.
_FIRST_NUMBER = 100_000

_SCALARS = {
    bool: FieldDescriptorProto.TYPE_BOOL,
    int: FieldDescriptorProto.TYPE_INT64,
    float: FieldDescriptorProto.TYPE_DOUBLE,
    str: FieldDescriptorProto.TYPE_STRING,
}
_ENUM, _MESSAGE = FieldDescriptorProto.TYPE_ENUM, FieldDescriptorProto.TYPE_MESSAGE

# A field of the first type also serves an option that would get the second.
_SERVES = {
    (FieldDescriptorProto.TYPE_FLOAT, _SCALARS[float]),
    (FieldDescriptorProto.TYPE_FLOAT, _SCALARS[int]),
    (_SCALARS[float], _SCALARS[int]),
    (_SCALARS[str], _ENUM),
    (_ENUM, _SCALARS[str]),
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
        self.enums = {f"{path}.{enum.name}": enum for path, kind in self.kinds.items() for enum in kind.enum_type}
        self.records: dict[tuple[type, str], str] = {}

    def add_layer(self, cls: type[Layer]) -> None:
        whole = whole_blocks(cls)
        own, replaced = (
            [name for name in names if _is_word(name) and name.endswith("_param") and name not in whole]
            for names in (cls.option_blocks, replaced_blocks(cls))
        )
        for name in (*own, *replaced):
            if name not in self.blocks:
                self.blocks[name] = self._add_message(name)
                field = _add_field(self.layer, name)
                field.type, field.type_name = _MESSAGE, self._path(name)
        for option in options_of(cls).values():
            if option.name in whole:
                self._add_option(self.layer, option)
                continue
            homes = self._having(option, own) or ([_home(cls, option.name, own)] if own else [])
            for name in (*homes, *(self._having(option, replaced) or replaced)):
                self._add_option(self.blocks[name], option)

    def _having(self, option: Option, blocks: list[str]) -> list[str]:
        return [name for name in blocks if option.name in self.fixed.get(name, ())]

    def _add_option(self, block: DescriptorProto, option: Option) -> None:
        """A field that the block has already is changed as far as a user's option needs."""
        known = next((field for field in block.field if field.name == option.name), None)
        if not _is_word(option.name) or (known and option.built_in):
            return
        if known and known.type_name == self._path("BlobShape") and option.item is int and option.many:
            return
        kind, path = self._field_type(block, option, known)
        if kind is None:
            return
        field = known or _add_field(block, option.name)
        if not (known and (known.type, kind) in _SERVES):
            field.ClearField("default_value")
            field.ClearField("type_name")
            field.type = kind
            if path:
                field.type_name = path
        if option.many:
            field.ClearField("default_value")
            field.label = FieldDescriptorProto.LABEL_REPEATED

    def _field_type(
        self, block: DescriptorProto, option: Option, known: FieldDescriptorProto | None
    ) -> tuple[FieldDescriptorProto.Type.ValueType | None, str]:
        """The kind of field that holds the option, and for an enum or a message its path."""
        item, known_path = option.item_type, known.type_name if known else ""
        if option.choices and all(map(_is_word, option.choices)):
            return _ENUM, self._add_enum(block, option, known_path)
        if nested := next((name for name, kind in NESTED.items() if kind.annotation == item), None):
            return _MESSAGE, self._path(nested)
        if option.record:
            return _MESSAGE, self._add_record(option.record, f"{block.name}_{option.name}", known_path)
        return _SCALARS.get(item) if isinstance(item, type) else None, ""

    def _add_enum(self, block: DescriptorProto, option: Option, known_path: str) -> str:
        """The option's choices, after those that its field has already."""
        # An enum's values are names in the scope around it, so each enum gets a message to itself.
        name = f"Choices_of_{option.name}"
        path = self._path(f"{block.name}.{name}.{name}")
        if path not in self.enums:
            earlier = self.enums[known_path].value if known_path in self.enums else []
            self.enums[path] = block.nested_type.add(name=name).enum_type.add(name=name, value=earlier)
        values = self.enums[path].value
        for choice in option.choices:
            if all(value.name != choice for value in values):
                values.add(name=choice, number=max((value.number for value in values), default=-1) + 1)
        return path

    def _add_record(self, record: type, name: str, known_path: str) -> str:
        """The message for a dataclass: the one that its field has already, or else a new one."""
        message = self.kinds.get(known_path)
        if (record, known_path) not in self.records:
            message = message if message and message.name not in NESTED else self._add_message(name)
            self.records[record, known_path] = self._path(message.name)  # first, as a record may hold its own kind
            for option in options_of(record).values():
                self._add_option(message, option)
        return self.records[record, known_path]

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


def _add_field(message: DescriptorProto, name: str) -> FieldDescriptorProto:
    number = _FIRST_NUMBER + len(message.field)
    return message.field.add(name=name, json_name=name, number=number, label=FieldDescriptorProto.LABEL_OPTIONAL)


def _is_word(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) is not None
