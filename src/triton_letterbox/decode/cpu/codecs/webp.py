"""Decoding a still WebP, or the first frame of an animated one."""

import numpy as np
from PIL import WebPImagePlugin

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.pictures import StoredPicture
from triton_letterbox.decode.cpu.codecs import libwebp, pillow
from triton_letterbox.decode.cpu.codecs.raster import Raster, plain
from triton_letterbox.formats import Header


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Return the picture as RGB, or `with_alpha` as RGBA if it has transparency."""
    if not libwebp.is_available():
        image = pillow.open_as(WebPImagePlugin.WebPImageFile, data, header)
        return pillow.raster_of(image, with_alpha)
    frame = _first_frame(data, header)
    # What the first frame of an animation leaves uncovered is transparent black.
    is_covered = (frame.width, frame.height) == (header.width, header.height)
    shape = header.height, header.width, 4 if with_alpha and frame.has_alpha else 3
    samples = np.empty(shape, np.uint8) if is_covered else np.zeros(shape, np.uint8)
    libwebp.decode_into(frame, samples[frame.top :, frame.left :][: frame.height, : frame.width])
    return plain(samples)


def planes(data: memoryview, header: Header, with_alpha: bool, room: int) -> StoredPicture | None:
    """Return the planes that a lossy WebP stores, which are half the size of its RGB pixels.

    Returns None if they take over `room` bytes, or if the picture is not made of them alone.
    """
    width, height = header.width, header.height
    chroma_shape = (height + 1) // 2, (width + 1) // 2
    size = width * height + 2 * chroma_shape[0] * chroma_shape[1]
    if size > room or not libwebp.is_available():
        return None
    frame = _first_frame(data, header)
    if not frame.is_lossy_still or (with_alpha and frame.has_alpha):
        return None
    samples = np.empty(size, np.uint8)
    luma, chroma = samples[: width * height], samples[width * height :]
    libwebp.decode_into(frame, luma.reshape(height, width), *chroma.reshape(2, *chroma_shape))
    return StoredPicture(samples, "webp", width, height, header.orientation)


def _first_frame(data: memoryview, header: Header) -> libwebp.Frame:
    frame = libwebp.first_frame(data)
    # The limits were checked against our reading of the header, so libwebp's must agree.
    if (frame.canvas_width, frame.canvas_height) != (header.width, header.height):
        raise ImageError("corrupt", "the WebP gives two different sizes")
    return frame
