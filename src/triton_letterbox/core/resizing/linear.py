"""Turn upright, then resize as cv2.resize does. The other order would round differently."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.resizing import LARGEST_TURNED_COPY, bands

# cv2.flip's code for each EXIF orientation, applied after 5 to 8 have been transposed.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def resize(pixels: NDArray[Any], orientation: int, width: int, height: int) -> NDArray[np.uint8]:
    """Resize grey or RGB `pixels` to an upright size. Pixels that need a flip are overwritten."""
    flip = _FLIPS.get(orientation)
    if orientation > 4 and pixels.nbytes > LARGEST_TURNED_COPY:
        pixels = _resize_transposed(pixels, flip, width, height)
    else:
        if orientation > 4:
            pixels = cv2.transpose(pixels)
        if flip is not None:
            pixels = cv2.flip(pixels, flip, dst=pixels if pixels.flags.writeable else None)
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.asarray(pixels, np.uint8).reshape(height, width, -1)


def _taps(source: int, target: int, flipped: bool, across: bool) -> tuple[NDArray[Any], ...]:
    """Return two source positions [2, target] and their weights out of 2048, as in letterbox.cu."""
    centre = ((np.arange(target) + 0.5) * (1 / (target / source)) - 0.5).astype(np.float32)
    whole = np.floor(centre)
    fraction, first = centre - whole, whole.astype(np.intp)
    if across:
        fraction[(first < 0) | (first >= source - 1)] = 0
    positions = np.stack((first, first + 1)).clip(0, source - 1)
    weights = np.rint(np.stack((1 - fraction, fraction)) * 2048).astype(np.int32)
    return source - 1 - positions if flipped else positions, weights


def _resize_transposed(
    pixels: NDArray[Any], flip: int | None, width: int, height: int
) -> NDArray[np.uint8]:
    """Do OpenCV's arithmetic on only the pixels that it reads, so that no turned copy is made."""
    stored_height, stored_width, channels = pixels.shape
    rows, across = _taps(stored_height, width, flip in (1, -1), across=True)
    columns, down = _taps(stored_width, height, flip in (0, -1), across=False)
    down = down.repeat(channels, axis=1)
    flat = pixels.reshape(-1, channels)
    resized = np.empty((height, width, channels), np.uint8)
    for band in bands(width, 4 * height):
        starts, weights = rows[:, band, None] * stored_width, across[:, band, None]
        total = 2
        for column, weight in zip(columns, down, strict=True):
            pair = flat.take(starts + column, axis=0).reshape(2, -1, channels * height) * weights
            total += (((pair[0] + pair[1]) >> 4) * weight) >> 16
        turned = np.right_shift(total, 2).astype(np.uint8).reshape(-1, height, channels)
        resized[:, band] = np.atleast_3d(cv2.transpose(turned))
    return resized
