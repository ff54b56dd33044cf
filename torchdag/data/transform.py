"""`transform_param`: subtract a mean, crop, mirror and scale."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchdag.data.base import DataLayer
from torchdag.data.sampling import draw
from torchdag.errors import DefinitionError, Error, FileError
from torchdag.formats.blobs import read_blob
from torchdag.formats.files import FilePath, holding, read_npy
from torchdag.layers.base import Shape, require
from torchdag.layers.options import as_tuple, check_floats, check_ints, check_paths, real_number

Images = np.ndarray | Sequence[np.ndarray]


def read_mean(path: FilePath) -> np.ndarray:
    """A .binaryproto or .npy mean as float32 (channels, height, width), or (channels, 1, 1) if it has no pixels."""
    is_npy = isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith(".npy")
    mean = read_npy(path, np.float32) if is_npy else read_blob(path).astype(np.float32)
    if not (mean.size and mean.ndim and mean.size == np.prod(mean.shape[-3:])):
        raise FileError(f"{path} holds an array of shape {mean.shape}. A mean is (channels, height, width).")
    return mean.reshape(-1, 1, 1) if mean.ndim == 1 else mean.reshape(-1, *mean.shape[-2:])


class Transforming(DataLayer):
    """A layer whose first top is images, and whose second is their labels."""

    scale: float = 1.0
    mirror: bool = False
    crop_size: int = 0
    mean_file: str = ""
    mean_value: tuple[float, ...] = ()
    force_color: bool = False
    force_gray: bool = False

    top_count = (1, 2)

    def __post_init__(self) -> None:
        check_floats(self, "scale")
        check_ints(self, "crop_size", least=0)
        check_paths(self, "mean_file")
        values = tuple(real_number("mean_value", value) for value in as_tuple(self.mean_value))
        object.__setattr__(self, "mean_value", values)
        require(not (self.mean_file and values), "it has both a mean_file and a mean_value. Keep one.")
        require(not (self.force_color and self.force_gray), "it has both force_color and force_gray. Keep one.")

    def transform(self, training: bool = False, dtype: type[np.floating[Any]] = np.float32) -> Transform:
        mean = None
        if self.mean_file:
            mean = read_mean(self.resolve(self.mean_file))
        elif self.mean_value:
            mean = np.array(self.mean_value, dtype).reshape(-1, 1, 1)
        return Transform(self, mean, training, dtype)

    def declared(self, source: str, first: Callable[[], tuple[Shape, str]], implied: Shape) -> Shape:
        """The shape of one transformed image, from the shape and the name of the `first`.

        Without the source, the net can still be looked at if `implied`, where 0 is unknown, and the options tell it.
        """
        if not os.path.exists(source):
            return self._implied(source, implied)
        try:
            with holding(source):
                shape, name = first()
            return self.transform().top_shape(shape, name)
        except Error as error:
            raise DefinitionError(str(error)) from None

    def _implied(self, source: str, implied: Shape) -> Shape:
        channels = implied[0] or (len(self.mean_value) if len(self.mean_value) > 1 else 0)
        shape = (channels, *(self.crop_size or size for size in implied[1:]))
        require(
            all(shape),
            f"its source {source} does not exist, and the net's shapes come from its first record. A relative path "
            "starts at the working directory. To look at the net without its data, give the shape in transform_param: "
            "a crop_size, and force_color or force_gray.",
        )
        warnings.warn(f"{source} does not exist, so the {self.type} layer that reads it cannot run.", stacklevel=2)
        return shape


@dataclass(frozen=True)
class Transform:
    options: Transforming
    mean: np.ndarray | None
    training: bool
    dtype: type[np.floating[Any]]

    def top_shape(self, shape: Shape, name: str) -> Shape:
        """What becomes of an image of this shape."""
        crop, mean = self.options.crop_size, self.mean
        if crop > min(shape[1:]):
            raise FileError(
                f"{name} is {shape[1]} high and {shape[2]} wide, less than crop_size {crop}. "
                "Resize the images, or lower crop_size."
            )
        if mean is not None and mean.shape not in (shape, (shape[0], 1, 1), (1, 1, 1)):
            if self.options.mean_file:
                raise FileError(
                    f"{name} has the shape {shape}, but the mean_file {self.options.mean_file} has {mean.shape}. "
                    "Resize the images, or give a mean_value for each channel instead."
                )
            raise FileError(
                f"{name} has {shape[0]} channel(s), but there are {len(mean)} mean_values. "
                "Give one for each channel, or one for all."
            )
        return (shape[0], crop, crop) if crop else shape

    def __call__(self, images: Images, seed: int, positions: range, name: Callable[[int], str]) -> np.ndarray:
        """A batch from (channels, height, width) images. `name` says which one an index stands for."""
        first = images[0].shape
        shape = self.top_shape(first, name(0))
        batch = np.empty((len(images), *shape), self.dtype)
        options, mean = self.options, self.mean
        if isinstance(images, np.ndarray) and not options.crop_size:
            batch[...] = images
        else:
            windows = self._windows(images, seed, positions)
            for index, image in enumerate(images):
                if image.shape != first and self.top_shape(image.shape, name(index)) != shape:
                    raise FileError(
                        f"{name(index)} has the shape {image.shape}, but {name(0)} in the same batch has {first}. "
                        "Give the images one size and number of channels, or use a batch_size of 1."
                    )
                batch[index] = image[windows[index]]
            if mean is not None and mean.shape[1:] not in (shape[1:], (1, 1)):  # a mean image is cropped along
                for top, window in zip(batch, windows, strict=True):
                    top -= mean[window]
                mean = None
        if mean is not None:
            batch -= mean
        if options.mirror:  # in the test phase too, as in Caffe
            chosen = draw(seed, "mirror", positions) % 2 == 1
            batch[chosen] = batch[chosen, :, :, ::-1]
        if options.scale != 1:
            batch *= self.dtype(options.scale)
        return batch

    def _windows(self, images: Images, seed: int, positions: range) -> list[tuple[slice, ...]]:
        if not (crop := self.options.crop_size):
            return [()] * len(images)
        spare = np.maximum(np.array([image.shape[1:] for image in images]) - crop, 0).astype(np.uint64)
        if self.training:
            corners = np.stack([draw(seed, "row", positions), draw(seed, "column", positions)], 1) % (spare + 1)
        else:
            corners = spare // 2
        return [np.s_[:, row : row + crop, column : column + crop] for row, column in corners.tolist()]
