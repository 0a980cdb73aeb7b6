"""Decoded pixels on their way from a decoder to a renderer."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.geometry import Placement


class HostPicture(NamedTuple):
    """Upright and resized RGB pixels [height, width, 3], and their corner on the canvas."""

    left: int
    top: int
    pixels: NDArray[np.uint8]


# A JPEG's planes, one after another, with the picture at the top left of each:
# - the pixels per chroma sample across and down, which are 0 for grey, with only the first plane;
# - the pitch and the rows of Y, and then of Cb or Cr;
# - whether they are R, G and B instead.
Planes = tuple[int, int, int, int, int, int, bool]
PACKED_RGB: Planes = (0, 0, 0, 0, 0, 0, False)


@dataclass(slots=True)
class DevicePicture:
    """Pixels in GPU memory, at the stored size and orientation."""

    row: int  # of the batch
    placement: Placement
    address: int
    width: int
    height: int
    orientation: int
    planes: Planes = PACKED_RGB
