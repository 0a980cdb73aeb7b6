"""The one definition of where a picture lands on the canvas, and its inverse."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.settings import Settings

_FLOAT32 = struct.Struct("f")
_WIDEST_WINDOW = 10  # times the source: DALI's limit, which a side of under 0.1 pixels reaches
# The CPU resizes the whole of a picture to crop it, so a very thin one would take for ever.
_LONGEST_RESIZED = 1 << 20

Size = tuple[int, int]  # width and height


@dataclass(slots=True)
class Placement:
    """The size of an upright source, and the rectangle of the canvas that it is resized into.

    All sizes are in pixels. In a crop the rectangle overhangs the canvas. The scales are the
    rectangle's size over the source's, except under `filter=triangle`. That filter keeps the ratio
    from before the rounding, with the centres of the source and the rectangle on each other.
    """

    source_width: int
    source_height: int
    left: int
    top: int
    width: int
    height: int
    scale_x: float
    scale_y: float

    def shown(self, canvas_width: int, canvas_height: int) -> tuple[slice, slice]:
        """Return the rows and the columns of the resized picture that are on the canvas."""
        return (
            slice(max(-self.top, 0), min(self.height, canvas_height - self.top)),
            slice(max(-self.left, 0), min(self.width, canvas_width - self.left)),
        )


# The placement of an image that has no picture. It covers nothing, so its canvas is all padding.
NOWHERE = Placement(0, 0, 0, 0, 0, 0, 1.0, 1.0)


def unscaled(width: int, height: int, left: int = 0, top: int = 0) -> Placement:
    """Return the placement that copies a picture onto the canvas as it is."""
    return Placement(width, height, left, top, width, height, 1.0, 1.0)


def too_thin(at: Placement) -> ImageError | None:
    """Return the error of a picture that `fit=crop` would make too long, or else None."""
    if max(at.width, at.height) <= _LONGEST_RESIZED:
        return None
    return ImageError(
        "too_large",
        f"fit=crop would first resize {at.source_width} x {at.source_height} to {at.width} x "
        f"{at.height}, and the limit is {_LONGEST_RESIZED:,} a side",
    )


def _as_float32(value: float) -> float:
    return _FLOAT32.unpack(_FLOAT32.pack(value))[0]  # type: ignore[no-any-return]


def _half_up(value: float) -> int:
    return int(value + 0.5)


_ROUNDINGS: dict[str, Callable[[float], int]] = {
    "even": float.__round__,
    "up": _half_up,
    "up_float32": lambda value: _half_up(_as_float32(value)),
    "truncate": int,
    "truncate_aspect": int,
}


def _centred(spare: int) -> int:
    """Return the offset that centres a picture on a canvas with `spare` more pixels.

    Padding has its odd pixel at the end. A crop, whose `spare` is negative, rounds ties to even.
    """
    return spare // 2 if spare >= 0 else round(spare / 2)


_OFFSETS: dict[str, Callable[[int], int]] = {
    "centre": _centred,
    "centre_floor": lambda spare: -(-spare // 2),  # a crop starts at the floor of half the excess
    "top_left": lambda spare: 0,
}


class Geometry:
    """Places pictures on the canvas by the rules of some settings.

    The order of each float operation is that of the library which a setting stands for.

    Attributes:
        crops: whether `fit` is crop, under which a placement may be `too_thin`.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._canvas = settings, (settings.width, settings.height)
        self.crops = settings.fit == "crop"
        self._round = _ROUNDINGS[settings.rounding]
        self._offset = _OFFSETS[settings.anchor]
        self._fit = {
            "contain": self._contain,
            "stretch": self._stretch,
            "crop": self._crop,
            "squash": self._stretch,
        }[settings.fit]
        fraction = settings.crop_fraction if settings.fit in ("crop", "squash") else 1
        self._uncropped = int(settings.width / fraction), int(settings.height / fraction)
        self._keeps_ratio = settings.filter == "triangle" and settings.keeps_aspect
        # The usual settings skip the other cases, since Python's time per image limits the speed.
        self._is_plain = settings.enlarge and settings.rounding in ("even", "up", "truncate")
        self._is_centred = (settings.fit, settings.anchor) == ("contain", "centre")

    def _contain(self, w: int, h: int) -> tuple[int, int, float]:
        width, height = self._canvas
        across, down = width / w, height / h
        ratio, to_whole = across if across < down else down, self._round
        if not self._is_plain:
            if ratio > 1 and not self._settings.enlarge:
                return w, h, 1.0
            if self._settings.rounding == "truncate_aspect":
                aspect = h / w
                if aspect > height / width:
                    return int(height / aspect) or 1, height, ratio
                return width, int(width * aspect) or 1, ratio
            if self._settings.rounding == "up_float32":
                ratio = _as_float32(ratio)
        return to_whole(w * ratio) or 1, to_whole(h * ratio) or 1, ratio

    def _stretch(self, w: int, h: int) -> tuple[int, int, float]:
        width, height = self._uncropped
        if self._settings.enlarge:
            return width, height, math.nan
        return min(width, w), min(height, h), math.nan

    def _crop(self, w: int, h: int) -> tuple[int, int, float]:
        width, height = self._uncropped
        ratio = max(width / w, height / h)
        if ratio > 1 and not self._settings.enlarge:
            return w, h, 1.0
        if width * h >= height * w:
            return width, self._round(width * h / w), ratio
        return self._round(height * w / h), height, ratio

    def ratio(self, source_width: int, source_height: int) -> float:
        """Return the scale from which both sides are rounded, or NaN if each has its own."""
        return self._fit(source_width, source_height)[2]

    def place(self, source_width: int, source_height: int) -> Placement:
        """Place an upright source on the whole canvas.

        By default, 1920 x 1080 becomes 640 x 360 at (0, 140).
        """
        fit, (canvas_width, canvas_height) = self._fit, self._canvas
        width, height, ratio = fit(source_width, source_height)
        across, down = width / source_width, height / source_height
        if self._keeps_ratio:
            across, down = max(ratio, across / _WIDEST_WINDOW), max(ratio, down / _WIDEST_WINDOW)
        if self._is_centred:
            left, top = (canvas_width - width) // 2, (canvas_height - height) // 2
        else:
            left, top = self._offset(canvas_width - width), self._offset(canvas_height - height)
        return Placement(source_width, source_height, left, top, width, height, across, down)

    def share_a_canvas(self, placements: Sequence[Placement]) -> Size:
        """Move the pictures to the smallest canvas that `stride` allows, and return its size."""
        stride, (width, height) = self._settings.stride, self._canvas
        if stride and placements:
            width = min(width, -(-max(at.width for at in placements) // stride) * stride)
            height = min(height, -(-max(at.height for at in placements) // stride) * stride)
            for at in placements:
                at.left, at.top = self._offset(width - at.width), self._offset(height - at.height)
        return width, height


def shift_scale_size(
    placements: Sequence[Placement],
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int32]]:
    """Return the outputs `shift`, `scale` and `source_size` of N placements, each [N, 2]."""
    values: list[float] = []
    for at in placements:
        values += at.left, at.top, at.scale_x, at.scale_y, at.source_width, at.source_height
    packed = struct.pack("ffffii" * len(placements), *values)
    # The strides pick each of the three pairs from the 24 bytes of a placement.
    table: NDArray[np.float32] = np.ndarray(
        (3, len(placements), 2), np.float32, packed, 0, (8, 24, 4)
    ).copy()
    return table[0], table[1], table[2].view(np.int32)


def _coordinates(values: ArrayLike, name: str, *counts: int) -> NDArray[np.float64]:
    """Return `values` as an array whose last dimension is one of `counts`."""
    array = np.asarray(values, np.float64)
    if array.shape == (0,):
        array = array.reshape(0, counts[0])
    if not array.ndim or array.shape[-1] not in counts:
        shapes = " or ".join(f"[..., {count}]" for count in counts)
        raise ValueError(f"{name} must have shape {shapes}, not {list(array.shape)}")
    return array


def points_to_source(
    xy: ArrayLike, shift_xy: ArrayLike, scale_xy: ArrayLike, size_wh: ArrayLike, clip: bool = True
) -> NDArray[np.float32]:
    """Map canvas points [..., 2] to source pixels. The arguments broadcast.

    Key points may be [..., 3], and their third column, a confidence, is returned as it is. With
    `clip`, a point outside the source moves to its edge.
    """
    points = _coordinates(xy, "xy", 2, 3)
    source = (points[..., :2] - np.asarray(shift_xy)) / np.asarray(scale_xy)
    if clip:
        source = np.minimum(np.maximum(source, 0), size_wh)
    mapped = np.empty((*source.shape[:-1], points.shape[-1]), np.float32)
    mapped[..., :2], mapped[..., 2:] = source, points[..., 2:]
    return mapped


def unwarped(xy: ArrayLike, matrix: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the points [..., 2 or 3] that affine matrices [..., 2, 3] map to `xy`."""
    points = _coordinates(xy, "xy", 2, 3).copy()
    moved = points[..., :2] - matrix[..., 2]
    points[..., :2] = (np.linalg.inv(matrix[..., :2]) @ moved[..., None])[..., 0]
    return points


def corners_of(xyxy: ArrayLike) -> NDArray[np.float64]:
    """Return the four corners [..., 4, 2] of boxes [..., 4]."""
    return _coordinates(xyxy, "xyxy", 4)[..., [[0, 1], [2, 1], [2, 3], [0, 3]]]


def boxes_to_source(
    xyxy: ArrayLike, shift_xy: ArrayLike, scale_xy: ArrayLike, size_wh: ArrayLike
) -> NDArray[np.float32]:
    """Map canvas boxes [..., 4] to source pixels, as `points_to_source` maps their corners."""
    boxes = _coordinates(xyxy, "xyxy", 4)
    corners = boxes.reshape(*boxes.shape[:-1], 2, 2)
    return points_to_source(corners, shift_xy, scale_xy, size_wh).reshape(boxes.shape)
