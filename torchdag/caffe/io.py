"""pycaffe's `io`: arrays to and from messages, and images on their way into a net."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from torchdag.caffe.images import load_image, oversample, resize_image
from torchdag.caffe.proto import caffe_pb2
from torchdag.errors import RunError
from torchdag.formats.schema import Message

__all__ = [
    "Transformer",
    "array_to_blobproto",
    "array_to_datum",
    "arraylist_to_blobprotovector_str",
    "blobproto_to_array",
    "blobprotovector_str_to_arraylist",
    "caffe_pb2",
    "datum_to_array",
    "load_image",
    "oversample",
    "resize_image",
]


def blobproto_to_array(blob: Message, return_diff: bool = False) -> np.ndarray:
    """The blob's data or diff, in float64."""
    axes = ("num", "channels", "height", "width")
    shape = [getattr(blob, axis) for axis in axes] if any(map(blob.HasField, axes)) else blob.shape.dim
    values = (blob.diff or blob.double_diff) if return_diff else (blob.data or blob.double_data)
    return _shaped(np.array(values, np.float64), shape, "BlobProto")


def array_to_blobproto(arr: np.ndarray, diff: np.ndarray | None = None) -> Message:
    blob = caffe_pb2.BlobProto(data=_floats(arr), diff=() if diff is None else _floats(diff))
    blob.shape.dim.extend(np.shape(arr))
    return blob


def arraylist_to_blobprotovector_str(arraylist: Iterable[np.ndarray]) -> bytes:
    return caffe_pb2.BlobProtoVector(blobs=list(map(array_to_blobproto, arraylist))).SerializeToString()


def blobprotovector_str_to_arraylist(serialized: bytes) -> list[np.ndarray]:
    return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(serialized).blobs))


def array_to_datum(arr: np.ndarray, label: int | None = None) -> Message:
    """uint8 is stored as bytes, and all else as floats."""
    if arr.ndim != 3:
        raise RunError(f"A Datum holds (channels, height, width), but the array has the shape {arr.shape}.")
    values = {"data": arr.tobytes()} if arr.dtype == np.uint8 else {"float_data": _floats(arr)}
    return caffe_pb2.Datum(channels=arr.shape[0], height=arr.shape[1], width=arr.shape[2], label=label, **values)


def datum_to_array(datum: Message) -> np.ndarray:
    if datum.encoded:
        raise RunError("This Datum holds an image file. Decode it with load_image(io.BytesIO(datum.data)).")
    values = np.frombuffer(bytearray(datum.data), np.uint8) if datum.data else np.array(datum.float_data, np.float64)
    return _shaped(values, (datum.channels, datum.height, datum.width), "Datum")


def _floats(array: np.ndarray) -> list[float]:
    return np.asarray(array, np.float64).ravel().tolist()


def _shaped(values: np.ndarray, shape: Sequence[int], kind: str) -> np.ndarray:
    if values.size != np.prod(shape := tuple(shape)):
        raise RunError(f"The {kind} has the shape {shape}, but holds {values.size} values. Was it parsed from one?")
    return values.reshape(shape)


class Transformer:
    """For each input: resize, transpose, swap channels, multiply by `raw_scale`, subtract the mean, and scale."""

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, np.ndarray] = {}
        self.input_scale: dict[str, float] = {}

    def _shape(self, name: str) -> tuple[int, ...]:
        """The shape of one row of the input."""
        if name not in self.inputs:
            raise RunError(f'The Transformer has no input "{name}"; it was made for {list(self.inputs)}.')
        return tuple(self.inputs[name])[1:]

    def preprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        size, image = self._shape(in_)[1:], np.array(data, np.float32)
        if image.shape[:2] != size:
            image = resize_image(image, size)
        if in_ in self.transpose:
            image = image.transpose(self.transpose[in_])
        if in_ in self.channel_swap:
            image = image[list(self.channel_swap[in_])]
        image *= self.raw_scale.get(in_, 1)
        image -= self.mean.get(in_, 0)
        image *= self.input_scale.get(in_, 1)
        return image

    def deprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """Undoes all of `preprocess` but the resizing. Axes of size 1 are dropped."""
        self._shape(in_)
        image: Any = data[0] if data.ndim == 4 and len(data) == 1 else data
        image = (image / self.input_scale.get(in_, 1) + self.mean.get(in_, 0)) / self.raw_scale.get(in_, 1)
        if in_ in self.channel_swap:
            image = image[np.argsort(self.channel_swap[in_])]
        if in_ in self.transpose:
            image = image.transpose(np.argsort(self.transpose[in_]))
        return image.astype(np.promote_types(data.dtype, np.float32)).squeeze()

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        if len(order) != len(shape := self._shape(in_)):
            raise RunError(f'Each row of "{in_}" has the {len(shape)} axes {shape}, but the order is {order}.')
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        if len(order) != (channels := self._shape(in_)[0]):
            raise RunError(f'"{in_}" has {channels} channel(s), but the order is {order}.')
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: np.ndarray) -> None:
        """One value for each channel, or an image, which is resized if need be."""
        shape, given = self._shape(in_), np.asarray(mean)
        mean = given[:, None, None] if given.ndim == 1 else given[None] if given.ndim == 2 else given
        if mean.ndim != 3 or len(mean) != shape[0]:
            raise RunError(f'The mean of "{in_}" needs the shape {shape[:1]} or {shape}, not {given.shape}.')
        if given.ndim > 1 and mean.shape != shape:
            mean = resize_image(mean.transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = mean

    def set_input_scale(self, in_: str, scale: float) -> None:
        self._shape(in_)
        self.input_scale[in_] = scale
