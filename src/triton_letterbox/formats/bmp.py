"""Reading a BMP's size, and checking that all its rows are present."""

import struct

from triton_letterbox.formats.header import Header, cut_short, kept_length
from triton_letterbox.formats.limits import check_size

_OS2_HEADER_BYTES = 12
_UNCOMPRESSED = {0, 3, 6}


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    """Return the header of a BMP. Raises ImageError if it is too large or lacks rows."""
    pixels_at, header_bytes = struct.unpack_from("<II", data, 10)
    if header_bytes == _OS2_HEADER_BYTES:
        width, height, bits = struct.unpack_from("<HH2xH", data, 18)
        compression = pixel_bytes = 0
    else:
        width, height, bits, compression, pixel_bytes = struct.unpack_from("<ii2xHII", data, 18)
    height = abs(height)  # negative when the top row comes first
    check_size("BMP", width, height, max_pixels)
    channels = 1 if bits <= 8 else 4 if bits == 32 else 3
    if compression in _UNCOMPRESSED:  # rows are padded to 4 bytes; some writers spare the last
        pixel_bytes = (width * bits + 31) // 32 * 4 * (height - 1) + (width * bits + 7) // 8
    if pixels_at + pixel_bytes > len(data):
        raise cut_short("BMP", len(data), "the last row")
    end = kept_length(data, max(length, pixels_at + pixel_bytes))
    return Header("BMP", width, height, 1, end, False, channels, min(bits, 8) or 8)
