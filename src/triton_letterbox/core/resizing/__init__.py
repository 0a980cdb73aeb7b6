"""Resizing on the CPU, to the same bytes as the kernels in render/ give.

The filters import OpenCV and Pillow, so they are loaded only when a picture is resized.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import colours
from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.settings import Settings

# The linear filter resizes a picture of more bytes than this without making a transposed copy.
LARGEST_TURNED_COPY = 8 << 20
# The antialiasing filters hand Pillow bands of about this many pixels.
ANTIALIASED_BAND_PIXELS = 1 << 19
# The antialiasing filters, and how many source pixels each reaches either way as it enlarges.
SUPPORTS = {"antialias": 1, "triangle": 1, "bicubic": 2, "lanczos": 3}

_CACHED_PIXELS = 1 << 16


def bands(height: int, width: int) -> Iterator[slice]:
    """Divide `height` rows into runs that are short enough to stay in the processor's cache."""
    step = max(1, _CACHED_PIXELS // width)
    return (slice(top, min(top + step, height)) for top in range(0, height, step))


def pixel_bytes(settings: Settings) -> int:
    """Return the bytes of one RGB pixel of a resized picture."""
    return 12 if settings.filter == "float_linear" else 3


def goes_down_first(at: Placement, settings: Settings) -> bool:
    """Return whether an antialiasing filter goes down before it goes across, as Pillow 13 may."""
    lost_rows, lost_columns = at.source_height - at.height, at.source_width - at.width
    return settings.pass_order == "by_size" and lost_rows > max(2 * lost_columns, 0)


def margin_of(scale: float) -> int:
    """Return how many pixels `filter=triangle` can reach beyond each end of the source."""
    return int(1 / scale * 1.5) + 3


def upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return a view of stored `pixels` [height, width, channels] with EXIF's turn applied."""
    if orientation in (2, 3, 7, 8):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 6, 7):
        pixels = pixels[::-1]
    return pixels.swapaxes(0, 1) if orientation > 4 else pixels


def resize(
    pixels: NDArray[np.uint8], orientation: int, placement: Placement, settings: Settings
) -> NDArray[Any]:
    """Turn grey or RGB `pixels` upright and resize them with the filter of `settings`.

    Returns the part that is on the canvas, as [height, width, channels]. Pixels that have to be
    flipped may be overwritten. The result is bytes, except that `filter=float_linear` gives float32
    which has been divided by the divisor of `colours.normalisation`.
    """
    shown = placement.shown(settings.width, settings.height)
    if settings.filter == "linear":
        from triton_letterbox.core.resizing import linear

        return linear.resize(pixels, orientation, placement.width, placement.height)[shown]
    if settings.filter == "float_linear":
        from triton_letterbox.core.resizing import float_linear

        divisor = colours.normalisation(settings)[0]
        return float_linear.resize(pixels, orientation, placement, shown, divisor)
    from triton_letterbox.core.resizing import antialias

    return antialias.resize(pixels, orientation, placement, shown, settings)
