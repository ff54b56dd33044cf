"""Images, lists and databases that Caffe reads although something about them is odd."""

import io
import os
import struct
import zlib
from pathlib import Path

import lmdb
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps
from sources import batches, datum, net_of, pictures, png

import torchdag as td

IMAGE = pictures(1, (3, 24, 32))[0]


def read(data, color=True):
    Path("image").write_bytes(data)
    return td.data.read_image("image", color=color)


def jpeg(note=b"", **options):
    Image.fromarray(IMAGE.transpose(1, 2, 0)).save(file := io.BytesIO(), "JPEG", **options)
    segment = b"\xff\xe1" + struct.pack(">H", len(note) + 2) + note if note else b""
    return file.getvalue()[:2] + segment + file.getvalue()[2:]


def with_chunk(data, kind, body, spoil=0):
    """After the PNG's header."""
    checksum = struct.pack(">I", zlib.crc32(kind + body) ^ spoil)
    return data[:33] + struct.pack(">I", len(body)) + kind + body + checksum + data[33:]


def exif(orientation):
    """Its second tag is a resolution as text, where a fraction belongs."""
    tags = struct.pack("<HHII", 274, 3, 1, orientation) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)


def test_a_jpeg_that_ends_early_is_read_with_a_warning():
    whole = read(jpeg())
    with pytest.warns(UserWarning, match="image ends early"):
        assert_array_equal(read(jpeg()[:-2]), whole)
        cut = read(jpeg()[:-150])
    assert_array_equal(cut[:, :14], whole[:, :14])
    assert (cut[:, -4:, -4:] == 128).all()
    with pytest.raises(td.Error, match="image (cannot be decoded|is not an image)"):
        read(jpeg()[:200])


@pytest.mark.parametrize("orientation", range(10))
def test_each_orientation_beside_a_mistyped_tag(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    wanted = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(jpeg(exif=tags)))))
    assert_array_equal(read(jpeg(exif(orientation))), wanted.transpose(2, 0, 1)[::-1])


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize(
    "note", [b'http://ns.adobe.com/xap/1.0/\0<a tiff:Orientation="6"/>', b"Exif\0\0no such header", b"Exif\0\0II*\0"]
)
def test_xmp_and_damaged_tags_turn_nothing(note):
    assert_array_equal(read(jpeg(note)), read(jpeg()))


@pytest.mark.parametrize(
    "chunk",
    [
        (b"tEXt", b"a\0b", 1),
        (b"gAMA", struct.pack(">I", 45455), 1),
        (b"zTXt", b"XML\0\0" + zlib.compress(b"x" * 2_000_000)),
        (b"pHYs", b"short"),
    ],
)
@pytest.mark.parametrize("color", [True, False])
def test_a_pngs_bad_notes_are_skipped(chunk, color):
    assert_array_equal(read(with_chunk(png(IMAGE), *chunk), color), read(png(IMAGE), color))


@pytest.mark.parametrize(
    ("chunk", "recorded"),
    [
        ((b"sRGB", b"\0"), [157, 95, 7, 157]),
        ((b"gAMA", struct.pack(">I", 45455)), [157, 95, 7, 157]),
        ((b"gAMA", struct.pack(">I", 220000)), [94, 2, 7, 109]),
        ((b"gAMA", struct.pack(">I", 100000)), [123, 29, 7, 127]),
    ],
)
def test_a_png_with_gamma_has_opencvs_grey(chunk, recorded):
    data = with_chunk(png(np.array([[[30, 255, 7, 3]], [[200, 0, 7, 90]], [[10, 0, 7, 250]]], np.uint8)), *chunk)
    for variant in (data, with_chunk(data, b"tEXt", b"a\0b", 1)):
        assert read(variant, color=False).ravel().tolist() == recorded


@pytest.mark.parametrize(
    ("data", "recorded"),
    [
        (b"P5 3 1 15\n\0\7\17", [0, 7, 15]),
        (b"P5 2 1 1023\n\1\377\3\377", [1, 3]),
        (b"P6 1 1 100\n\1\2\144", [100, 2, 1]),
        (b"P6 1 1 65535\n\0\377\2\0\377\0", [255, 2, 0]),
    ],
)
def test_binary_pgm_and_ppm_are_not_stretched_as_in_opencv(data, recorded):
    assert read(data, color=data.startswith(b"P6")).ravel().tolist() == recorded


@pytest.mark.skipif(os.name != "posix", reason="on Windows, backslashes work")
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"cats\\1.png 0", "cats.1.png: cannot be read.*backslashes"),
        ("кот.png 0".encode("cp1251"), r"\\xea\\xee\\xf2.png: cannot be read.*not UTF-8"),
        ("кот.png".encode("cp1251"), r"'\\xea\\xee\\xf2.png' does not end"),
        (b"a" * 100_000, r"\(100,000 characters\)"),
    ],
    ids=range(4),
)
def test_a_list_from_windows_gets_the_cause(line, message):
    Path("cats").mkdir()
    for name in ("cats/1.png", "кот.png"):
        Path(name).write_bytes(png(IMAGE))
    Path("list").write_bytes(line + b"\r\n")
    with pytest.raises(td.Error, match=f"list, line 1: .*{message}"):
        net_of(td.data.ImageData(source="list"))


def test_an_lmdb_whose_last_pages_were_never_written_is_not_cut():
    images = pictures(400, (3, 32, 32))
    with lmdb.open("db", sync=False) as database:
        for start in range(0, 400, 100):
            with database.begin(write=True) as change:
                for index in range(start, start + 100):
                    change.put(b"%08d" % index, datum(images[index], index))
                for index in range(390, start + 100):
                    change.delete(b"%08d" % index)
        size, page = os.path.getsize("db/data.mdb"), database.stat()["psize"]
        assert size < (database.info()["last_pgno"] + 1) * page
    layer = td.data.Data(source="db", backend="LMDB", batch_size=390)
    assert_array_equal(batches(net_of(layer), 1)[0], images[:390])
    for missing in (1, 40 * page):
        os.truncate("db/data.mdb", size - missing)
        with pytest.raises(td.Error, match="cut short"):
            net_of(layer)
