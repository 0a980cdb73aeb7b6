"""Decoded pixels on their way from a decoder to a renderer."""

from typing import NamedTuple, NewType

import numpy as np
from numpy.typing import NDArray


class HostPicture(NamedTuple):
    """Upright RGB pixels [height, width, 3] in host memory.

    If `is_resized`, the decoder has already resized them for the picture's only view, and they are
    the part of it that is on the canvas. Otherwise they are the whole picture.
    """

    pixels: NDArray[np.uint8]
    is_resized: bool = False


# The packed description of pixels in GPU memory. The functions in gpu/pictures.py make one.
DevicePicture = NewType("DevicePicture", bytes)

Picture = HostPicture | DevicePicture
