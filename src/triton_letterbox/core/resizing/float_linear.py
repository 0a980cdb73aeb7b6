"""Turn upright, then resize in float32 as PyTorch's bilinear `interpolate` does.

Each operation is the one that float_linear.cu does, in the same order.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.resizing import bands, upright


def _taps(size: int, resized: int, shown: slice) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Return two source positions and their weights, each [2, N], for N resized positions."""
    scale = float(np.float32(size) / np.float32(resized))
    # Float64 holds this exactly, so it is rounded once, like a fused multiply-add.
    centre = ((np.arange(shown.start, shown.stop) + 0.5) * scale - 0.5).astype(np.float32).clip(0)
    first = np.minimum(centre.astype(np.intp), size - 1)
    fraction = np.minimum(centre - first.astype(np.float32), 1)
    return np.stack((first, np.minimum(first + 1, size - 1))), np.stack((1 - fraction, fraction))


def resize(
    pixels: NDArray[Any], orientation: int, at: Placement, shown: tuple[slice, slice], divisor: int
) -> NDArray[np.float32]:
    """Divide grey or RGB `pixels` by `divisor`, resize them, and return the part `shown`."""
    source = upright(pixels, orientation)
    height, width, channels = source.shape
    rows, down = _taps(height, at.height, shown[0])
    columns, across = _taps(width, at.width, shown[1])
    across = across.repeat(channels, axis=1)
    resized = np.empty((rows.shape[1], across.shape[1]), np.float32)
    for band in bands(len(resized), max(width, 4 * columns.shape[1])):
        # The axes are the tap down, the row, the tap across, and the column with its channels.
        taps = source[rows[:, band]].take(columns, axis=2).reshape(2, -1, *across.shape)
        values = taps / np.float32(divisor)
        values *= across
        lines = values[:, :, 0] + values[:, :, 1]
        lines *= down[:, band, None]
        np.add(lines[0], lines[1], out=resized[band])
    return resized.reshape(len(resized), -1, channels)
