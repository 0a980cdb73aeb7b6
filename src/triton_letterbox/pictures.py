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
    """Pixels in GPU memory, at the stored size and orientation.

    Without `chroma` they are tightly packed RGB. With it they are a JPEG's Y, Cb and Cr planes,
    each `height` rows of `width` bytes, and a subsampled plane fills only its top-left part.
    A `chroma` of (0, 0) is a grey JPEG, which has only the first plane.
    """

    placement: Placement
    address: int
    width: int
    height: int
    orientation: int
    chroma: tuple[int, int] | None = None  # pixels per chroma sample, across and down


Picture = HostPicture | DevicePicture
