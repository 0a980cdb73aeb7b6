"""Reading a PNG's IHDR and eXIf chunks, and finding where its chunks end."""

import struct
import zlib
from collections.abc import Iterator

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import Header, cut_short
from triton_letterbox.formats.ifd import exif_orientation
from triton_letterbox.formats.limits import check_samples, check_size, max_data_parts, too_many

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_CGBI_BYTES = 16
_IHDR = struct.Struct(">4x4sIIBB")


def is_cgbi(data: memoryview) -> bool:
    """Return whether this is Apple's variant of PNG, which has a CgBI chunk before IHDR."""
    return data[12:16] == b"CgBI"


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
    """Return the header of a PNG. Raises ImageError if it is damaged, cut short or too large.

    A file may lack IEND. Whether it has all its pixels is then for the decoder to find.
    """
    first = len(SIGNATURE) + _CGBI_BYTES * is_cgbi(data)
    if length < first + 22:
        raise cut_short("PNG", length, "the end of its header")
    kind, width, height, bits, colour = _IHDR.unpack_from(data, first)
    if data[: len(SIGNATURE)] != SIGNATURE or kind != b"IHDR":
        raise ImageError("corrupt", "the PNG does not start with its signature and IHDR chunk")
    check_size("PNG", width, height, max_pixels)
    channels = _CHANNELS.get(colour, 0)
    check_samples("PNG", channels, bits)
    orientation, end = _walk(data, length)
    scratch = 2 * end * is_cgbi(data)  # for its conversion to a standard PNG
    return Header("PNG", width, height, orientation, end, False, channels, bits, scratch)


def _walk(data: memoryview, length: int) -> tuple[int, int]:
    """Return the orientation, and the byte offset at which the PNG's last whole chunk ends."""
    orientation = last_end = 0
    has_pixels, exif = False, None
    limit = max_data_parts(length)
    for count, (kind, start, end) in enumerate(chunks(data)):
        if count == limit:
            raise too_many("PNG", "chunks", limit)
        if kind == b"IDAT":
            has_pixels = True
        elif kind == b"IEND":
            return orientation or 1, end
        elif kind == b"eXIf" and exif is None:
            exif = data[start:end]
            orientation = exif_orientation(exif[8:-4])
        elif has_pixels and (kind == b"IHDR" or not kind.isalpha()):  # what follows the file
            break
        last_end = end
    cut_kind = data[last_end + 4 : last_end + 8]
    if not has_pixels or cut_kind == b"IDAT":
        raise cut_short("PNG", length, "the end of its pixels")
    if cut_kind == b"eXIf" or (exif and zlib.crc32(exif[4:-4]).to_bytes(4, "big") != exif[-4:]):
        raise cut_short("PNG", length, "the end of its eXIf chunk")
    return orientation or 1, last_end
