"""PNG: the IHDR and eXIf chunks, and whether the chunks reach the end of the picture."""

import struct
from collections.abc import Iterator

from triton_letterbox.errors import ImageError
from triton_letterbox.headers.header import Header, check_size, cut_short
from triton_letterbox.headers.ifd import exif_orientation

SIGNATURE = b"\x89PNG\r\n\x1a\n"


def chunks(data: memoryview) -> Iterator[tuple[bytes, int, int]]:
    """Type, start and end of each whole chunk, with its length and checksum, up to IEND."""
    at, kind = len(SIGNATURE), b""
    while at + 12 <= len(data) and kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, at)
        end = at + 12 + size
        if end > len(data) or kind == bytes(4):
            return
        yield kind, at, end
        at = end


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    if length < 25:
        raise cut_short("PNG", length, "the end of its header")
    signature, kind, width, height = struct.unpack_from(">8s4x4sII", data)
    if signature != SIGNATURE or kind != b"IHDR":
        raise ImageError("corrupt", "the PNG does not start with its signature and IHDR chunk")
    check_size("PNG", width, height, max_pixels)
    orientation = 0
    for kind, start, end in chunks(data):
        if kind == b"eXIf" and not orientation:
            orientation = exif_orientation(data[start + 8 : end - 4])
        elif kind == b"IEND":
            return Header("PNG", width, height, orientation or 1, end, ordinary=False)
    raise cut_short("PNG", length, "the IEND chunk")
