"""Rendering with NumPy: the reference for the kernel."""

from collections.abc import Sequence

import numpy as np

from triton_letterbox.pictures import HostPicture, Picture
from triton_letterbox.presets import DTYPES, PRESETS
from triton_letterbox.render import Canvases, new_arrays
from triton_letterbox.settings import Settings


class CpuRenderer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        preset = PRESETS[settings.preset]
        self._blank = np.full((settings.height, settings.width, 3), preset.fill, np.uint8)
        self._levels = preset.levels(DTYPES[settings.dtype])

    def allocate(self, count: int, images: bool, preview: bool) -> Canvases:
        return Canvases(*new_arrays(np.empty, self._settings, count, images, preview))

    def render(self, pictures: Sequence[Picture | None], canvases: Canvases) -> None:
        for row, picture in enumerate(pictures):
            canvas = self._blank.copy()
            if picture is not None:
                assert isinstance(picture, HostPicture)
                at = picture.placement
                canvas[at.top : at.top + at.height, at.left : at.left + at.width] = picture.pixels
            if canvases.preview is not None:
                canvases.preview[row] = canvas
            if canvases.images is not None:
                for channel, plane in enumerate(canvases.images[row]):
                    self._levels[channel].take(canvas[..., channel], out=plane, mode="clip")

    def close(self) -> None:
        """Nothing is held."""
