"""Reading a PNG's IHDR and eXIf chunks, and checking that its chunks reach IEND."""

import struct
from collections.abc import Iterator

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import Header, cut_short
from triton_letterbox.formats.ifd import exif_orientation
from triton_letterbox.formats.limits import check_samples, check_size, max_data_parts, too_many

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type


def chunks(data: memoryview) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, start and end of each whole chunk, up to IEND.

    The range includes the chunk's length field and checksum.
    """
    at, kind = len(SIGNATURE), b""
    while at + 12 <= len(data) and kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, at)
        end = at + 12 + size
        if end > len(data) or kind == bytes(4):
            return
        yield kind, at, end
        at = end


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    """Return the header of a PNG. Raises ImageError if it is damaged, cut short or too large."""
    if length < 30:
        raise cut_short("PNG", length, "the end of its header")
    signature, kind, width, height, bits, colour = struct.unpack_from(">8s4x4sIIBB", data)
    if signature != SIGNATURE or kind != b"IHDR":
        raise ImageError("corrupt", "the PNG does not start with its signature and IHDR chunk")
    check_size("PNG", width, height, max_pixels)
    channels = _CHANNELS.get(colour, 0)
    check_samples("PNG", channels, bits)
    orientation = 0
    limit = max_data_parts(length)
    for count, (kind, start, end) in enumerate(chunks(data)):
        if count == limit:
            raise too_many("PNG", "chunks", limit)
        if kind == b"eXIf" and not orientation:
            orientation = exif_orientation(data[start + 8 : end - 4])
        elif kind == b"IEND":
            return Header("PNG", width, height, orientation or 1, end, False, channels, bits)
    raise cut_short("PNG", length, "the IEND chunk")
