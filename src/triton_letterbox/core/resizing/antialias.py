"""Turn upright, then resize with one of Pillow's filters, in a pass across and a pass down.

Each pass is a call of its own, so that their order does not depend on Pillow's version. That also
lets it go band by band, so the source is never copied whole.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.resizing import (
    ANTIALIASED_BAND_PIXELS,
    goes_down_first,
    margin_of,
    upright,
)
from triton_letterbox.core.settings import Settings

_FILTERS = {
    "antialias": Image.Resampling.BILINEAR,
    "triangle": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}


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


def _across(source: NDArray[Any], at: Placement, shown: slice, filter: str) -> NDArray[np.uint8]:
    height, width, channels = source.shape
    margin, low, high = _axis(width, at.width, at.scale_x, filter == "triangle")
    resized = np.empty((height, shown.stop - shown.start, channels), np.uint8)
    for band in _steps(height, max(width + 2 * margin, at.width)):
        image = _image(source[band], margin, 0)
        box = low, 0, high, image.height
        image = image.resize((at.width, image.height), _FILTERS[filter], box)
        resized[band] = _part(image, shown.start, 0, shown.stop, image.height)
    return resized


def _down(source: NDArray[Any], at: Placement, shown: slice, filter: str) -> NDArray[np.uint8]:
    height, width, channels = source.shape
    margin, low, high = _axis(height, at.height, at.scale_y, filter == "triangle")
    resized = np.empty((shown.stop - shown.start, width, channels), np.uint8)
    for band in _steps(width, max(height + 2 * margin, at.height)):
        image = _image(source[:, band], 0, margin)
        box = 0, low, image.width, high
        image = image.resize((image.width, at.height), _FILTERS[filter], box)
        resized[:, band] = _part(image, 0, shown.start, image.width, shown.stop)
    return resized


def resize(
    pixels: NDArray[Any],
    orientation: int,
    at: Placement,
    shown: tuple[slice, slice],
    settings: Settings,
) -> NDArray[np.uint8]:
    """Resize grey or RGB `pixels` to the placement's size, and return the part that is `shown`."""
    source, (rows, columns), filter = upright(pixels, orientation), shown, settings.filter
    if goes_down_first(at, settings):
        return _across(_down(source, at, rows, filter), at, columns, filter)
    return _down(_across(source, at, columns, filter), at, rows, filter)
