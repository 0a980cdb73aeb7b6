"""Reading a JPEG's segments up to its first scan (ITU-T T.81).

Finding where the scans end takes a pass over the file, so the decoders do that.
"""

import itertools
import re
import struct
from typing import Literal

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import Header, cut_short
from triton_letterbox.formats.ifd import exif_orientation
from triton_letterbox.formats.jpeg_markers import (
    APP0,
    APP1,
    APP2,
    APP14,
    DHP,
    DRI,
    EOI,
    FRAMES,
    PROGRESSIVE,
    SOF55,
    SOF57,
    SOS,
    STEPS,
    UNREAD,
    next_segment,
    segments,
)
from triton_letterbox.formats.jpeg_scans import lines_from_dnl
from triton_letterbox.formats.limits import check_samples, check_size

END_MARKER = b"\xff\xd9"

_SEQUENTIAL = {0xFFC0, 0xFFC1}
_PROGRESSIVE_HUFFMAN = 0xFFC2
_HUFFMAN_DCT = {*_SEQUENTIAL, _PROGRESSIVE_HUFFMAN}
_UNSUPPORTED = {
    0xFFCB: "lossless JPEG with arithmetic coding",
    SOF57: "JPEG-LS with the extensions of its part 2",
} | dict.fromkeys((DHP, 0xFFC5, 0xFFC6, 0xFFC7, 0xFFCD, 0xFFCE, 0xFFCF), "hierarchical JPEG")
# Sampling factors of grey, 4:4:4, 4:2:2, 4:2:0 and 4:4:0. NVIDIA's JPEG engines garble grey files
# that give other factors.
_ORDINARY_SAMPLING = {
    b"\x11": (0, 0),
    b"\x11\x11\x11": (1, 1),
    b"\x21\x11\x11": (2, 1),
    b"\x22\x11\x11": (2, 2),
    b"\x12\x11\x11": (1, 2),
}
_NARROWEST_ORDINARY = 5  # narrower chroma planes have not been compared on the JPEG engines
# Maps sampling factors to the MCU shape that a `Scan` holds. It covers the five kinds above, with
# any factors of 1 and 2 that give them. A lone component has an MCU of one block, whatever its
# factors.
_SCAN_SAMPLING = {bytes([x << 4 | y]): (1, 1, 0, 0) for x in range(1, 5) for y in range(1, 5)} | {
    bytes([x << 4 | y, *[across << 4 | down] * 2]): (x, y, across, down)
    for x, y, across, down in itertools.product((1, 2), repeat=4)
    if across <= x and down <= y and x * y + 2 * across * down <= 10
}
LONGEST_SIDE = 65500  # libjpeg's limit
_LONGEST_SCAN = 1 << 28  # so that a bit's position fits 32 bits
_R = ord("R")

# The tag of an MPF index that gives the offset of its entries, in either byte order.
_MP_ENTRY_TAG = re.compile(rb"\xb0\x02\0\x07....(....)|\x02\xb0\x07\0....(....)", re.S).search
_MP_DIRECTORY_BYTES = 128  # it has at most five tags
_SECOND_OFFSET = 16 + 8  # an entry has 16 bytes, and its picture's offset is the third word

