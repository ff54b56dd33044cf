"""Weights as a binary NetParameter (.caffemodel)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from google.protobuf.message import DecodeError

from torchdag.errors import FileError
from torchdag.formats.blobs import decode_blob, encode_blob, require_room
from torchdag.formats.files import FilePath, FileSource, First, is_binary, known_mistake, read_bytes, replacing
from torchdag.formats.schema import Message, binary_message
from torchdag.formats.stored import LayerWeights, Stored, caffe_array, caffe_dtype
from torchdag.graph.filtering import unique_names

_TOO_LARGE = "Give a path that ends in .safetensors instead."


def read_caffemodel(path: FileSource) -> Stored:
    """The file's blobs by layer. A repeated layer name gets #2, #3 and so on, as in a net."""
    net = _read_net(path)
    layers = [*(old.layer if old.HasField("layer") else old for old in net.layers), *net.layer]
    stems = [(layer.name or getattr(layer, "type", b"")).decode(errors="replace") for layer in layers]
    return {
        name: {
            index: torch.from_numpy(decode_blob(blob, f'{path}: blob {index} of layer "{name}"'))
            for index, blob in enumerate(layer.blobs)
        }
        for name, layer in zip(unique_names(stems), layers, strict=True)
        if layer.blobs
    }


def write_caffemodel(path: FilePath, net_name: str, layers: Sequence[LayerWeights], first: First = None) -> None:
    tensors = [tensor for layer in layers for tensor in layer.blobs]
    require_room(path, sum(tensor.numel() * caffe_dtype(tensor).itemsize for tensor in tensors), _TOO_LARGE)
    with replacing(path, first) as file:
        file.write(binary_message("Net")(name=net_name.encode()).SerializeToString())
        # Messages laid end to end read as one, so only one layer's copy is in memory at a time.
        for layer in layers:
            blobs = [encode_blob(caffe_array(tensor)) for tensor in layer.blobs]
            part = binary_message("Net")()
            part.layer.add(name=layer.name.encode(), type=layer.type.encode(), blobs=blobs)
            file.write(part.SerializeToString())
        require_room(path, file.tell(), _TOO_LARGE)


def _read_net(path: FileSource) -> Message:
    data = read_bytes(path)
    try:
        net = binary_message("Net").FromString(data)
    except DecodeError:
        raise FileError(f"{path} {_why_not_weights(data)}") from None
    # Many files decode as nothing but unknown fields. A net without parameters holds just its name.
    if not (net.layer or net.layers or data == binary_message("Net")(name=net.name).SerializeToString()):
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
