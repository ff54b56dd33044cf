"""One serialized BlobProto, to and from an array. A .binaryproto file holds just that."""

from __future__ import annotations

import math

import numpy as np
from google.protobuf.message import DecodeError

from torchdag import limits
from torchdag.errors import FileError
from torchdag.formats.files import FilePath, holding, is_binary, known_mistake, read_bytes
from torchdag.formats.schema import Message, binary_message
from torchdag.layers.base import Shape

_RAW_DTYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
_LEGACY_AXES = ("num", "channels", "height", "width")


def read_blob(path: FilePath) -> np.ndarray:
    """The blob in its stored shape, which is (1, channels, height, width) for a mean from compute_image_mean."""
    data = read_bytes(path)
    with holding(path):
        try:
            return decode_blob(data, str(path))
        except FileError:
            if problem := known_mistake(data) or _other_kind(data):
                raise FileError(f"{path} {problem}") from None
            raise


def _other_kind(data: bytes) -> str | None:
    """A guess, good only for wording a failure: a constant mean can look like text."""
    if not is_binary(data):
        return "is text, not a blob. Give a .binaryproto file, such as compute_image_mean writes."
    if data.startswith(b"\x0a"):  # field 1 as a string, where a blob has a number
        return "looks like a caffemodel, not a single blob. Give the .binaryproto file."
    return None


def decode_blob(encoded: bytes, where: str) -> np.ndarray:
    """A writable array of the stored shape and dtype. `where` is the subject of an error's sentence."""
    try:
        blob = binary_message("Blob").FromString(encoded)
        shape = _shape(blob)
        limits.check_shape(shape, where, FileError)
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


def encode_blob(array: np.ndarray) -> bytes:
    """The array as a serialized BlobProto. float64 stays as it is, and all else is stored as float32."""
    dtype = _stored_dtype(array)
    blob = binary_message("Blob")(shape=binary_message("Shape")(dim=array.shape))
    (blob.double_data if dtype.itemsize == 8 else blob.data).append(array.astype(dtype, copy=False).tobytes())
    return bytes(blob.SerializeToString())


def stored_bytes(array: np.ndarray) -> int:
    return array.size * _stored_dtype(array).itemsize


def require_room(path: FilePath, size: int, remedy: str) -> None:
    if size > limits.FILE.most:
        raise FileError(
            f"{path}: it would take {size:,} bytes, and protobuf holds at most 2 GB. Nothing was written. {remedy}"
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
    blob = binary_message("UnpackedBlob").FromString(encoded)
    return np.array(blob.data, np.float32) if blob.data else np.array(blob.double_data, np.float64)


def _stored_dtype(array: np.ndarray) -> np.dtype:
    return np.dtype("<f8" if array.dtype.type is np.float64 else "<f4")
