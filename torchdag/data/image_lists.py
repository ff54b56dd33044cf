"""ImageData: image files, from a list of their paths and labels."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from torchdag import limits
from torchdag.data.base import Prefetching, read_list
from torchdag.data.images import read_image
from torchdag.data.prefetch import Batch, Read
from torchdag.data.sampling import BatchId, shuffled
from torchdag.data.transform import Transforming
from torchdag.errors import FileError
from torchdag.formats.files import shown
from torchdag.layers.base import Shape, require
from torchdag.layers.options import check_ints, check_paths
from torchdag.layers.registry import register_layer

_LINE = re.compile(r"(.*\S)\s+([+-]?\d{1,18})(?:\.0*)?")


class _Entry(NamedTuple):
    line: int
    path: str
    label: int


@register_layer
class ImageData(Transforming, Prefetching):
    """Each line of `source` is a path, a space and a label."""

    source: str
    batch_size: int = 1
    shuffle: bool = False
    new_height: int = 0
    new_width: int = 0
    is_color: bool = True
    root_folder: str = ""
    rand_skip: int = 0

    option_blocks = ("transform_param", "image_data_param")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_paths(self, "source", "root_folder")
        check_ints(self, "batch_size", least=1)
        limits.RECORDS.check(self.batch_size, "batch_size")
        check_ints(self, "new_height", "new_width", "rand_skip", least=0)
        require(
            bool(self.new_height) == bool(self.new_width),
            f"new_height is {self.new_height} and new_width is {self.new_width}. Give both, or neither.",
        )

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        def first() -> tuple[Shape, str]:
            entry = self._entries()[0]
            shape = self._image(entry, resized=False).shape  # the new size has yet to be checked against the limits
            return implied if self.new_height else shape, entry.path

        implied = 3 if self.is_color else 1, self.new_height, self.new_width
        shape = self.declared(self.resolve(self.source), first, implied)
        return [(self.batch_size, *shape), (self.batch_size,)][:tops]

    @contextmanager
    def open(self, training: bool, dtype: type[np.floating[Any]]) -> Iterator[Read]:
        entries, transform = self._entries(), self.transform(training, dtype)

        @functools.lru_cache(maxsize=1)
        def order(seed: int, epoch: int) -> np.ndarray | range:
            return shuffled(seed, "order", epoch, len(entries)) if self.shuffle else range(len(entries))

        def read(batch_id: BatchId) -> Batch:
            positions = batch_id.positions(self.batch_size, self.rand_skip)
            places = (divmod(position, len(entries)) for position in positions)
            chosen = [entries[order(batch_id.seed, epoch)[index]] for epoch, index in places]
            images = transform([*map(self._image, chosen)], batch_id.seed, positions, lambda index: chosen[index].path)
            return images, np.array([entry.label for entry in chosen], np.int64)

        yield read

    def _entries(self) -> list[_Entry]:
        source, root, entries = self.resolve(self.source), self.root_folder, []
        if root and os.path.isdir(self.resolve(root)):
            root = os.path.join(root, "")  # otherwise it is the start of each file's name, as always in Caffe
        for number, line in read_list(source, "an image's path and its label"):
            if not (parts := _LINE.fullmatch(line)):
                raise FileError(
                    f"{source}, line {number}: '{shown(line)}' does not end in a space and a whole number. "
                    'Write a path and its label, as in "cats/1.jpg 0".'
                )
            entries.append(_Entry(number, root + parts[1], int(parts[2])))
        return entries

    def _image(self, entry: _Entry, resized: bool = True) -> np.ndarray:
        size = (self.new_height, self.new_width) if self.new_height and resized else None
        try:
            return read_image(self.resolve(entry.path), size, self.is_color)
        except FileError as error:
            raise FileError(f"{self.resolve(self.source)}, line {entry.line}: {error}") from None
