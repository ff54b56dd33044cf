"""Weights as safetensors: the tensor "<layer>/<position>" for each blob."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence

from torch import Tensor

from torchdag.errors import FileError
from torchdag.formats.files import FilePath, FileSource, InMemory, replacing_by_name
from torchdag.formats.stored import LayerWeights, Stored, in_order, split_key
from torchdag.optional import need


def read_safetensors(path: FileSource) -> Stored:
    library = need("safetensors", "safetensors", f"Reading {path}")
    stored: Stored = {}
    try:
        if isinstance(path, InMemory):
            tensors = need("safetensors.torch", "safetensors", f"Reading {path}").load(path.data)
            header = path.data[8 : 8 + int.from_bytes(path.data[:8], "little")]  # `load` drops the metadata
            metadata = json.loads(header).get("__metadata__")
        else:
            with library.safe_open(os.fspath(path), "pt") as file:
                keys, metadata = file.keys(), file.metadata()
                tensors = {key: file.get_tensor(key) for key in keys}
    except (library.SafetensorError, OSError, RuntimeError) as error:
        raise FileError(f"{path} is cut short or damaged ({error}). Download or save it again.") from error
    for key in sorted(tensors):
        if slot := split_key(key):
            stored.setdefault(slot[0], {})[slot[1]] = tensors[key]
    if tensors and not stored:
        raise FileError(
            f'{path} has tensors such as "{min(tensors)}", where weights are named by layer and position, as in '
            '"conv1/0". Rename them, or copy them into net.params(scope).'
        )
    return in_order(stored, (metadata or {}).get("layers", "").splitlines())


def write_safetensors(path: FilePath, layers: Sequence[LayerWeights]) -> None:
    library = need("safetensors", "safetensors", f"Writing {path}")
    save_file = need("safetensors.torch", "safetensors", f"Writing {path}").save_file
    tensors: dict[str, Tensor] = {}
    seen = set()
    for layer in layers:
        for index, tensor in enumerate(layer.blobs):
            # The library refuses two names for the same memory, as a shared parameter has.
            tensors[f"{layer.name}/{index}"] = tensor.to("cpu", copy=tensor.data_ptr() in seen)
            seen.add(tensor.data_ptr())
    metadata = {"layers": "\n".join(layer.name for layer in layers)}  # the library sorts the tensors
    with replacing_by_name(path) as draft:
        try:
            save_file(tensors, str(draft), metadata)  # `save` would hold two more copies in memory
        except library.SafetensorError as error:
            raise OSError(str(error)) from error
