"""Decoded pixels on their way from a decoder to a renderer."""

from typing import Any, Literal, NamedTuple, NewType

import numpy as np
from numpy.typing import NDArray


class HostPicture(NamedTuple):
    """Upright RGB pixels [height, width, 3] in host memory.

    If `is_resized`, the decoder has already resized them for the picture's only view, and they are
    the part of it that is on the canvas. Otherwise they are the whole picture. They are bytes,
    unless `filter=float_linear` has resized them.
    """

    pixels: NDArray[Any]
    is_resized: bool = False


class StoredPicture(NamedTuple):
    """A whole picture in host memory that the GPU has yet to convert, turn upright and resize.

    It has one view, and no more bytes than the canvas has in RGB.

    Attributes:
        samples: its bytes, in one dimension.
        layout: "rgb" is packed, and "grey" is one plane. "webp" is the Y, U and V planes of a lossy
            WebP, one after another, with U and V at half the size, rounded up.
        width, height: its size before EXIF's `orientation` is applied.
    """

    samples: NDArray[np.uint8]
    layout: Literal["rgb", "grey", "webp"]
    width: int
    height: int
    orientation: int


# The packed description of pixels in GPU memory. The functions in gpu/pictures.py make one.
DevicePicture = NewType("DevicePicture", bytes)

Picture = HostPicture | StoredPicture | DevicePicture
