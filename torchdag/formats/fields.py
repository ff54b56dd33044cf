"""What a dataclass's annotations say about the values of its options."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import types
import typing
from typing import Any, Literal
from weakref import WeakKeyDictionary

from torchdag.layers.fillers import Filler

MISSING = dataclasses.MISSING


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    item: Any
    """The annotation of one value; None when there is no single one."""
    one: bool
    """The option admits a bare value."""
    many: bool
    """The option admits a tuple of values."""
    absent: Any
    """The option's value when a prototxt leaves it out; MISSING when it must be given."""
    built_in: bool
    """One of our own classes declares the option, so the schema has it right."""

    @property
    def item_type(self) -> Any:
        """`item`, or for a Literal the type of its choices."""
        return _only([type(choice) for choice in self.choices]) if self.choices else self.item

    @property
    def record(self) -> type | None:
        """`item` if it is a dataclass, whose fields stand for those of a message."""
        return self.item if isinstance(self.item, type) and dataclasses.is_dataclass(self.item) else None

    @property
    def choices(self) -> tuple[Any, ...]:
        return typing.get_args(self.item) if typing.get_origin(self.item) is Literal else ()


_options: WeakKeyDictionary[type, dict[str, Option]] = WeakKeyDictionary()


def options_of(cls: type) -> dict[str, Option]:
    if cls not in _options:
        fields = [field for field in dataclasses.fields(cls) if field.init]
        _options[cls] = {field.name: _option(field, _owner(cls, field)) for field in fields}
    return _options[cls]


def _tuple_item(annotation: Any) -> Any:
    """X for `tuple[X, ...]` or `tuple[X, X]`, and otherwise None."""
    if typing.get_origin(annotation) is not tuple:
        return None
    return _only([item for item in typing.get_args(annotation) if item is not ...])


def _only(items: list[Any]) -> Any:
    return items[0] if items and all(item == items[0] for item in items) else None


def _option(field: dataclasses.Field[Any], owner: type) -> Option:
    annotation = _annotation(owner, field)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = [member for member in typing.get_args(annotation) if member is not type(None)] if is_union else []
    members = members or [annotation]
    items = [_tuple_item(member) or member for member in members]
    if annotation is Filler:
        absent: Any = Filler()  # as in Caffe, whatever default suits a layer that is made in Python
    else:
        absent = field.default if field.default_factory is MISSING else field.default_factory()
    return Option(
        name=field.name,
        item=_only(items),
        one=not all(map(_tuple_item, members)),
        many=any(map(_tuple_item, members)),
        absent=absent,
        built_in=owner.__module__.startswith("torchdag."),
    )


def _owner(cls: type, field: dataclasses.Field[Any]) -> type:
    return next(base for base in cls.__mro__ if field.name in inspect.get_annotations(base))


def _annotation(owner: type, field: dataclasses.Field[Any]) -> Any:
    """One field's annotation, resolved alone so that a name imported only for type checkers spoils no other option."""
    names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    try:
        return typing.get_type_hints(types.SimpleNamespace(__annotations__={"it": field.type}), names)["it"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        return None
