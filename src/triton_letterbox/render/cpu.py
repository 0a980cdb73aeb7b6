"""Rendering with NumPy, which is also the reference for the kernels."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import colours, resizing, warping
from triton_letterbox.core.geometry import Size
from triton_letterbox.core.pictures import HostPicture, Picture
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.views import View, Warp
from triton_letterbox.render.interface import Pictures
from triton_letterbox.render.outputs import OutputBuffers, new_arrays


def on_canvas(
    picture: Picture | None, view: View | Warp, settings: Settings
) -> tuple[int, int, NDArray[Any]] | None:
    """Return a view of a picture in host memory as it appears on the canvas, or None for padding.

    That is its left and top on the canvas, and its RGB pixels [height, width, 3] as
    `resizing.resize` gives them.
    """
    if picture is None:
        return None
    assert isinstance(picture, HostPicture)
    if isinstance(view, Warp):
        if not view.inverse:
            return None
        canvas_wh = settings.width, settings.height
        return 0, 0, warping.warp(picture.pixels, view.inverse, canvas_wh, settings.fill)
    pixels, at = picture.pixels, view.placement
    if not at.width:
        return None
    if not picture.is_resized:
        rectangle = pixels[view.source_top :, view.source_left :][
            : at.source_height, : at.source_width
        ]
        pixels = np.ascontiguousarray(resizing.resize(rectangle, 1, at, settings))
    return max(at.left, 0), max(at.top, 0), pixels


class CpuRenderer:
    """Renders pictures in host memory into NumPy arrays, and has finished when it returns."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._levels, self._channels = colours.levels(settings), colours.channels(settings)
        self._divisor, self._mean, self._std = colours.normalisation(settings)

    @cached_property
    def _blank(self) -> NDArray[np.uint8]:
        settings = self._settings
        return np.full((settings.height, settings.width, 3), settings.fill, np.uint8)

    def allocate(self, count: int, kinds: Collection[str], size: Size) -> OutputBuffers:
        """Return new outputs of these kinds, with `count` rows on a canvas of `size`."""
        arrays = new_arrays(np.empty, self._settings, count, kinds, size)
        return OutputBuffers(*arrays, layout=self._settings.layout)

    def render(
        self, decoded: Pictures, views: Sequence[View | Warp], outputs: OutputBuffers
    ) -> None:
        for view in views:
            canvas = self._blank
            if outputs.frames:
                canvas = canvas[: outputs.frames[view.row].height, : outputs.frames[view.row].width]
            floats = None
            if shown := on_canvas(decoded.pictures.get(view.image), view, self._settings):
                left, top, pixels = shown
                place = np.s_[top : top + pixels.shape[0], left : left + pixels.shape[1]]
                if pixels.dtype != np.uint8:
                    floats, pixels = pixels, np.rint(pixels * np.float32(self._divisor))
                canvas = canvas.copy()
                canvas[place] = pixels
            self._write(canvas, outputs, view.row)
            if floats is not None and outputs.images is not None and outputs.images.itemsize > 1:
                self._write_floats(floats, self._planes(outputs, view.row)[:, place[0], place[1]])

    def _planes(self, outputs: OutputBuffers, row: int) -> Any:
        """Return a view [3, H, W] of one row of the tensor, whatever its layout."""
        (tensor,) = outputs.rows("images", row)
        return colours.channels_last(self._settings, tensor).transpose(2, 0, 1)

    def _write(self, canvas: NDArray[np.uint8], outputs: OutputBuffers, row: int) -> None:
        for kind in outputs.by_kind():
            if kind == "images":
                ordered = canvas[..., self._channels]
                for channel, plane in enumerate(self._planes(outputs, row)):
                    self._levels[channel].take(ordered[..., channel], out=plane, mode="clip")
            else:
                outputs.rows(kind, row)[0] = canvas[..., ::-1] if kind == "bgr" else canvas

    def _write_floats(self, pixels: NDArray[np.float32], planes: NDArray[Any]) -> None:
        """Normalise pixels that were not rounded to bytes, and so are in no table of levels."""
        ordered = pixels[..., self._channels]
        for channel, plane in enumerate(planes):
            plane[:] = (ordered[..., channel] - self._mean[channel]) / self._std[channel]

    def wait(self) -> None:
        pass
