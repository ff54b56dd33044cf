"""Images as pycaffe has them: float32 of shape (height, width, channels), in RGB order from 0 to 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchdag.data.images import decode_image
from torchdag.errors import RunError
from torchdag.formats.files import Readable, as_source, read_bytes

_LUMINANCE = (0.2125, 0.7154, 0.0721)  # scikit-image's


def load_image(filename: Readable, color: bool = True) -> np.ndarray:
    """The image with 3 channels, or without `color` 1."""
    source = as_source(filename)
    image = decode_image(read_bytes(source), str(source), 0)[:3][::-1].transpose(1, 2, 0) / 255
    if image.shape[2] == 1:
        image = image.repeat(3 if color else 1, axis=2)
    elif not color:
        image = (image @ _LUMINANCE)[..., None]
    return np.ascontiguousarray(image, np.float32)


def resize_image(im: np.ndarray, new_dims: Sequence[int], interp_order: int = 1) -> np.ndarray:
    """1 or 3 channels are resized as by scikit-image's `resize`, and others as by SciPy's `zoom`."""
    if np.ndim(im) != 3 or len(new_dims) != 2 or min(*new_dims, *np.shape(im)) < 1:
        raise RunError(
            f"An image of (height, width, channels) is resized to a height and a width, not {np.shape(im)} to "
            f"{tuple(new_dims)}. Give a grey image a last axis of size 1."
        )
    if interp_order not in (0, 1):
        raise RunError(f"interp_order is 0 or 1, not {interp_order!r}. For others, use scikit-image.")
    image = np.asarray(im, np.float64)
    for axis, new in enumerate(map(int, new_dims)):
        old = image.shape[axis]
        if image.shape[2] in (1, 3):
            image = _smooth(image, axis, (old / new - 1) / 2)
            places = (np.arange(new) + 0.5) * old / new - 0.5
        else:
            places = np.linspace(0, old - 1, new)
        if interp_order == 0:
            image = _take(image, axis, np.floor(places + 0.5))
        else:
            lower = np.floor(places)
            share = (places - lower).reshape(-1, *[1] * (2 - axis))
            image = _take(image, axis, lower) * (1 - share) + _take(image, axis, lower + 1) * share
    return image.astype(np.float32)


def _smooth(image: np.ndarray, axis: int, sigma: float) -> Any:
    """A Gaussian against aliasing, where the axis is about to shrink."""
    if (radius := int(4 * sigma + 0.5)) <= 0:
        return image
    offsets = np.arange(-radius, radius + 1)
    weights = np.exp(-0.5 * (offsets / sigma) ** 2)
    padded = _take(image, axis, np.arange(-radius, image.shape[axis] + radius))
    windows = np.lib.stride_tricks.sliding_window_view(padded, len(weights), axis)
    return np.einsum("...k,k", windows, weights / weights.sum())


def _take(image: np.ndarray, axis: int, places: np.ndarray) -> np.ndarray:
    """Beyond its first and last pixel, the image is mirrored."""
    period = max(2 * image.shape[axis] - 2, 1)
    folded = places.astype(np.intp) % period
    return image.take(np.minimum(folded, period - folded), axis)


def five_crops(size: Sequence[int], crop: Sequence[int]) -> list[tuple[slice, slice]]:
    """The four corners, and then the centre."""
    height, width = map(int, crop)
    bottom, right = size[0] - height, size[1] - width
    if min(bottom, right) < 0:
        raise RunError(f"A crop of {(height, width)} does not fit into an image of {tuple(size[:2])}. Resize it first.")
    starts = (0, 0), (0, right), (bottom, 0), (bottom, right), (bottom // 2, right // 2)
    return [(slice(top, top + height), slice(left, left + width)) for top, left in starts]


def oversample(images: Sequence[np.ndarray], crop_dims: Sequence[int]) -> np.ndarray:
    """Ten crops of each image: the corners and the centre, and then their mirror images."""
    return np.array(
        [image[crop][:, ::way] for image in images for way in (1, -1) for crop in five_crops(image.shape, crop_dims)],
        np.float32,
    )
