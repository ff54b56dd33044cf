"""Weights files (.caffemodel), to and from arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from google.protobuf.message import DecodeError

from torchdag.errors import FileError
from torchdag.formats import schema
from torchdag.formats.files import FilePath, read_bytes, replacing
from torchdag.formats.mistakes import is_binary, known_mistake
from torchdag.formats.schema import Message
from torchdag.graph.filtering import unique_names
from torchdag.layers.base import Shape

_MAX_BYTES = 2**31 - 1  # protobuf's limit for one message
_RAW_DTYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
_LEGACY_AXES = ("num", "channels", "height", "width")


def read_weights(path: FilePath) -> dict[str, list[np.ndarray]]:
    """The blobs of each layer that has some, in their stored shapes and dtypes. A repeated name gets #2, #3, ..."""
    net = _read_net(path)
    layers = [*(old.layer if old.HasField("layer") else old for old in net.layers), *net.layer]
    stems = [(layer.name or getattr(layer, "type", b"")).decode(errors="replace") for layer in layers]
    return {
        name: [_array(blob, f'{path}: blob {index} of layer "{name}"') for index, blob in enumerate(layer.blobs)]
        for name, layer in zip(unique_names(stems), layers, strict=True)
        if layer.blobs
    }


def write_weights(path: FilePath, net_name: str, layers: Sequence[tuple[str, str, Sequence[np.ndarray]]]) -> None:
    """Save each layer's (name, type, blobs). float64 stays as it is, and all else is stored as float32."""
    _require_room(path, sum(blob.size * _stored_dtype(blob).itemsize for *_, blobs in layers for blob in blobs))
    with replacing(path) as file:
        file.write(_message("Net")(name=net_name.encode()).SerializeToString())
        # Messages laid end to end read as one, so only one layer's copy is in memory at a time.
        for name, kind, blobs in layers:
            part = _message("Net")()
            part.layer.add(name=name.encode(), type=kind.encode(), blobs=[_encode(blob) for blob in blobs])
            file.write(part.SerializeToString())
        _require_room(path, file.tell())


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


def _array(encoded: bytes, where: str) -> np.ndarray:
    try:
        blob = _message("Blob").FromString(encoded)
        shape = _shape(blob)
        values = _values(blob, where)
        if values.size != math.prod(shape):
            values = max(values, _unpacked_values(encoded), key=len)
        if values.size == math.prod(shape) and min(shape, default=0) >= 0:
            return values.reshape(shape)
    except (DecodeError, ValueError) as error:
        raise FileError(f"{where} is damaged ({error}). Download or save the file again.") from None
    raise FileError(
        f"{where} holds {values.size} values, but its shape {shape} needs {math.prod(shape)}. "
        "The file is damaged, or from a fork that compresses weights; get a plain copy."
    )


def _shape(blob: Message) -> Shape:
    if any(blob.HasField(axis) for axis in _LEGACY_AXES):
        return tuple(getattr(blob, axis) for axis in _LEGACY_AXES)
    return tuple(blob.shape.dim)


def _values(blob: Message, where: str) -> np.ndarray:
    if blob.data:
        chunks, dtype = blob.data, "<f4"
    elif blob.double_data:
        chunks, dtype = blob.double_data, "<f8"
    elif not blob.HasField("raw_data"):
        chunks, dtype = [], "<f4"
    elif blob.raw_data_type in _RAW_DTYPES:
        chunks, dtype = [blob.raw_data], _RAW_DTYPES[blob.raw_data_type]
    else:
        raise FileError(f"{where} has raw_data of type {blob.raw_data_type}, not floats. Save it as FLOAT or FLOAT16.")
    return np.frombuffer(bytearray().join(chunks), dtype)  # a bytearray, since torch warns of read-only arrays


def _unpacked_values(encoded: bytes) -> np.ndarray:
    blob = _message("UnpackedBlob").FromString(encoded)
    return np.array(blob.data, np.float32) if blob.data else np.array(blob.double_data, np.float64)


def _stored_dtype(array: np.ndarray) -> np.dtype:
    return np.dtype("<f8" if array.dtype.type is np.float64 else "<f4")


def _encode(array: np.ndarray) -> bytes:
    dtype = _stored_dtype(array)
    blob = _message("Blob")(shape=_message("Shape")(dim=array.shape))
    values = blob.double_data if dtype.itemsize == 8 else blob.data
    values.append(array.astype(dtype, copy=False).tobytes())
    return bytes(blob.SerializeToString())


def _require_room(path: FilePath, size: int) -> None:
    if size > _MAX_BYTES:
        raise FileError(
            f"{path}: the weights take {size:,} bytes, and a caffemodel holds at most 2 GB. Nothing was written. "
            "Save the tensors of net.params(scope) with safetensors instead."
        )
