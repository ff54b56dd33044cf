"""A NetDef, to and from its NetParameter message."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torchdag.errors import DefinitionError
from torchdag.formats.blobs import read_blob
from torchdag.formats.legacy import upgrade
from torchdag.formats.options import NESTED, Nested, get, put, read_layer, write_layer
from torchdag.formats.schema import Message
from torchdag.formats.strings import check_strings
from torchdag.formats.unknown import Unknown, Unread, describe_unknown, place_of, refuse_unread, unknown_types
from torchdag.layers.base import Layer
from torchdag.layers.composite import Composite
from torchdag.layers.definition import LayerDef, NetDef, ParamSpec, Phase, Rule, State
from torchdag.layers.losses import InfogainLoss
from torchdag.layers.registry import layer_types

# The attributes that are one field each, and the fields whose names differ from those.
_NET = ("name", "force_backward", "executor", "workers", "debug_info")
_STATE = ("phase", "level", "stages")
_LAYER = ("bottoms", "tops", "loss_weights", "propagate_down", "phase", "device", "chains")
_PARAM = ("name", "lr_mult", "decay_mult", "share_mode")
_RULE = ("phase", "min_level", "max_level", "stages", "not_stages")
_FIELDS = {
    "bottoms": "bottom",
    "tops": "top",
    "loss_weights": "loss_weight",
    "chains": "execution_chain",
    "stages": "stage",
    "not_stages": "not_stage",
}

_PHASES: dict[str, Phase] = {"TRAIN": "train", "TEST": "test"}


def net_from_message(
    message: Message,
    source: str = "",
    allow_python: bool = False,
    unknown_fields: Sequence[Unknown] = (),
    *,
    in_part: bool = False,
) -> NetDef:
    """With `in_part`, a layer that cannot be read is an `Unread`, which the caller must leave out or refuse."""
    upgrade(message)
    unknown = [*unknown_types(message), *unknown_fields]
    by_layer: dict[tuple[str | None, str], list[Unknown]] = {(it.name, place_of(it)): [] for it in message.layer}
    for use in unknown:
        if not use.is_local or (use.layer, use.place) not in by_layer:
            raise DefinitionError(describe_unknown(unknown))
        by_layer[use.layer, use.place].append(use)
    layers = []
    for index, layer in enumerate(message.layer):
        if uses := by_layer[layer.name, place_of(layer)]:
            layers.append(_define(layer, Unread(unknown=tuple(uses))))
            continue
        try:
            with _naming(index, layer.name, layer.type):
                _check_strings(layer)
                layers.append(_read_layer(layer, allow_python))
        except DefinitionError as error:
            if not (in_part or unknown):
                raise
            layers.append(_define(layer, Unread(problem=str(error))))
    if not in_part:
        refuse_unread(layers)
    state = State(**_read(message.state, _STATE))
    return NetDef(layers=tuple(layers), state=state, source=source, **_read(message, _NET))


def _check_strings(layer: Message) -> None:
    try:
        check_strings(layer)
    except DefinitionError as error:
        if not (layer.include or layer.exclude):
            raise
        # The caller may want only another phase, which never opens this layer's files.
        warnings.warn(f'Layer "{layer.name}": {error}', stacklevel=1)


def net_to_message(net: NetDef, message: Message) -> None:
    _write(net, message, _NET)
    _write(net.state, message.state, _STATE)
    for index, definition in enumerate(net.layers):
        with _naming(index, definition.name, definition.layer.type):
            _write_layer(definition, message.layer.add())


NESTED["NetParameter"] = Nested(NetDef, net_from_message, net_to_message)  # a step
InfogainLoss.read_source = read_blob


def _read_layer(message: Message, allow_python: bool) -> LayerDef:
    if not message.type:
        raise DefinitionError('it has no type. Add one, such as type: "ReLU".')
    if message.blobs:
        raise DefinitionError(
            "it holds blobs, and torchdag reads no weights from a prototxt. "
            "Remove them, and load them from a caffemodel or write them through net.params(scope)."
        )
    return _define(message, _allowed(read_layer(layer_types()[message.type], message), allow_python))


def _define(message: Message, layer: Layer) -> LayerDef:
    return LayerDef(
        name=message.name,
        layer=layer,
        params=tuple(ParamSpec(**_read(spec, _PARAM)) for spec in message.param),
        include=tuple(Rule(**_read(rule, _RULE)) for rule in message.include),
        exclude=tuple(Rule(**_read(rule, _RULE)) for rule in message.exclude),
        **_read(message, _LAYER),
    )


def _allowed(layer: Layer, allow_python: bool) -> Layer:
    if allow_python or not layer.imports_code:
        return layer
    if (harmless := layer.without_import()) is None:
        raise DefinitionError(
            f'it would import and run the module "{getattr(layer, "module", "")}". If you trust this net and that '
            "code, pass allow_python=True, or --allow-python on the command line."
        )
    return harmless


def _write_layer(definition: LayerDef, message: Message) -> None:
    if isinstance(definition.layer, Composite):
        raise DefinitionError(
            "it is torch code, which a prototxt cannot hold. Keep the code, and save the weights with "
            "net.save_weights; or pickle the net."
        )
    cls = type(definition.layer)
    registered = layer_types().get(cls.type)
    if registered is not cls:
        problem = f'another class is registered as "{cls.type}"' if registered else f"{cls.__name__} is not registered"
        raise DefinitionError(
            f"{problem}, so a prototxt could not be read back. Decorate the class with @torchdag.register_layer."
        )
    put(message, "name", definition.name or None)
    put(message, "type", cls.type)
    _write(definition, message, _LAYER)
    for spec in definition.params:
        _write(spec, message.param.add(), _PARAM)
    for rules, field in ((definition.include, message.include), (definition.exclude, message.exclude)):
        for rule in rules:
            _write(rule, field.add(), _RULE)
    write_layer(definition.layer, message)


def _read(message: Message, attributes: tuple[str, ...]) -> dict[str, Any]:
    values = {name: value for name in attributes if (value := get(message, _FIELDS.get(name, name))) is not None}
    if "phase" in values:
        values["phase"] = _PHASES[values["phase"]]
    return values


def _write(record: object, message: Message, attributes: tuple[str, ...]) -> None:
    for attribute in attributes:
        value = getattr(record, attribute)
        if value != getattr(type(record), attribute):  # a dataclass keeps its defaults on the class
            put(message, _FIELDS.get(attribute, attribute), value.upper() if attribute == "phase" else value)


@contextmanager
def _naming(index: int, name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (DefinitionError, ValueError) as error:  # a user's __post_init__ may well raise the second
        layer = f'layer "{name}"' if name else f"layer number {index + 1}"
        raise DefinitionError(f"{layer} ({kind}): {error}" if kind else f"{layer}: {error}") from error
