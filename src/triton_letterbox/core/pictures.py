"""Decoded pixels on their way from a decoder to a renderer."""

import mmap
from typing import Any, Literal, NamedTuple, NewType

import numpy as np
from numpy.typing import NDArray

_OWN_PAGES_BYTES = 256 << 10


def new_pixels(width: int, height: int) -> NDArray[np.uint8]:
    """Return room [height, width, 3] for a whole picture. Raises MemoryError.

    A large one gets pages of its own, which go back to the system with it. In a server the heap
    keeps freed memory, and pictures of ever different sizes would go on enlarging it.
    """
    if (size := 3 * width * height) < _OWN_PAGES_BYTES:
        return np.empty((height, width, 3), np.uint8)
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot map {size:,} bytes: {error}") from None
    return np.frombuffer(pages, np.uint8).reshape(height, width, 3)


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
