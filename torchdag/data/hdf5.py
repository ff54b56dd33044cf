"""HDF5Data and HDF5Output: blobs as the rows of datasets."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdag import limits
from torchdag.data.base import DataLayer, Prefetching, read_list
from torchdag.data.prefetch import Batch, Read
from torchdag.data.sampling import BatchId, shuffled
from torchdag.errors import DefinitionError, Error, FileError, RunError
from torchdag.formats.hdf5 import create_hdf5, open_hdf5, read_dataset
from torchdag.layers.base import Context, Shape, require
from torchdag.layers.options import check_ints, check_paths
from torchdag.layers.registry import register_layer
from torchdag.optional import need


@register_layer
class HDF5Data(Prefetching):
    """Each top is the dataset of its name, in the files that `source` lists. One file at a time is in memory."""

    source: str
    batch_size: int
    shuffle: bool = False
    datasets: tuple[str, ...] = field(init=False, default=())

    option_blocks = ("transform_param", "hdf5_data_param")  # the first, so that its options are refused
    top_count = (1, None)

    def __post_init__(self) -> None:
        check_paths(self, "source")
        check_ints(self, "batch_size", least=1)
        limits.RECORDS.check(self.batch_size, "batch_size")

    def placed(self, bottoms: tuple[str, ...], tops: tuple[str, ...], training: bool) -> HDF5Data:
        layer = copy.copy(self)
        object.__setattr__(layer, "datasets", tops)
        return layer

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        try:
            return [(self.batch_size, *shape) for shape in self._survey(self._paths()[0])[1]]
        except Error as error:
            raise DefinitionError(str(error)) from None

    @contextmanager
    def open(self, training: bool, dtype: type[np.floating[Any]]) -> Iterator[Read]:
        paths = self._paths()
        counts = self._counts(paths)
        loaded: dict[str, list[np.ndarray]] = {}

        def load(path: str) -> list[np.ndarray]:
            if path not in loaded:
                loaded.clear()  # before the next one takes its memory
                with open_hdf5(path) as file:
                    loaded[path] = [read_dataset(file[name]) for name in self.datasets]
            return loaded[path]

        @functools.lru_cache(maxsize=2)
        def order(seed: int, purpose: str, epoch: int, count: int) -> np.ndarray:
            return shuffled(seed, purpose, epoch, count) if self.shuffle else np.arange(count)

        def read(batch_id: BatchId) -> Batch:
            positions, pieces = batch_id.positions(self.batch_size), []
            while positions:
                epoch, index = divmod(positions.start, int(counts.sum()))
                files = order(batch_id.seed, "files", epoch, len(paths))
                ends = counts[files].cumsum()
                place = np.searchsorted(ends, index, side="right")
                file = files[place]
                rest = order(batch_id.seed, f"rows {file}", epoch, int(counts[file]))[index - ends[place] :]
                pieces.append([array[rest[: len(positions)]] for array in load(paths[file])])
                positions = positions[len(rest) :]
            return [_joined(parts, dtype) for parts in zip(*pieces, strict=True)]

        yield read

    def _paths(self) -> list[str]:
        paths = []
        for _, line in read_list(self.resolve(self.source), "the path of an HDF5 file"):
            words = [self.resolve(word) for word in line.split()]  # Caffe takes several files on a line
            paths += words if all(map(os.path.isfile, words)) else [self.resolve(line)]
        return paths

    def _survey(self, path: str) -> tuple[int, list[Shape]]:
        """A file's number of rows, and the shape of a row of each dataset."""
        shapes = {}
        with open_hdf5(path) as file:
            for name in self.datasets:
                if name not in file:
                    raise FileError(f'{path} has no dataset "{name}", only {list(file)}. Name each top after one.')
                if not getattr(file[name], "shape", None) or file[name].dtype.kind not in "biuf":
                    raise FileError(f'{path}: "{name}" is not an array of numbers. Store one with a row per record.')
                shapes[name] = file[name].shape
                limits.check_shape(shapes[name], f'{path}: "{name}"', FileError)
        if len({shape[0] for shape in shapes.values()}) > 1:
            raise FileError(f"{path}: the datasets have the shapes {shapes}. Give them the same number of rows.")
        return shapes[self.datasets[0]][0], [shape[1:] for shape in shapes.values()]

    def _counts(self, paths: Sequence[str]) -> np.ndarray:
        counts, shapes = zip(*map(self._survey, paths), strict=True)
        for path, found in zip(paths, shapes, strict=True):
            if found != shapes[0]:
                raise FileError(
                    f"{path}: the rows of {list(self.datasets)} have the shapes {found}, but in {paths[0]} they have "
                    f"{shapes[0]}. List only files that agree."
                )
        if not any(counts):
            raise FileError(f"The files in {self.resolve(self.source)} have no rows. Write them again.")
        return np.array(counts)


