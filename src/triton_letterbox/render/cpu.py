"""Rendering with NumPy: the reference for the kernels."""

from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import colours
from triton_letterbox.core.geometry import Size
from triton_letterbox.core.pictures import HostPicture
from triton_letterbox.core.settings import Settings
from triton_letterbox.render.outputs import Canvases, new_arrays, rows_in


class CpuRenderer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._levels, self._channels = colours.levels(settings), colours.channels(settings)

    @cached_property
    def _blank(self) -> NDArray[np.uint8]:
        settings = self._settings
        return np.full((settings.height, settings.width, 3), settings.fill, np.uint8)

    def allocate(self, count: int, kinds: Collection[str], size: Size) -> Canvases:
        return Canvases(*new_arrays(np.empty, self._settings, count, kinds, size))

    def render(self, pictures: Mapping[int, HostPicture | None], canvases: Canvases) -> None:
        frames, arrays = canvases.frames, canvases.by_kind()
        for row, picture in pictures.items():
            blank = (
                self._blank[: frames[row].height, : frames[row].width] if frames else self._blank
            )
            canvas = blank.copy()
            if picture is not None:
                left, top, pixels = picture
                canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
            for kind, array in arrays.items():
                (target,) = rows_in(array, kind, slice(row, row + 1), frames)
                if kind == "images":
                    ordered = canvas[..., self._channels]
                    for channel, plane in enumerate(target):
                        self._levels[channel].take(ordered[..., channel], out=plane, mode="clip")
                else:
                    target[:] = canvas[..., ::-1] if kind == "bgr" else canvas
