"""Reading a WebP's size from its first RIFF chunk, and its orientation from the EXIF chunk."""

import struct

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import Header, cut_short
from triton_letterbox.formats.ifd import exif_orientation
from triton_letterbox.formats.limits import Steps, check_size, max_data_parts


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    """Return the header of a WebP. Raises ImageError if it is damaged, cut short or too large."""
    riff_size, kind = struct.unpack_from("<4xI4x4s", data)
    if kind == b"VP8 ":
        alpha = 0
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    elif kind == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        alpha = bits >> 28 & 1
    elif kind == b"VP8X":
        flags, *sides = struct.unpack_from("B3x3s3s", data, 20)
        alpha = flags >> 4 & 1
        width, height = (int.from_bytes(side, "little") + 1 for side in sides)
    else:
        raise ImageError("corrupt", f"the WebP starts with an unknown chunk, {kind!r}")
    check_size("WebP", width, height, max_pixels)
    # Lossless data is decoded whole at 4 bytes a pixel, and a lossy picture's alpha adds its plane.
    scratch = 0 if kind == b"VP8 " else 5 * width * height
    end = 8 + riff_size
    if end > len(data):
        raise cut_short("WebP", length, f"the {end} bytes that its header gives")
    orientation, at = 1, 12
    steps = Steps("WebP", "chunks", max_data_parts(length))
    while at + 8 <= end:
        steps.take()
        kind, size = struct.unpack_from("<4sI", data, at)
        if at >= length:
            raise cut_short("WebP", length, "its last chunk")
        if kind == b"EXIF":
            orientation = exif_orientation(data[at + 8 : at + 8 + size])
            break
        at += 8 + size + size % 2
    return Header("WebP", width, height, orientation, end, False, 3 + alpha, scratch=scratch)
