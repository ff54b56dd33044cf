"""Checks that layers run on their options when they are constructed."""

from __future__ import annotations

import os
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, get_args

from torchdag.errors import DefinitionError, suggest


def check_choice(name: str, value: object, literal: Any) -> None:
    """Refuse a value that the `Literal` type does not list."""
    choices = get_args(literal)
    if value not in choices:
        raise DefinitionError(f"{name} is {value!r}; use one of {', '.join(choices)}.{suggest(str(value), choices)}")


def whole_number(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise DefinitionError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise DefinitionError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def real_number(name: str, value: object) -> float:
    if not isinstance(value, Real):
        raise DefinitionError(f"{name} must be a number, not {value!r}.")
    return float(value)


def as_tuple(value: Any) -> tuple[Any, ...]:
    """A repeated option as a tuple, which keeps a layer hashable; a lone value is a tuple of one."""
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def check_ints(layer: object, *names: str, least: int | None = None) -> None:
    for name in names:
        object.__setattr__(layer, name, whole_number(name, getattr(layer, name), least))


def check_optional_ints(layer: object, *names: str, least: int | None = None) -> None:
    check_ints(layer, *(name for name in names if getattr(layer, name) is not None), least=least)


def check_repeated_ints(layer: object, *names: str, least: int | None = None) -> None:
    for name in names:
        values = tuple(whole_number(name, value, least) for value in as_tuple(getattr(layer, name)))
        object.__setattr__(layer, name, values)


def check_floats(layer: object, *names: str) -> None:
    for name in names:
        object.__setattr__(layer, name, real_number(name, getattr(layer, name)))


def check_names(layer: object, *names: str) -> None:
    for name in names:
        values = as_tuple(getattr(layer, name))
        if not all(isinstance(value, str) for value in values):
            raise DefinitionError(f"{name} must be a name or a list of names, not {getattr(layer, name)!r}.")
        object.__setattr__(layer, name, values)


def check_paths(layer: object, *names: str) -> None:
    for name in names:
        path = getattr(layer, name)
        if not isinstance(path, str | os.PathLike):
            raise DefinitionError(f"{name} must be a path, not {path!r}.")
        object.__setattr__(layer, name, os.fspath(path))
