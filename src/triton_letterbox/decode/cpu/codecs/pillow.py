"""Helpers for the codecs that use Pillow."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs.raster import Banded, Raster, plain
from triton_letterbox.formats import Header

Image.MAX_IMAGE_PIXELS = None  # `max_pixels` has been checked instead

_MODES = {"1", "L", "LA", "P", "PA", "RGB", "RGBA", "RGBX", "CMYK", "LAB"}


def open_as(reader: Any, data: memoryview, header: Header) -> Any:
    """Open the file with the Pillow class `reader`, and return the image, not yet decoded.

    Naming the class keeps every other plug-in from seeing the bytes.
    """
    try:
        image = reader(io.BytesIO(data))
    except SyntaxError as error:
        raise NotImplementedError(error) from None
    # The limits were checked against our reading of the header, so Pillow's must agree.
    if header.crop is None and sorted(image.size) != sorted((header.width, header.height)):
        raise ImageError("corrupt", f"the {header.format} gives two different sizes")
    return image


def raster_of(
    image: Image.Image, with_alpha: bool, box: tuple[int, int, int, int] | None = None
) -> Raster:
    """Decode a Pillow image to RGB, or `with_alpha` to RGBA if it has transparency.

    `box` is the left, top, width and height of the part to keep.
    """
    if image.mode not in _MODES:  # Pillow's conversion would clip deep samples
        raise NotImplementedError(f"samples of the type {image.mode}")
    image.load()
    left, top, width, height = box or (0, 0, *image.size)
    if left + width > image.width or top + height > image.height:
        raise ImageError("corrupt", f"the {image.format}'s crop is not a part of its picture")
    mode = "RGBA" if with_alpha and image.has_transparency_data else "RGB"

    def band(rows: slice) -> NDArray[Any]:
        part = image.crop((left, top + rows.start, left + width, top + rows.stop))
        return np.asarray(part if part.mode == mode else part.convert(mode))

    return plain(Banded((height, width, len(mode)), band))
