"""Images as OpenCV gives them to Caffe: bytes in BGR order, here with the channels first."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from torchdag import limits
from torchdag.errors import FileError, RunError
from torchdag.formats.files import FilePath, holding, read_bytes
from torchdag.optional import need

_ONE = 2048  # OpenCV weighs pixels in fixed point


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
        with pillow.open(io.BytesIO(data)) as image:
            if channels == 1:
                image.draft("L", None)  # a JPEG's own grey, without a detour through RGB
            if channels:
                need("PIL.ImageOps", "data", "Decoding an image").exif_transpose(image, in_place=True)
            image.load()  # numpy before 1.23 would hide its errors
            pixels = _pixels(pillow, image, channels)
    except pillow.UnidentifiedImageError:
        raise FileError(f"{name} is not an image in a known format. Save it as JPEG or PNG.") from None
    except Exception as error:  # pillow's decoders raise errors of many types
        raise FileError(f"{name} cannot be decoded: {error}. Replace the image, or leave it out.") from None
    if pixels.ndim == 2:
        return pixels[None]
    planes = pixels.transpose(2, 0, 1)
    return planes[::-1] if len(planes) == 3 else planes[[2, 1, 0, 3]]


def _pixels(pillow: Any, image: Any, channels: int) -> np.ndarray:
    is_png = image.format == "PNG"
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("its pixels have 32 bits, not 8 or 16")
    if image.mode.startswith("I"):  # 16 bits, which pillow would clip
        image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA" if "transparency" in image.info else "RGB")
    native = "L" if image.mode in ("1", "L") else "RGBA" if "A" in image.mode else "RGB"
    if channels == 1 and is_png and native != "L":  # libpng rounds down, where all others round to the nearest
        return (np.asarray(image.convert("RGB")) @ np.array([9797, 19234, 3737]) >> 15).astype(np.uint8)
    mode = {0: native, 1: "L", 3: "RGB"}[channels]
    return np.asarray(image if image.mode == mode else image.convert(mode))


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
