"""The header of a frame, which is an image that arrives already decoded."""

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.frames import DecodedFrame
from triton_letterbox.formats.header import Header
from triton_letterbox.formats.limits import check_size

FORMAT = "frame"


def read(frame: DecodedFrame | ImageError, max_pixels: int) -> Header:
    """Return a frame's header. Raises ImageError if it is too large, or has an error already."""
    if isinstance(frame, ImageError):
        raise ImageError(frame.code, frame.message)
    height, width, _ = frame.shape
    check_size(FORMAT, width, height, max_pixels)
    return Header(FORMAT, width, height, 1, 0, False, is_frame=True)
