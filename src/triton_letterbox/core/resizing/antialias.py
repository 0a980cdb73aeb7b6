"""Turn upright, then resize with Pillow's bilinear filter, across first and then down.

Each pass is a call of its own, because newer Pillows choose the order by the sizes. That also lets
it go band by band, so the source is never copied whole.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.resizing import ANTIALIASED_BAND_PIXELS, margin_of, upright


class _Axis(NamedTuple):
    """The range from `low` to `high` to resize, in a source padded with `margin` edge pixels."""

    margin: int
    low: float
    high: float


def _axis(size: int, resized: int, scale: float, repeats_edges: bool) -> _Axis:
    """Do what `axis_of` does in antialias.cu. Pillow rounds the range to float32 itself."""
    if not repeats_edges:
        return _Axis(0, 0, size)
    span, margin = resized * (1 / scale), margin_of(scale)
    return _Axis(margin, margin + (size - span) * 0.5, margin + (size + span) * 0.5)


def _image(pixels: NDArray[Any], margin_x: int, margin_y: int) -> Image.Image:
    if margin_x or margin_y:
        pixels = np.pad(pixels, ((margin_y, margin_y), (margin_x, margin_x), (0, 0)), "edge")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _part(image: Image.Image, left: int, top: int, right: int, bottom: int) -> NDArray[Any]:
    part = np.asarray(image.crop((left, top, right, bottom)))
    return part.reshape(bottom - top, right - left, -1)


def _steps(count: int, length: int) -> list[slice]:
    step = max(1, ANTIALIASED_BAND_PIXELS // length)
    return [slice(start, start + step) for start in range(0, count, step)]


def resize(
    pixels: NDArray[Any],
    orientation: int,
    at: Placement,
    shown: tuple[slice, slice],
    repeats_edges: bool,
) -> NDArray[np.uint8]:
    """Resize grey or RGB `pixels` to the placement's size, and return the part that is `shown`."""
    source, (rows, columns) = upright(pixels, orientation), shown
    height, width, channels = source.shape
    shown_width, bilinear = columns.stop - columns.start, Image.Resampling.BILINEAR

    margin, low, high = _axis(width, at.width, at.scale_x, repeats_edges)
    between = np.empty((height, shown_width, channels), np.uint8)
    for band in _steps(height, max(width + 2 * margin, at.width)):
        image = _image(source[band], margin, 0)
        image = image.resize((at.width, image.height), bilinear, (low, 0, high, image.height))
        between[band] = _part(image, columns.start, 0, columns.stop, image.height)

    margin, low, high = _axis(height, at.height, at.scale_y, repeats_edges)
    resized = np.empty((rows.stop - rows.start, shown_width, channels), np.uint8)
    for band in _steps(shown_width, max(height + 2 * margin, at.height)):
        image = _image(between[:, band], 0, margin)
        image = image.resize((image.width, at.height), bilinear, (0, low, image.width, high))
        resized[:, band] = _part(image, 0, rows.start, image.width, rows.stop)
    return resized
