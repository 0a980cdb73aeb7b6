"""From the boxes and matrices that a caller gives to views, where a bad one costs only itself."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from triton_letterbox.core import warping
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.geometry import NOWHERE, Geometry, Size, too_thin
from triton_letterbox.core.tiles import Rectangle
from triton_letterbox.core.views import View, Warp


class Rows(NamedTuple):
    """A view for each row of some outputs. One that has an error is all padding."""

    views: list[Any]  # all `View`s, or all `Warp`s
    errors: list[ImageError | None]


def for_each_image(
    arrays: Iterable[ArrayLike], count: int, name: str, dims: tuple[int, ...]
) -> list[NDArray[np.float64]]:
    """Return the argument `name` as an array [K, *dims] for each of `count` images.

    Raises ValueError for a wrong count or shape.
    """
    shape = f"[K, {', '.join(map(str, dims))}]"
    expected = f"{name} must be a list with an array {shape} for each image ({count} in all)"
    if not isinstance(arrays, Iterable):
        raise ValueError(f"{expected}, not {arrays!r}")
    checked = []
    for index, given in enumerate(arrays):
        try:
            array = np.asarray(given, np.float64)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            message = f"{name}[{index}] must be numbers {shape} in host memory: {error}"
            raise ValueError(message) from None
        if array.shape != (0,) and array.shape[1:] != dims:
            hint = f": for one image, give [{name}]" if count == 1 and array.shape == dims else ""
            raise ValueError(f"{expected}, but {name}[{index}] has shape {[*array.shape]}{hint}")
        checked.append(array.reshape(-1, *dims))
    if len(checked) != count:
        raise ValueError(f"{expected}, but it has {len(checked)}")
    return checked


def rectangles_in(xyxy: NDArray[Any], source_wh: Size) -> list[Rectangle | ImageError]:
    """Return the pixels of each box [K, 4], whose corners are truncated and then clipped."""
    width, height = source_wh
    rectangles: list[Rectangle | ImageError] = []
    for box in xyxy.tolist():
        try:
            left, top, right, bottom = map(int, box)
        except (ValueError, OverflowError):
            rectangles.append(_no_pixels(box, source_wh))
            continue
        # These are several times as fast as `min` and `max`, and there may be many boxes.
        left, top = left if left > 0 else 0, top if top > 0 else 0
        across = (right if right < width else width) - left
        down = (bottom if bottom < height else height) - top
        has_area = across > 0 and down > 0
        rectangles.append((left, top, across, down) if has_area else _no_pixels(box, source_wh))
    return rectangles


def _no_pixels(box: list[float], source_wh: Size) -> ImageError:
    left, top, right, bottom = box
    if not all(map(math.isfinite, box)):
        reason = "has a corner that is not a finite number"
    elif right < left or bottom < top:
        reason = "is inverted: its corners must be x1, y1, x2, y2"
    elif int(right) == int(left) or int(bottom) == int(top):
        reason = "covers no whole pixel"
    else:
        reason = f"lies outside the picture of {source_wh[0]} x {source_wh[1]}"
    return ImageError("empty", f"the box [{', '.join(f'{each:g}' for each in box)}] {reason}")


def rectangle_rows(
    regions: Iterable[tuple[int, Rectangle | ImageError]], geometry: Geometry
) -> Rows:
    """Place each rectangle, which comes with its image's index, on a canvas of its own."""
    views: list[View] = []
    errors: list[ImageError | None] = []
    place, may_be_too_thin = geometry.place, geometry.crops
    for row, (image, region) in enumerate(regions):
        error: ImageError | None
        if isinstance(region, ImageError):
            error = region
        else:
            left, top, width, height = region
            placement = place(width, height)
            error = too_thin(placement) if may_be_too_thin else None
        views.append(View(image, NOWHERE, row) if error else View(image, placement, row, left, top))
        errors.append(error)
    return Rows(views, errors)


def warp_rows(regions: Iterable[tuple[int, Sequence[float] | ImageError]]) -> Rows:
    """Make a view of each matrix, which comes with its image's index and as its six values."""
    views: list[Warp] = []
    errors: list[ImageError | None] = []
    for row, (image, matrix) in enumerate(regions):
        error: ImageError | None
        if isinstance(matrix, ImageError):
            inverse, error = None, matrix
        else:
            inverse = warping.inverted(matrix)
            error = None if inverse else _no_inverse(matrix)
        views.append(Warp(image, inverse, row))
        errors.append(error)
    return Rows(views, errors)


def _no_inverse(matrix: Sequence[float]) -> ImageError:
    is_finite = all(map(math.isfinite, matrix))
    reason = "is singular" if is_finite else "has a value that is not a finite number"
    rows = (", ".join(f"{each:g}" for each in row) for row in (matrix[:3], matrix[3:]))
    return ImageError("empty", "the matrix [[{}], [{}]] {}".format(*rows, reason))
