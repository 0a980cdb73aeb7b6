"""Reading a PNG's small chunks, and finding where its pixels are and where its chunks end."""

import struct
import zlib
from array import array
from collections.abc import Iterator

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import Header, PngChunks, cut_short
from triton_letterbox.formats.ifd import exif_orientation
from triton_letterbox.formats.limits import check_samples, check_size, max_data_parts, too_many

SIGNATURE = b"\x89PNG\r\n\x1a\n"

GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6  # the colour types
CHANNELS = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGBA: 4}
CHUNK_FRAMING = 12  # a chunk's bytes besides its data

_DEPTHS = {GREY: (1, 2, 4, 8, 16), PALETTE: (1, 2, 4, 8)}  # the other types have 8 or 16 bits
_DESCRIPTIONS = (b"IHDR", b"PLTE", b"tRNS")  # in the order that the standard asks for
_LONG = 1000  # bytes, which is more than any of those may have
_CHUNK_HEAD = struct.Struct(">I4s").unpack_from
_NO_TYPE = bytes(4)
_CGBI_BYTES = 16
_IHDR = struct.Struct(">4x4sIIBB")


def is_cgbi(data: memoryview) -> bool:
    """Return whether this is Apple's variant of PNG, which has a CgBI chunk before IHDR."""
    return data[12:16] == b"CgBI"


def chunks(data: memoryview) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, start and end of each whole chunk, up to IEND.

    The range includes the chunk's length field and checksum.
    """
    at, kind, length = len(SIGNATURE), b"", len(data)
    while at + CHUNK_FRAMING <= length and kind != b"IEND":
        size, kind = _CHUNK_HEAD(data, at)
        end = at + CHUNK_FRAMING + size
        if end > length or kind == _NO_TYPE:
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
    channels = CHANNELS.get(colour, 0)
    check_samples("PNG", channels, bits)
    orientation, end, starts, descriptions = _walk(data, length)
    scratch = 2 * end * is_cgbi(data)  # for its conversion to a standard PNG
    found = _describe(data, starts, descriptions)
    return Header("PNG", width, height, orientation, end, False, channels, bits, scratch, png=found)


def _walk(data: memoryview, length: int) -> tuple[int, int, "array[int]", list[memoryview]]:
    """Return the orientation, the byte offset at which the last whole chunk ends, and two lists.

    The first is `PngChunks.starts`, or is empty if the chunks are out of order. The second has the
    first few whole chunks that describe the pixels.
    """
    orientation = last_end = pixels_end = 0
    starts = array("Q")
    descriptions: list[memoryview] = []
    is_in_order, is_ended, exif = True, False, None
    limit = max_data_parts(length)
    for count, (kind, start, end) in enumerate(chunks(data)):
        if count == limit:
            raise too_many("PNG", "chunks", limit)
        if kind == b"IDAT":
            if start != pixels_end and starts:
                is_in_order = False
            starts.append(start)
            pixels_end = end
        elif kind == b"IEND":
            is_ended = True
        elif kind == b"eXIf" and exif is None:
            exif = data[start:end]
            orientation = exif_orientation(exif[8:-4])
        elif starts and (kind == b"IHDR" or not kind.isalpha()):  # what follows the file
            break
        elif kind in _DESCRIPTIONS and len(descriptions) <= len(_DESCRIPTIONS):
            is_in_order &= not starts
            descriptions.append(data[start:end])
        last_end = end
    if not is_ended:
        cut_kind = data[last_end + 4 : last_end + 8]
        if not starts or cut_kind == b"IDAT":
            raise cut_short("PNG", length, "the end of its pixels")
        if cut_kind == b"eXIf" or (exif and not _is_intact(exif)):
            raise cut_short("PNG", length, "the end of its eXIf chunk")
    starts.append(pixels_end)
    return orientation or 1, last_end, starts if is_in_order else array("Q"), descriptions


def _is_intact(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]).to_bytes(4, "big") == chunk[-4:]


def _describe(data: memoryview, starts: "array[int]", descriptions: list[memoryview]) -> PngChunks:
    """Collect what the chunks say. Libraries differ on a file that breaks the standard's rules."""
    if is_cgbi(data):
        return PngChunks(starts, b"", b"", "cgbi")
    found = {bytes(chunk[4:8]): bytes(chunk[8:-4]) for chunk in descriptions if len(chunk) < _LONG}
    if (
        len(starts) < 2
        or len(found) < len(descriptions)
        or [*found] != [kind for kind in _DESCRIPTIONS if kind in found]
        or not all(map(_is_intact, descriptions))
        or not _is_standard(found)
    ):
        return PngChunks(starts, b"", b"", "chunks")
    _, colour, _, _, is_interlaced = found[b"IHDR"][8:]
    # With other colour types, a palette is only a suggestion.
    palette = found[b"PLTE"] if colour == PALETTE else b""
    transparency = found.get(b"tRNS", b"") if colour not in (GREY_ALPHA, RGBA) else b""
    return PngChunks(starts, palette, transparency, "interlaced" if is_interlaced else "")


def _is_standard(found: dict[bytes, bytes]) -> bool:
    """Return whether the data of IHDR, and of any PLTE and tRNS, are valid and suit each other."""
    if len(ihdr := found.get(b"IHDR", b"")) != 13 or any(ihdr[10:12]) or b"" in found.values():
        return False
    bits, colour = ihdr[8:10]
    entries, spare = divmod(len(found.get(b"PLTE", b"")), 3)
    transparency = len(found.get(b"tRNS", b""))
    if bits not in _DEPTHS.get(colour, (8, 16)) or spare or entries > 256:
        return False
    if colour == PALETTE:
        return entries > 0 and transparency <= min(entries, 1 << bits)
    if colour in (GREY, GREY_ALPHA) and entries:
        return False
    return colour in (GREY_ALPHA, RGBA) or transparency in (0, 2 * CHANNELS[colour])