_FRAME = struct.Struct(">BHHB").unpack_from


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    """Return the header of a JPEG. Raises ImageError if that is damaged, cut or too large."""
    process = orientation = interval_mcus = next_picture = 0
    transform = None
    steps = iter(STEPS)
    marker, start, end = next_segment(data, 2, 2, length, steps)
    while marker != SOS:
        if marker in FRAMES:
            if marker in _UNSUPPORTED:
                raise ImageError("unsupported", _UNSUPPORTED[marker])
            frame = start + 6
            if process or end - frame < 3 or end - frame != 3 * data[start + 5]:
                raise ImageError("corrupt", f"bad JPEG frame header at byte {start - 4}")
            process, components = marker, data[frame:end].tobytes()
            precision, height, width, count = _FRAME(data, start)
            if not 0 < (pixels := width * height) <= max_pixels and (height or not width):
                check_size("JPEG", width, height, max_pixels)
        elif marker == APP1 and not orientation and data[start : start + 6] == b"Exif\0\0":
            orientation = exif_orientation(data[start:end])
        elif marker == APP2 and data[start : start + 4] == b"MPF\0":
            next_picture = _second_picture(data, start + 4, end)
        elif marker == APP14 and end - start >= 12 and data[start : start + 5] == b"Adobe":
            transform = data[start + 11]
        elif marker == DRI and end - start == 2:
            interval_mcus = data[start] << 8 | data[start + 1]
        elif marker in (0, EOI):
            raise cut_short("JPEG", length, "the first scan")
        marker, start, end = next_segment(data, start, end, length, steps)
    if not process:
        raise ImageError("corrupt", "the JPEG has a scan before any frame header")
    if not (has_height := height > 0):
        if not (height := lines_from_dnl(data, end, length)):
            raise ImageError("corrupt", "the JPEG gives a height of 0, and has no DNL marker")
        check_size("JPEG", width, height, max_pixels)
        pixels = width * height
    if (length - end) * 8 <= pixels >> 6 and process in _HUFFMAN_DCT:
        raise cut_short("JPEG", length, "the last block")  # a block takes at least one bit

    single_scan = process in _SEQUENTIAL and end - start == 4 + 2 * count
    if length < len(data) and data[length - 2 : length] != END_MARKER:
        length += 1  # a scan without an end marker may end in a zero
    chroma = scan = progressive = None
    scratch = 0
    factors = components[1::3]
    fits = has_height and width <= LONGEST_SIDE >= height and length <= _LONGEST_SCAN
    if precision == 8 and fits and (sampling := _SCAN_SAMPLING.get(factors)):
        named_rgb = components[0] == _R and components[::3] == b"RGB"
        is_usual = count == 1 or (not named_rgb and (transform is None or transform == 1))
        is_rgb = not (is_usual or transform or _has_jfif(data, end))
        if single_scan:
            scan = frame, end, sampling, interval_mcus, is_rgb
            if is_usual and width >= _NARROWEST_ORDINARY:
                chroma = _ORDINARY_SAMPLING.get(factors)
        elif process == _PROGRESSIVE_HUFFMAN:
            progressive = frame, end, sampling, interval_mcus, is_rgb
    if scan is None:
        check_samples("JPEG", count, precision)
        if process == SOF55:
            scratch = pixels * count * -(-precision // 8)
        elif process in PROGRESSIVE or end - start != 4 + 2 * count:
            scratch = _coefficient_bytes(width, height, factors)
    turn, ordinary = orientation or 1, chroma is not None
    # Passing the rest by keyword would slow every photograph.
    header = Header("JPEG", width, height, turn, length, ordinary, count, precision, scratch)
    header.chroma, header.scan, header.progressive = chroma, scan, progressive
    header.next_picture = next_picture
    return header


def _second_picture(data: memoryview, start: int, end: int) -> int:
    """Return where the MPF index from byte `start` to `end` puts its second picture, or 0.

    MPO files and pictures with a gain map have that index (CIPA DC-007).
    """
    if not (tag := _MP_ENTRY_TAG(data, start, min(end, start + _MP_DIRECTORY_BYTES))):
        return 0
    order: Literal["big", "little"] = "big" if tag[1] else "little"
    at = start + int.from_bytes(tag[1] or tag[2], order) + _SECOND_OFFSET
    return start + int.from_bytes(data[at : at + 4], order)


def _coefficient_bytes(width: int, height: int, factors: bytes) -> int:
    """Return the bytes that libjpeg keeps for a JPEG with several scans.

    It keeps 64 coefficients of 2 bytes for every block.
    """
    across, down = [factor >> 4 for factor in factors], [factor & 15 for factor in factors]
    if 0 in across + down:
        raise ImageError("corrupt", "the JPEG gives a sampling factor of 0")
    mcus = -(-width // (8 * max(across))) * -(-height // (8 * max(down)))
    return 128 * mcus * sum(x * y for x, y in zip(across, down, strict=True))


def _has_jfif(data: memoryview, length: int) -> bool:
    """Return whether the file has a JFIF segment.

    To libjpeg that means YCbCr, whatever an Adobe segment or the components' names say.
    """
    return any(
        marker == APP0 and end - start >= 14 and data[start : start + 5] == b"JFIF\0"
        for marker, start, end in segments(data, 2, length, UNREAD - {APP0})
    )
