"""Decoded pixels on their way from a decoder to a renderer."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.geometry import Placement


class HostPicture(NamedTuple):
    """RGB pixels [height, width, 3] that are upright and already of their placement's size."""

    placement: Placement
    pixels: NDArray[np.uint8]


class DevicePicture(NamedTuple):
    """Tightly packed RGB pixels in GPU memory, at the stored size and orientation."""

    placement: Placement
    address: int
    width: int
    height: int
    orientation: int


Picture = HostPicture | DevicePicture
