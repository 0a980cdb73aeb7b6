"""Reading the size of a GIF's screen and first frame, and checking that it has its trailer."""

import struct

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import Header, cut_short
from triton_letterbox.formats.limits import check_size, max_data_parts, too_many

_EXTENSION, _FRAME, _TRAILER = b"!,;"


def _palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 0x80 else 0


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    """Return the header of a GIF. Its size covers both the screen and the first frame."""
    width, height, flags = struct.unpack_from("<6xHHB", data)
    if width and height:
        check_size("GIF", width, height, max_pixels)
    at = 13 + _palette_bytes(flags)
    has_frame = in_block = False
    limit = max_data_parts(length, part_bytes=200)  # a sub-block has at most 255
    for _ in range(limit):
        # Zeros after a cut close the open block just as its own terminator would. So only the
        # trailer shows that a frame is whole.
        if at >= length:
            raise cut_short("GIF", length, "the trailer")
        byte = data[at]
        at += 1
        if in_block:
            at += byte
            in_block = byte != 0
        elif byte == _EXTENSION:
            at, in_block = at + 1, True
        elif byte == _FRAME:
            left, top, across, down, flags = struct.unpack_from("<4HB", data, at)
            at, in_block = at + 10 + _palette_bytes(flags), True
            if not has_frame and at <= length:
                check_size("GIF", across, down, max_pixels)
                width, height = max(width, left + across), max(height, top + down)  # as in Pillow
                check_size("GIF", width, height, max_pixels)
                has_frame = True
        elif byte == _TRAILER:
            if not has_frame:
                raise ImageError("corrupt", "the GIF has no frame")
            return Header("GIF", width, height, 1, at, ordinary=False, channels=1)
    raise too_many("GIF", "blocks", limit)
