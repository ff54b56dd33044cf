"""A layer's dataclass fields, to and from the option blocks of its prototxt message."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from torchdag.errors import DefinitionError, suggest
from torchdag.formats import schema
from torchdag.formats.fields import MISSING, Option, options_of
from torchdag.formats.schema import Field, Message, is_repeated, is_required
from torchdag.layers.base import Layer, Shape
from torchdag.layers.fillers import Filler
from torchdag.layers.registry import replaced_blocks

T = TypeVar("T")

# These change no result. They choose among kernels, say how data is read ahead, or have SSD show its detections.
DROPPED = (
    *("engine", "force_nd_im2col", "conv_algorithm", "conv_algos_override", "cudnn_convolution_algo_seeker"),
    *("cache", "precache", "threads", "parser_threads"),
    *("visualize", "visualize_threshold", "save_file", "save_output_param"),
)


class Nested(NamedTuple):
    """How a message stands for one Python value."""

    annotation: Any
    read: Callable[[Message], Any]
    write: Callable[[Any, Message], None]


NESTED = {
    "BlobShape": Nested(Shape, lambda message: tuple(message.dim), lambda shape, message: message.dim.extend(shape)),
    "FillerParameter": Nested(
        Filler,
        lambda message: _read(Filler, {"the filler": message}),
        lambda filler, message: _write(filler, [message]),
    ),
}


def read_layer(cls: type[Layer], message: Message) -> Layer:
    """The layer that the message describes. Blocks of other layer types are ignored, as in Caffe."""
    whole = {
        name: get(message, name, record=option.record)
        for name, option in whole_blocks(cls).items()
        if message.HasField(name)
    }
    return _read(cls, _blocks(cls, message), whole)


def write_layer(layer: Layer, message: Message) -> None:
    _write(layer, list(_blocks(type(layer), message).values()), dict.fromkeys(whole_blocks(type(layer)), message))


def whole_blocks(cls: type[Layer]) -> dict[str, Option]:
    """The options that are a dataclass named after a block of the schema, such as `transform_param`."""
    fields = schema.messages("caffe.proto")["LayerParameter"].DESCRIPTOR.fields_by_name
    named = {name: option for name, option in options_of(cls).items() if name in fields and name.endswith("_param")}
    return {name: option for name, option in named.items() if option.record}


def get(message: Message, name: str, absent: Any = None, record: type | None = None) -> Any:
    """A field as plain Python: a tuple when it is repeated, an enum by name, and `absent` when it is not set.

    A message that `NESTED` does not list is read as the dataclass `record`.
    """
    field, value = message.DESCRIPTOR.fields_by_name[name], getattr(message, name)
    if is_repeated(field):
        return tuple(_decode(field, item, record) for item in value)
    return _decode(field, value, record) if message.HasField(name) else absent


def put(message: Message, name: str, value: Any) -> None:
    """The reverse of `get`; None leaves the field unset."""
    if value is None:
        return
    field = message.DESCRIPTOR.fields_by_name[name]
    try:
        if is_repeated(field):
            items = value if isinstance(value, (tuple, list)) else (value,)
            if field.message_type:
                for item in items:
                    _write_nested(item, getattr(message, name).add())
            else:
                getattr(message, name).extend([_encode(field, item) for item in items])
        elif field.message_type:
            getattr(message, name).SetInParent()  # an empty block differs from an absent one
            _write_nested(value, getattr(message, name))
        else:
            setattr(message, name, _encode(field, value))
    except (TypeError, ValueError, KeyError, OverflowError) as error:
        raise DefinitionError(
            f"a prototxt cannot hold {name}={value!r} ({error}). Give it a value of the option's own type and range."
        ) from None


def _blocks(cls: type[Layer], message: Message) -> dict[str, Message]:
    fields = message.DESCRIPTOR.fields_by_name
    names = [name for name in (*replaced_blocks(cls), *cls.option_blocks) if name in fields and name.endswith("_param")]
    return {name: getattr(message, name) for name in names if name not in whole_blocks(cls)}


def _read(cls: type[T], blocks: Mapping[str, Message], whole: Mapping[str, Any] | None = None) -> T:
    options = options_of(cls)
    given = dict(whole or {})
    for block_name, block in blocks.items():
        for field, _ in block.ListFields():
            name = field.name
            if name in options:
                value = _as_annotated(options[name], get(block, name, record=options[name].record))
                if given.setdefault(name, value) != value and given[name] is not value:
                    raise DefinitionError(f"{name} is given twice, as {given[name]!r} and {value!r}. Keep one.")
            elif name not in DROPPED:
                raise DefinitionError(
                    f'{cls.__name__} does not support "{name}" in {block_name}.{suggest(name, options)} '
                    "Remove it, or register a layer that has this option."
                )
    values = {name: given.get(name, option.absent) for name, option in options.items()}
    for name, value in values.items():
        if value is MISSING:
            homes = [block_name for block_name, block in blocks.items() if name in block.DESCRIPTOR.fields_by_name]
            remedy = f"Add {homes[0]} {{ {name}: ... }}." if homes else "No prototxt can hold it: give it a default."
            raise DefinitionError(f'the option "{name}" is missing. {remedy}')
    return cls(**values)


def _as_annotated(option: Option, value: Any) -> Any:
    items = value if isinstance(value, tuple) else (value,)
    if option.item_type is int:  # another layer that shares the block may have made the field a double
        items = tuple(int(item) if isinstance(item, float) and item.is_integer() else item for item in items)
    for item in items:
        if option.choices and item not in option.choices:
            choices = ", ".join(map(str, option.choices))
            raise DefinitionError(f"{option.name}: {item} is not supported. Use one of {choices}.")
    if option.one and len(items) == 1:
        return items[0]
    if option.item is not None and not option.many:
        raise DefinitionError(f"{option.name} takes one value, but has {len(items)}. Keep one.")
    return items if option.many else value


def _write(instance: Any, blocks: Sequence[Message], homes: Mapping[str, Message] | None = None) -> None:
    """Each option goes to its entry in `homes`, or else to the first block that has a field for it."""
    for name, option in options_of(type(instance)).items():
        value = getattr(instance, name)
        block = next((block for block in blocks if name in block.DESCRIPTOR.fields_by_name), None)
        block = (homes or {}).get(name, block)
        field = None if block is None else block.DESCRIPTOR.fields_by_name[name]
        # Arrays and tensors compare element by element, which is not a plain True.
        is_default = value is option.absent or (value == option.absent) is True
        # Defaults stay out: Caffe refuses some, such as `stride: 1` beside `stride_h`.
        if is_default and not (field and is_required(field)):
            continue
        if field is None:
            raise DefinitionError(
                f"a prototxt cannot hold {name}={value!r}. Annotate the option as int, float, bool, str, "
                "a Literal, a Filler, a dataclass or a tuple of one of these, or leave it at its default."
            )
        if value is None or (is_repeated(field) and isinstance(value, (tuple, list)) and not value):
            instead = "a missing option" if option.absent is MISSING else f"its default, {option.absent!r}"
            raise DefinitionError(
                f"a prototxt cannot hold {name}={value!r}, which would read back as {instead}. "
                f"Give it a value, or make {value!r} its default."
            )
        put(block, name, value)
        _as_annotated(option, get(block, name, record=option.record))  # refuse now what could not be read again


def _write_nested(value: Any, message: Message) -> None:
    if message.DESCRIPTOR.name in NESTED:
        NESTED[message.DESCRIPTOR.name].write(value, message)
    elif dataclasses.is_dataclass(value):
        _write(value, [message])
    else:
        raise ValueError("it is not a dataclass")


def _decode(field: Field, value: Any, record: type | None) -> Any:
    if field.message_type:
        if field.message_type.name in NESTED:
            return NESTED[field.message_type.name].read(value)
        if record is None:
            raise DefinitionError(f"{field.name} is a block of options. Annotate it as a dataclass that has them.")
        return _read(record, {field.name: value})
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    if field.type == field.TYPE_FLOAT:
        # The shortest decimal that is the same float32: 0.1, not 0.10000000149.
        return float(np.format_float_scientific(np.float32(value)))
    return value


def _encode(field: Field, value: Any) -> Any:
    if field.enum_type:
        names = [known.name for known in field.enum_type.values]
        if value not in names:
            raise ValueError(f"it is not one of {', '.join(names)}")
        return field.enum_type.values_by_name[value].number
    if field.type == field.TYPE_FLOAT and math.isfinite(value) and abs(value) > 3.4028235e38:
        raise ValueError("it is too large for float32")
    return value