def _joined(parts: Sequence[np.ndarray], dtype: type[np.floating[Any]]) -> np.ndarray:
    """The parts as one array. Integers stay exact, since they may be labels."""
    has_floats = any(part.dtype.kind == "f" for part in parts)
    return np.concatenate(parts, dtype=dtype if has_floats else np.int64, casting="unsafe")


@register_layer
class HDF5Output(DataLayer):
    """Each forward adds its bottoms' rows to the datasets "data" and "label". The first one starts a new file."""

    file_name: str

    option_blocks = ("hdf5_output_param",)
    bottom_count, top_count = (2, 2), (0, 0)
    index_bottoms = (1,)

    def __post_init__(self) -> None:
        check_paths(self, "file_name")

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        require(bottoms[0] and bottoms[0][:1] == bottoms[1][:1], "its bottoms must have the same number of rows.")
        return ()

    def differentiable(self, bottom: int) -> bool:
        return False

    def forward(self, ctx: Context, data: Tensor, label: Tensor) -> Sequence[Tensor]:
        self.top_shapes(ctx.bottom_shapes, 0)
        batch_id, path = BatchId.of(ctx.cursor), self.resolve(self.file_name)
        if batch_id.rank:
            path = f".{batch_id.rank}".join(os.path.splitext(path))
        dtype = torch.promote_types(ctx.dtype, torch.float32)
        blobs = {  # Caffe writes four axes
            name: blob.to("cpu", dtype).numpy().reshape(*blob.shape, *[1] * (4 - blob.dim()))
            for name, blob in (("data", data), ("label", label))
        }
        if batch_id.calls == 0 or not os.path.exists(path):
            with create_hdf5(path) as file:
                for name, rows in blobs.items():
                    file.create_dataset(name, data=rows, maxshape=(None, *rows.shape[1:]))
        else:
            # After a jump, as when a run resumes, the rows of later calls go.
            _append(path, blobs, None if ctx.cursor.state == batch_id.calls else batch_id.calls * len(data))
        ctx.cursor.state = batch_id.calls + 1
        return ()


def _append(path: str, blobs: dict[str, np.ndarray], keep: int | None) -> None:
    h5py = need("h5py", "data", f"Writing {path} as HDF5")
    try:
        with h5py.File(path, "r+") as file:
            for name, rows in blobs.items():
                if file[name].shape[1:] != rows.shape[1:]:
                    raise RunError(
                        f'{path}: "{name}" has rows of shape {file[name].shape[1:]}, not {rows.shape[1:]}. '
                        "Feed inputs of one size, or set the cursor's calls to 0 to start the file again."
                    )
            start = len(file["label"]) if keep is None else min(keep, len(file["label"]))
            for name, rows in blobs.items():
                file[name].resize(start + len(rows), axis=0)
                file[name][start:] = rows
    except (OSError, KeyError, RuntimeError, TypeError) as error:
        raise FileError(f"{path}: rows cannot be added: {error}. Close the file elsewhere, or move it away.") from None
