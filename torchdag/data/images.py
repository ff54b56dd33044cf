"""Images as OpenCV gives them to Caffe: bytes in BGR order, here with the channels first."""

from __future__ import annotations

import io
import struct
import warnings
import zlib
from contextlib import suppress
from typing import Any

import numpy as np

from torchdag import limits
from torchdag.errors import FileError, RunError
from torchdag.formats.files import FilePath, holding, read_bytes
from torchdag.optional import need

_ONE = 2048  # OpenCV weighs pixels in fixed point
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_EXTRAS = (b"tRNS", b"gAMA", b"sRGB", b"eXIf")  # the optional chunks that bear on the pixels
_ORIENTATION = 274  # the EXIF tag


def read_image(path: FilePath, size: tuple[int, int] | None = None, color: bool = True) -> np.ndarray:
    """uint8 of shape (3, height, width) in BGR order, or without `color` (1, height, width).

    `size` is a (height, width) to resize to, with the numbers of OpenCV's bilinear `resize`.
    """
    if size is not None and not (np.shape(size) == (2,) and np.asarray(size).dtype.kind == "i" and min(size) > 0):
        raise RunError(f"size is a height and a width in pixels, such as (224, 224), not {size!r}.")
    limits.check_shape(() if size is None else size, "The resized image", RunError)
    image = decode_image(read_bytes(path), str(path), 3 if color else 1)
    with holding(path):
        return np.array(image if size is None else resize(image, *size), order="C")


def decode_image(data: bytes, name: str, channels: int) -> np.ndarray:
    """The image with 1 or 3 channels, or for 0 with those that the image has, alpha included."""
    pillow = need("PIL.Image", "data", "Decoding an image")
    try:
        try:
            pixels = _decode(pillow, data, channels)
        except (OSError, SyntaxError, ValueError):
            # Pillow is stricter than OpenCV, and its switch for that, LOAD_TRUNCATED_IMAGES, is the whole process's.
            is_jpeg = data.startswith(_JPEG_START)
            pixels = _decode(pillow, data + _JPEG_END if is_jpeg else _without_notes(data), channels)
            if is_jpeg:
                warnings.warn(f"{name} ends early. As in Caffe, any part that it lacks is grey.", stacklevel=1)
    except pillow.UnidentifiedImageError:
        raise FileError(f"{name} is not an image in a known format. Save it as JPEG or PNG.") from None
    except Exception as error:  # pillow's decoders raise errors of many types
        raise FileError(f"{name} cannot be decoded: {error}. Replace the image, or leave it out.") from None
    if pixels.ndim == 2:
        return pixels[None]
    planes = pixels.transpose(2, 0, 1)
    return planes[::-1] if len(planes) == 3 else planes[[2, 1, 0, 3]]


def _without_notes(data: bytes) -> bytes:
    """A PNG without the optional chunks that libpng skips or OpenCV has no use for. Other data stays as it is."""
    if not data.startswith(_PNG_START):
        return data
    kept, start = [_PNG_START], len(_PNG_START)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        chunk = data[start : start + length + 12]
        is_sound = chunk[-4:] == struct.pack(">I", zlib.crc32(chunk[4:-4]))
        if kind[:1].isupper() or (kind in _PNG_EXTRAS and is_sound):
            kept.append(chunk)
        start += len(chunk)
    return b"".join(kept)


def _decode(pillow: Any, data: bytes, channels: int) -> np.ndarray:
    with pillow.open(io.BytesIO(data)) as image:
        if channels == 1:
            image.draft("L", None)  # a JPEG's own grey, without a detour through RGB
        if image.format == "PPM" and image.tile[0][0] == "ppm":
            return _pixels(pillow, _unscaled(pillow, image, data), channels)
        pixels = _pixels(pillow, image, channels)
        return _upright(pillow, pixels, image.info["exif"]) if channels and "exif" in image.info else pixels


def _unscaled(pillow: Any, image: Any, data: bytes) -> Any:
    """A binary PGM or PPM, which pillow would stretch to its maxval. OpenCV takes each value's first byte."""
    _, _, start, (_, maxval) = image.tile[0]
    return pillow.frombytes("L" if image.mode == "I" else image.mode, image.size, data[start :: 1 + (maxval > 255)])


def _upright(pillow: Any, pixels: np.ndarray, tags: bytes) -> np.ndarray:
    """Not by pillow's exif_transpose, which obeys XMP too, and fails on other tags that it cannot write back."""
    orientation = 1
    with suppress(SyntaxError, struct.error):  # OpenCV ignores tags that are damaged
        (exif := pillow.Exif()).load(tags)
        orientation = exif.get(_ORIENTATION)
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _pixels(pillow: Any, image: Any, channels: int) -> np.ndarray:
    kind = image.format
    gamma = 0.45455 if "srgb" in image.info else image.info.get("gamma") or 1  # one after the pixels does not count
    image.load()  # numpy before 1.23 would hide its errors
    if image.mode == "F" or (image.mode == "I" and kind == "TIFF"):
        raise ValueError("its pixels have 32 bits, not 8 or 16")
    if image.mode.startswith("I"):  # 16 bits, which pillow would clip
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA" if "transparency" in image.info else "RGB")
    native = "L" if image.mode in ("1", "L") else "RGBA" if "A" in image.mode else "RGB"
    if channels == 1 and native != "L":
        rgb = np.asarray(image.convert("RGB"))
        return _libpng_grey(rgb, gamma) if kind == "PNG" else ((rgb @ [4899, 9617, 1868] + 8192) >> 14).astype(np.uint8)
    mode = {0: native, 1: "L", 3: "RGB"}[channels]
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _libpng_grey(rgb: np.ndarray, gamma: float) -> np.ndarray:
    weights = np.array([9797, 19234, 3737])  # of 32768
    powers = [power if abs(power - 1) > 0.05 else 1 for power in (1 / gamma, gamma)]
    if powers == [1, 1]:
        return (rgb @ weights >> 15).astype(np.uint8)  # rounded down, where all others round to the nearest
    # Colours are mixed as linear light, through tables of bytes.
    to_linear, from_linear = (np.rint(255 * (np.arange(256) / 255) ** power).astype(np.uint8) for power in powers)
    mixed = from_linear[(to_linear[rgb] @ weights + 16384) >> 15]
    return np.where(rgb.min(2) == rgb.max(2), rgb[..., 0], mixed)


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bilinear, with pixel centres aligned and no smoothing, rounded as OpenCV rounds bytes."""
    if image.shape[1:] == (height, width):
        return image
    (left, right), across = _neighbours(image.shape[2], width)
    rows, down = _neighbours(image.shape[1], height)
    upper, lower = (
        (strip[:, :, left] * (_ONE - across) + strip[:, :, right] * across) >> 4
        for strip in (image[:, row] for row in rows)
    )
    down = down[:, None]
    return (((upper * (_ONE - down) >> 16) + (lower * down >> 16) + 2) >> 2).astype(np.uint8)


def _neighbours(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """The two old indices around each new one, and the weight of the second."""
    centres = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    first = np.floor(centres)
    indices = np.clip([first, first + 1], 0, old - 1).astype(np.intp)
    return indices, np.rint((centres - first) * _ONE).astype(np.int32)
