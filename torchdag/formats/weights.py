"""Weights files (.caffemodel), to and from arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from torchdag.errors import FileError
from torchdag.formats import schema
from torchdag.formats.blobs import decode_blob, encode_blob, require_room, stored_bytes
from torchdag.formats.files import FilePath, read_bytes, replacing
from torchdag.formats.mistakes import is_binary, known_mistake
from torchdag.formats.schema import Message
from torchdag.graph.filtering import unique_names
from torchdag.layers.base import Shape

_TOO_LARGE = "Give a path that ends in .safetensors instead."


def read_weights(path: FilePath) -> dict[str, list[np.ndarray]]:
    """The blobs of each layer that has some, in their stored shapes and dtypes. A repeated name gets #2, #3, ..."""
    net = _read_net(path)
    layers = [*(old.layer if old.HasField("layer") else old for old in net.layers), *net.layer]
    stems = [(layer.name or getattr(layer, "type", b"")).decode(errors="replace") for layer in layers]
    return {
        name: [decode_blob(blob, f'{path}: blob {index} of layer "{name}"') for index, blob in enumerate(layer.blobs)]
        for name, layer in zip(unique_names(stems), layers, strict=True)
        if layer.blobs
    }


def write_weights(path: FilePath, net_name: str, layers: Sequence[tuple[str, str, Sequence[np.ndarray]]]) -> None:
    """Save each layer's (name, type, blobs). float64 stays as it is, and all else is stored as float32."""
    require_room(path, sum(stored_bytes(blob) for *_, blobs in layers for blob in blobs), _TOO_LARGE)
    with replacing(path) as file:
        file.write(_message("Net")(name=net_name.encode()).SerializeToString())
        # Messages laid end to end read as one, so only one layer's copy is in memory at a time.
        for name, kind, blobs in layers:
            part = _message("Net")()
            part.layer.add(name=name.encode(), type=kind.encode(), blobs=[encode_blob(blob) for blob in blobs])
            file.write(part.SerializeToString())
        require_room(path, file.tell(), _TOO_LARGE)


def fits(stored: Shape, wanted: Shape) -> bool:
    """Whether one shape is the other with axes of size 1 added before or after it, as old files and forks do."""
    short, long = sorted((tuple(stored), tuple(wanted)), key=len)
    extra = len(long) - len(short)
    return any((1,) * before + short + (1,) * (extra - before) == long for before in range(extra + 1))


def _message(name: str) -> type[Message]:
    return schema.messages("weights.proto")[name]


def _read_net(path: FilePath) -> Message:
    data = read_bytes(path)
    try:
        net = _message("Net").FromString(data)
    except DecodeError:
        raise FileError(f"{path} {_why_not_weights(data)}") from None
    # Many files decode as nothing but unknown fields. A net without parameters holds just its name.
    if not (net.layer or net.layers or data == _message("Net")(name=net.name).SerializeToString()):
        raise FileError(f"{path} {_why_not_weights(data)}")
    return net


def _why_not_weights(data: bytes) -> str:
    if problem := known_mistake(data):
        return problem
    if not is_binary(data):
        return "is text, such as a prototxt, not weights. Are the prototxt and caffemodel paths swapped?"
    if data.startswith(b"\x08"):  # field 1 as a number, where a net has its name
        return "looks like a solver state or a mean image, not weights. Give the .caffemodel file."
    return (
        f"is cut short (truncated), damaged or not a caffemodel. Compare its size, {len(data):,} bytes, "
        "with the original's, and download it again."
    )
