"""Decoding the first frame of a GIF with Pillow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import GifImagePlugin

from triton_letterbox.decode.cpu.codecs.pillow import open_as
from triton_letterbox.decode.cpu.codecs.raster import Banded, Raster, plain
from triton_letterbox.formats import Header

_GLOBAL_PALETTE_AT = 13


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Return the first frame as RGBA, at its place on the GIF's logical screen."""
    image = open_as(GifImagePlugin.GifImageFile, data, header)
    left, top, right, bottom = image.tile[0].extents
    colours = np.zeros((256, 4), np.uint8)
    if image.mode == "L":  # Pillow drops a palette that is a ramp of greys
        colours[:, :3] = np.arange(256)[:, None]
    else:
        palette = np.reshape(image.getpalette(), (-1, 3))
        colours[: len(palette), :3] = palette
    colours[:, 3] = 255 * (np.arange(256) != image.info.get("transparency"))
    uncovered = (*_screen_colour(data), 0)

    def band(rows: slice) -> NDArray[Any]:
        indices = np.asarray(image.crop((0, rows.start, image.width, rows.stop)))
        pixels = colours.take(indices, axis=0)
        pixels[:, :left] = pixels[:, right:] = uncovered
        pixels[: max(top - rows.start, 0)] = pixels[max(bottom - rows.start, 0) :] = uncovered
        return pixels

    return plain(Banded((image.height, image.width, 4), band))


def _screen_colour(data: memoryview) -> bytes:
    """Return the RGB background that the file names, or black.

    Pillow would use the first colour.
    """
    flags, index = data[10:12]
    if not flags & 0x80 or index >= 2 << (flags & 7):
        return bytes(3)
    return bytes(data[_GLOBAL_PALETTE_AT + 3 * index :][:3])
