"""Rendering with OpenCV and NumPy: the reference for the kernel."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.geometry import Placement
from triton_letterbox.pictures import HostPicture
from triton_letterbox.presets import DTYPES, PRESETS
from triton_letterbox.render import Canvases, new_arrays
from triton_letterbox.settings import Settings

# cv2.flip's code for each EXIF orientation, applied after 5 to 8 have been transposed.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def resize(pixels: NDArray[Any], orientation: int, placement: Placement) -> HostPicture:
    """Turn RGB pixels upright, then resize. The other order would round differently."""
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    if orientation in _FLIPS:
        pixels = cv2.flip(pixels, _FLIPS[orientation])
    pixels = cv2.resize(pixels, (placement.width, placement.height), interpolation=cv2.INTER_LINEAR)
    return HostPicture(placement, np.asarray(pixels, np.uint8))


class CpuRenderer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        preset = PRESETS[settings.preset]
        self._fill = preset.fill
        self._levels = preset.levels(DTYPES[settings.dtype])

    @cached_property
    def _blank(self) -> NDArray[np.uint8]:
        return np.full((self._settings.height, self._settings.width, 3), self._fill, np.uint8)

    def allocate(self, count: int, images: bool, preview: bool) -> Canvases:
        return Canvases(*new_arrays(np.empty, self._settings, count, images, preview))

    def render(self, pictures: Mapping[int, HostPicture | None], canvases: Canvases) -> None:
        for row, picture in pictures.items():
            canvas = self._blank.copy()
            if picture is not None:
                at = picture.placement
                canvas[at.top : at.top + at.height, at.left : at.left + at.width] = picture.pixels
            if canvases.preview is not None:
                canvases.preview[row] = canvas
            if canvases.images is not None:
                for channel, plane in enumerate(canvases.images[row]):
                    self._levels[channel].take(canvas[..., channel], out=plane, mode="clip")
