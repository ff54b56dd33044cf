"""Opening and creating HDF5 files, with failures as FileErrors."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from torchdag import limits
from torchdag.errors import FileError
from torchdag.formats.files import (
    FilePath,
    FileSource,
    First,
    InMemory,
    holding,
    known_mistake,
    read_bytes,
    reading,
    replacing,
)
from torchdag.optional import need


def is_hdf5(path: FileSource) -> bool:
    """As h5py.is_hdf5, which may not be installed. The signature follows a user block of 0, 512, 1024... bytes."""
    with reading(path) as file:
        size = file.seek(0, io.SEEK_END)
        for start in (0, *(1 << power for power in range(9, size.bit_length()))):
            file.seek(start)
            if file.read(6) == b"\x89HDF\r\n":
                return True
    return False


@contextmanager
def open_hdf5(path: FileSource) -> Iterator[Any]:
    """An h5py.File to read. What h5py raises inside the block, as for a missing dataset, becomes a FileError too."""
    h5py = need("h5py", "data", f"Reading {path} as HDF5")
    if not is_hdf5(path):
        raise FileError(f"{path} {known_mistake(read_bytes(path, 4096)) or 'is not an HDF5 file. Check the path.'}")
    try:
        # Not a BytesIO, in which h5py would look for the target of a link to another file.
        source = h5py.h5f.open_file_image(path.data) if isinstance(path, InMemory) else path
        with h5py.File(source, "r") as file, holding(path):
            yield file
    except (OSError, AttributeError, KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise FileError(
            f"{path}: cannot be read as HDF5: {error}. If it is cut short or damaged, download or save it again."
        ) from error


def read_dataset(dataset: Any) -> np.ndarray:
    """The dataset's values, after a check of their number: a small file may declare a dataset of any size."""
    limits.check_shape(dataset.shape, f'{dataset.file.filename}: "{dataset.name}"', FileError)
    return np.asarray(dataset[()])


@contextmanager
def create_hdf5(path: FilePath, first: First = None) -> Iterator[Any]:
    """A new h5py.File, which takes the place of `path` as in `replacing`."""
    h5py = need("h5py", "data", f"Writing {path} as HDF5")
    with replacing(path, first) as draft:
        # It is made in memory, because older releases of h5py crash when a write fails.
        with h5py.File(content := io.BytesIO(), "w") as file:
            yield file
        draft.write(content.getbuffer())
