"""Databases, image lists and HDF5 files for the data layers' tests, written without torchdag."""

import io
import struct
from pathlib import Path

import h5py
import lmdb
import numpy as np
import pytest
from PIL import Image

import torchdag as td


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def datum(image, label=0):
    """Caffe's Datum on the wire: from a file's bytes, a uint8 array or a float array."""
    tail = b"\x28" + varint(int(label))
    if isinstance(image, bytes):
        return b"\x22" + varint(len(image)) + image + tail + b"\x38\x01"
    head = b"".join(bytes([tag]) + varint(size) for tag, size in zip((8, 16, 24), image.shape, strict=True))
    if image.dtype == np.uint8:
        return head + b"\x22" + varint(image.size) + image.tobytes() + tail
    return head + tail + b"".join(b"\x35" + struct.pack("<f", value) for value in image.flat)


def write_database(path, values, backend="LMDB"):
    records = [(b"%08d" % index, value) for index, value in enumerate(values)]
    if backend == "LMDB":
        with lmdb.open(str(path), sync=False) as environment, environment.begin(write=True) as writer:
            writer.cursor().putmulti(records)
        return
    database = pytest.importorskip("plyvel").DB(str(path), create_if_missing=True)
    for index, record in enumerate(records):
        if index == len(records) // 2:
            database.compact_range()  # half of them in a table, and half in the log
        database.put(*record)
    database.close()


def pictures(count, shape=(3, 6, 5)):
    return np.random.default_rng(count).integers(0, 256, (count, *shape), dtype=np.uint8)


def png(image):
    """From grey, BGR or BGRA planes."""
    pixels = image[0] if len(image) == 1 else image[[2, 1, 0, 3][: len(image)]].transpose(1, 2, 0)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_hdf5(path, **datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)


def source(kind, images, labels=None, **options):
    """A layer that reads these records, which are written to the working directory unless they are there."""
    labels = np.arange(len(images)) if labels is None else np.asarray(labels)
    is_new = not Path(kind).exists()
    if kind in ("LMDB", "LEVELDB"):
        if is_new:
            write_database(kind, map(datum, images, labels), kind)
        return td.data.Data(source=kind, backend=kind, **options)
    if kind == "images":
        if is_new:
            for index, image in enumerate(images):
                Path(f"{index}.png").write_bytes(png(image))
            Path(kind).write_text("".join(f"{index}.png {label}\n" for index, label in enumerate(labels)))
        return td.data.ImageData(source=kind, **options)
    if is_new:
        for index, rows in enumerate([slice(0, 2), slice(2, 2), slice(2, 3), slice(3, None)]):
            write_hdf5(f"{index}.h5", data=images[rows], label=labels[rows])
        Path(kind).write_text("0.h5\n1.h5\n2.h5\n3.h5\n")
    return td.data.HDF5Data(source=kind, **options)


def net_of(layer, phase="train", tops=("data", "label")):
    b = td.Builder("reader")
    b.add(layer, tops=tops, name="source")
    return b.build(phase=phase)


def batches(net, count, scope=None, seed=0, **cursor):
    """The data and the labels of `count` forwards, each joined into one array."""
    scope = scope or td.Scope()
    net.init(scope, seed)
    vars(net.cursor(scope, "source")).update(cursor)
    outputs = [net.predict(scope) for _ in range(count)]
    data, labels = (np.concatenate([output[top].cpu().numpy() for output in outputs]) for top in ("data", "label"))
    return [data, labels.astype(int) if (labels % 1 == 0).all() else labels]
