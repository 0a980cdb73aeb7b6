"""Affine warps: inverting a matrix, fitting one to a face, and OpenCV 4's bytes without OpenCV.

OpenCV 5 changed the arithmetic of `warpAffine`, and most of its bytes with that. Models were
trained on version 4's, so both devices repeat those, whichever version is installed.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Size
from triton_letterbox.core.presets import Colour
from triton_letterbox.core.resizing import bands

Inverse = tuple[float, float, float, float, float, float]  # canvas to source, row by row

# A determinant that is this small beside its two products is only their rounding in float32.
_SINGULAR = 1e-6
_FARTHEST = 2.0**52  # in 1024ths of a pixel, so that sums of positions cannot overflow
# ArcFace's eyes, nose and corners of the mouth, on a canvas of 112 x 112.
_FACE = np.array(
    [
        (38.2946, 51.6963),
        (73.5318, 51.5014),
        (56.0252, 71.7366),
        (41.5493, 92.3655),
        (70.7299, 92.2041),
    ],
    np.float32,
)


def inverted(matrix: Sequence[float]) -> Inverse | None:
    """Return the inverse of a 2 x 3 matrix's six values as OpenCV finds it, or None if singular."""
    m0, m1, m2, m3, m4, m5 = matrix
    determinant = m0 * m4 - m1 * m3
    if not abs(determinant) > _SINGULAR * (abs(m0 * m4) + abs(m1 * m3)):
        return None
    factor = 1 / determinant
    a, b, d, e = m4 * factor, -m1 * factor, -m3 * factor, m0 * factor
    inverse = a, b, -a * m2 - b * m5, d, e, -d * m2 - e * m5
    return inverse if math.isfinite(sum(inverse)) else None


def face_matrices(points: NDArray[Any], side: int) -> NDArray[np.float64]:
    """Return the matrices [K, 2, 3] that align faces' key points [K, 5, 2] to ArcFace's template.

    Each is the similarity of least squares. The canvas's `side` is a multiple of 112 or of 128.
    """
    if side % 112 == 0:
        template = _FACE * np.float32(side / 112)
    else:
        template = _FACE * np.float32(side / 128) + np.array([side / 16, 0], np.float32)
    # As complex numbers, a similarity is one multiplication and one addition.
    source, target = (each.astype(np.float64) @ (1, 1j) for each in (points, template))
    centres = source.mean(axis=1)
    centred = source - centres[:, None]
    with np.errstate(all="ignore"):  # five equal points give NaN, which costs only their face
        turn = centred.conj() @ (target - target.mean()) / (abs(centred) ** 2).sum(axis=1)
        shift = target.mean() - turn * centres
    values = turn.real, -turn.imag, shift.real, turn.imag, turn.real, shift.imag
    return np.asarray(np.stack(values, axis=1).reshape(-1, 2, 3))


def _fixed(positions: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.asarray(np.rint(positions * 1024).clip(-_FARTHEST, _FARTHEST), np.int64)


def warp(
    pixels: NDArray[np.uint8], inverse: Inverse, canvas_wh: Size, fill: Colour
) -> NDArray[np.uint8]:
    """Return the canvas that warp.cu makes of contiguous RGB `pixels` [height, width, 3]."""
    a, b, c, d, e, f = inverse
    height, width, _ = pixels.shape
    columns, rows = (np.arange(side, dtype=np.float64) for side in canvas_wh)
    canvas, flat = np.empty((len(rows), len(columns), 3), np.uint8), pixels.reshape(-1, 3)
    for band in bands(len(rows), len(columns)):
        with np.errstate(over="ignore"):  # These are in 32nds of a pixel.
            x = (_fixed(a * columns) + _fixed(b * rows[band, None] + c) + 16) >> 5
            y = (_fixed(d * columns) + _fixed(e * rows[band, None] + f) + 16) >> 5
        across, down = (x & 31).astype(np.int32), (y & 31).astype(np.int32)
        total = np.full((*x.shape, 3), 512, np.int32)
        for row, row_weight in (y >> 5, 32 - down), ((y >> 5) + 1, down):
            for column, weight in (x >> 5, 32 - across), ((x >> 5) + 1, across):
                is_inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
                taps = flat.take((row * width + column) * is_inside, axis=0)
                taps[~is_inside] = fill
                total += taps * (weight * row_weight)[..., None]
        canvas[band] = total >> 10
    return canvas
