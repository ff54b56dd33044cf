"""Weights in Caffe's HDF5 layout: the dataset /data/<layer>/<position> for each blob."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchdag import limits
from torchdag.errors import FileError
from torchdag.formats.files import FilePath, FileSource, First
from torchdag.formats.hdf5 import create_hdf5, open_hdf5, read_dataset
from torchdag.formats.stored import LayerWeights, Stored, caffe_array, in_order, split_key

# No name in HDF5 can hold a slash. Groups within groups would not do: "fc/0" is a layer's name as well as a blob's.
_SLASH = "%2F"


def read_hdf5_weights(path: FileSource) -> Stored:
    stored: Stored = {}

    def take(key: str, item: Any) -> None:
        if item is None:
            raise FileError(
                f'{path}: "/data/{key}" is a link to nothing. If it leads to a file, put that in its place.'
            )
        if not _is_group(item) and (slot := split_key(key)):
            if item.dtype.kind not in "fiu" or item.shape is None:
                raise FileError(f'{path}: "/data/{key}" holds no numbers, but {item.dtype}. Save it as floats.')
            array = np.asarray(read_dataset(item), np.float64 if item.dtype.itemsize > 4 else np.float32)
            stored.setdefault(slot[0].replace(_SLASH, "/"), {})[slot[1]] = torch.from_numpy(array)

    with open_hdf5(path) as file:
        if "history" in file and "iter" in file:
            raise FileError(f"{path} is a solver state, not weights. Give the .caffemodel.h5 file.")
        if "data" not in file or not _is_group(file["data"]):
            raise FileError(
                f'{path} is an HDF5 file without the group "data" of Caffe\'s weights; it holds {list(file)[:5]}. '
                "Give a file that Caffe or save_weights wrote."
            )
        groups = 0
        for key, item in _walk(file["data"], "", ()):
            limits.LAYERS.check(groups := groups + _is_group(item), str(path), FileError)  # links can multiply them
            take(key, item)
        return in_order(stored, [name.replace(_SLASH, "/") for name in file["data"] if isinstance(name, str)])


def _walk(group: Any, prefix: str, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """All that is in a group, under each of its names. h5py's visititems skips links."""
    for name, item in group.items():
        key = prefix + (name.decode(errors="replace") if isinstance(name, bytes) else name)
        yield key, item
        if _is_group(item) and item not in (*above, group):
            yield from _walk(item, f"{key}/", (*above, group))


def write_hdf5_weights(path: FilePath, layers: Sequence[LayerWeights], first: First = None) -> None:
    with create_hdf5(path, first) as file:
        file.create_group("data", track_order=True)
        for layer in layers:
            for index, tensor in enumerate(layer.blobs):
                file[f"data/{layer.name.replace('/', _SLASH)}/{index}"] = caffe_array(tensor)
    if slashed := [layer.name for layer in layers if "/" in layer.name]:
        warnings.warn(
            f'{path}: Caffe will skip {len(slashed)} layer(s) with a slash in their names, such as "{slashed[0]}", '
            "which it cannot find in any HDF5 file. torchdag reads them. For Caffe, save a .caffemodel.",
            stacklevel=5,
        )


def _is_group(item: Any) -> bool:
    return hasattr(item, "visititems")
