"""Solver definitions (solver.prototxt): their nets, and their other fields as plain values."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from google.protobuf import text_format

from torchdag import limits
from torchdag.errors import DefinitionError, FileError
from torchdag.formats import extensions, schema
from torchdag.formats.files import FilePath, is_binary, read_checked
from torchdag.formats.options import get
from torchdag.formats.parse_errors import explain_solver
from torchdag.formats.prototxt import Parsed, check_size, decode, read_net_message, to_definition
from torchdag.formats.schema import Message
from torchdag.formats.strings import check_strings
from torchdag.layers.definition import NetDef

_TRAIN_NETS = ("net", "net_param", "train_net", "train_net_param")


@dataclass(frozen=True)
class SolverDef:
    train_net: NetDef
    tests: list[tuple[NetDef, int]]  # each with its test_iter
    weights: list[str]
    fields: Mapping[str, Any]  # all that are not messages, with Caffe's defaults
    given: frozenset[str]  # those that the file sets


def read_solver(path: FilePath, allow_python: bool) -> SolverDef:
    message = read_solver_message(path)

    def definition(source: str | Message, phase: str, override: Message | None) -> NetDef:
        """The solver's state for a net wins over the net's own, which wins over the phase of its role."""
        name = locate(source, path, "net") if isinstance(source, str) else os.fspath(path)
        net = extensions.messages()["NetParameter"]()
        parsed = read_net_message(name) if isinstance(source, str) else Parsed(source)
        net.CopyFrom(parsed.message)
        # A Builder's net says that it is in the train phase, which cannot be meant for its use as a test net too.
        if not net.state.HasField("phase") or (phase == "TEST" and source is train):
            net.state.phase = 0 if phase == "TRAIN" else 1
        if override is not None:
            net.state.MergeFrom(override)
        return to_definition(Parsed(net, parsed.unknown), name, allow_python)

    sources = [name for name in _TRAIN_NETS if message.HasField(name)]
    if len(sources) != 1:
        raise DefinitionError(f"{path}: give exactly one of {', '.join(_TRAIN_NETS)}; it has {sources or 'none'}.")
    train = getattr(message, sources[0])
    tests, counts = [*message.test_net_param, *message.test_net], list(message.test_iter)
    if sources[0] in ("net", "net_param"):  # it serves each test_iter that has no test net of its own
        tests += [train] * (len(counts) - len(tests))
    limits.TEST_NETS.check(len(tests), os.fspath(path))
    states = list(message.test_state) or [None] * len(tests)
    for name, values in (("test_iter", counts), ("test_state", states)):
        if len(values) != len(tests):
            raise DefinitionError(f"{path}: it has {len(tests)} test net(s) but {len(values)} {name}. Give one each.")

    plain = [field for field in message.DESCRIPTOR.fields if not field.message_type]
    return SolverDef(
        definition(train, "TRAIN", message.train_state),
        [
            (definition(net, "TEST", state), count)
            for net, state, count in zip(tests, states, counts, strict=True)
            if count > 0  # a common way to switch testing off
        ],
        [name.strip() for names in message.weights for name in names.split(",")],
        {field.name: get(message, field.name, _default(field)) for field in plain},
        frozenset(field.name for field, _ in message.ListFields()),
    )


def read_solver_message(path: FilePath) -> Message:
    data, message = read_checked(path), extensions.messages()["SolverParameter"]()
    if is_binary(data):
        raise FileError(f"{path} is a binary file, not a solver's prototxt.")
    check_size(text := decode(data), os.fspath(path))
    try:
        text_format.Parse(text, message)
    except (text_format.ParseError, ValueError) as error:
        raise DefinitionError(explain_solver(error, os.fspath(path))) from None
    try:
        check_strings(message)
    except DefinitionError as error:
        raise DefinitionError(f"{path}: {error}") from None
    return message


def _default(field: schema.Field) -> Any:
    if field.enum_type:
        return field.enum_type.values_by_number[field.default_value].name
    value = field.default_value
    return float(f"{value:.7g}") if isinstance(value, float) else value


def locate(name: str, solver: FilePath, what: str) -> str:
    """The path of a file that a solver names: from the working directory, as in Caffe, or else beside the solver."""
    folder = Path(solver).parent
    places = list(dict.fromkeys([Path(name), folder / name, folder / PureWindowsPath(name).name]))
    for place in places:
        if os.path.isfile(place):
            return str(place)
    tried = ", ".join(dict.fromkeys(os.path.abspath(place) for place in places))
    raise FileError(f'{solver}: its {what} "{name}" is not at {tried}. Mend the path, or run from another folder.')
