"""Rendering with NumPy: the reference for the kernel."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.pictures import HostPicture
from triton_letterbox.presets import DTYPES, PRESETS
from triton_letterbox.render import Canvases, new_arrays
from triton_letterbox.settings import Settings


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
