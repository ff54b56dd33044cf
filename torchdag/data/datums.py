"""Data: a database of Caffe's Datum messages."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

import numpy as np
from google.protobuf.message import DecodeError

from torchdag import limits
from torchdag.data.base import Prefetching
from torchdag.data.databases import Database, open_leveldb, open_lmdb
from torchdag.data.images import decode_image
from torchdag.data.prefetch import Batch, Read
from torchdag.data.sampling import BatchId, shuffled
from torchdag.data.transform import Images, Transforming
from torchdag.errors import DefinitionError, FileError
from torchdag.formats import schema
from torchdag.formats.schema import Message
from torchdag.layers.base import Layer, Shape
from torchdag.layers.options import check_choice, check_ints, check_paths
from torchdag.layers.registry import register_layer

Backend = Literal["LEVELDB", "LMDB"]


@register_layer
class Data(Transforming, Prefetching):
    """Images and labels from a database, in the order of its keys, or with `shuffle` in a new order in each epoch."""

    source: str
    batch_size: int
    backend: Backend = "LEVELDB"
    rand_skip: int = 0
    force_encoded_color: bool = False
    prefetch: int = 4
    shuffle: bool = False

    option_blocks = ("transform_param", "data_param")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_paths(self, "source")
        check_ints(self, "batch_size", least=1)
        check_ints(self, "rand_skip", "prefetch", least=0)
        limits.RECORDS.check(self.batch_size, "batch_size")
        limits.PREFETCH.check(self.prefetch, "prefetch")
        check_choice("backend", self.backend, Backend)

    @property
    def _channels(self) -> int:
        """The channels of a decoded image; 0 for as many as it has."""
        return 1 if self.force_gray else 3 if self.force_color or self.force_encoded_color else 0

    def top_shapes(self, bottoms: Sequence[Shape], tops: int) -> Sequence[Shape]:
        def first() -> tuple[Shape, str]:
            with self._database() as database:
                keys = database.keys_at(range(1))
                return self._records(database, keys)[0][0].shape, _name(database, keys[0])

        shape = self.declared(self.resolve(self.source), first, (self._channels, 0, 0))
        return [(self.batch_size, *shape), (self.batch_size,)][:tops]

    @contextmanager
    def open(self, training: bool, dtype: type[np.floating[Any]]) -> Iterator[Read]:
        @functools.lru_cache(maxsize=1)
        def order(seed: int, epoch: int) -> np.ndarray:
            return shuffled(seed, "order", epoch, len(all_keys))

        def read(batch_id: BatchId) -> Batch:
            positions = batch_id.positions(self.batch_size, self.rand_skip)
            if all_keys:
                places = (divmod(position, len(all_keys)) for position in positions)
                keys = [all_keys[order(batch_id.seed, epoch)[index]] for epoch, index in places]
            else:
                keys = database.keys_at(positions)
            images, labels = self._records(database, keys)
            return transform(images, batch_id.seed, positions, lambda index: _name(database, keys[index])), labels

        with self._database() as database:
            transform = self.transform(training, dtype)
            all_keys = list(database.keys()) if self.shuffle else []
            yield read

    def _database(self) -> AbstractContextManager[Database]:
        return (open_lmdb if self.backend == "LMDB" else open_leveldb)(self.resolve(self.source))

    def _records(self, database: Database, keys: Sequence[bytes]) -> tuple[Images, np.ndarray]:
        parse, datums = schema.messages("caffe.proto")["Datum"].FromString, []
        for key, value in zip(keys, database.values_of(keys), strict=True):
            try:
                datums.append(parse(value))
            except DecodeError:
                raise _no_datum(_name(database, key)) from None
        labels = np.array([datum.label for datum in datums], np.int64)

        # The usual batch, of raw bytes in one shape, becomes an array in one go.
        chunks = [datum.data for datum in datums]
        kinds = {(datum.encoded, datum.channels, datum.height, datum.width) for datum in datums}
        encoded, *shape = kinds.pop()
        if not (kinds or encoded) and min(shape) > 0 and set(map(len, chunks)) == {math.prod(shape)}:
            return np.frombuffer(b"".join(chunks), np.uint8).reshape(-1, *shape), labels
        return [self._image(datum, _name(database, key)) for datum, key in zip(datums, keys, strict=True)], labels

    def _image(self, datum: Message, name: str) -> np.ndarray:
        if datum.encoded:
            return decode_image(datum.data, name, self._channels)
        shape = datum.channels, datum.height, datum.width
        if min(shape) <= 0:
            raise _no_datum(name)
        values = np.frombuffer(datum.data, np.uint8) if datum.data else np.array(datum.float_data, np.float32)
        if values.size != math.prod(shape):
            raise FileError(
                f"{name} holds {values.size} values, but its shape {shape} needs {math.prod(shape)}. "
                "Store one byte for each value in data, or use float_data."
            )
        return values.reshape(shape)


def _name(database: Database, key: bytes) -> str:
    return f"record {repr(key)[1:]} of {database.path}"


def _no_datum(name: str) -> FileError:
    return FileError(
        f"{name} is not a Datum with an encoded image or with channels, height and width. "
        "Make the database with convert_imageset, or from Datum messages."
    )


@register_layer
class WindowData(Layer):
    """Caffe's WindowData, which is here only to be refused by name."""

    option_blocks = ()

    def __post_init__(self) -> None:
        raise DefinitionError(
            "torchdag does not support WindowData. Cut the windows out as images, and list them for an ImageData layer."
        )
