"""The one definition of where a picture lands on the canvas, and its inverse."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Placement(NamedTuple):
    """An upright source, and the rectangle of the canvas that it is resized into."""

    source_width: int
    source_height: int
    left: int
    top: int
    width: int
    height: int


def place(
    source_width: int, source_height: int, canvas_width: int, canvas_height: int
) -> Placement:
    """Fit and centre as Ultralytics does: ties to even, odd padding at the right and bottom.

    1920 x 1080 on a 640 x 640 canvas becomes 640 x 360 at (0, 140).
    """
    ratio = min(canvas_width / source_width, canvas_height / source_height)
    width = round(source_width * ratio) or 1
    height = round(source_height * ratio) or 1
    left, top = (canvas_width - width) // 2, (canvas_height - height) // 2
    return Placement(source_width, source_height, left, top, width, height)


def shift_scale_size(
    placements: list[Placement | None],
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int32]]:
    """The outputs `shift`, `scale` and `source_size`, each [N, 2]. None is a failed slot."""
    rows = [
        (p.left, p.top, p.width / p.source_width, p.height / p.source_height, *p[:2])
        if p
        else (0, 0, 1, 1, 0, 0)
        for p in placements
    ]
    table = np.array(rows, np.float64).reshape(-1, 3, 2)
    shift, scale, size = table[:, 0], table[:, 1], table[:, 2]
    return shift.astype(np.float32), scale.astype(np.float32), size.astype(np.int32)


def boxes_to_source(
    xyxy: ArrayLike, shift_xy: ArrayLike, scale_xy: ArrayLike, size_wh: ArrayLike
) -> NDArray[np.float32]:
    """Canvas boxes [..., 4] in source pixels, clipped to the source."""
    boxes = np.asarray(xyxy, np.float64)
    if boxes.shape == (0,):
        boxes = boxes.reshape(0, 4)
    if boxes.shape[-1:] != (4,):
        raise ValueError(f"xyxy must have shape [..., 4], not {list(boxes.shape)}")
    source = (boxes - np.tile(shift_xy, 2)) / np.tile(scale_xy, 2)
    return np.asarray(source.clip(0, np.tile(size_wh, 2)), np.float32)
