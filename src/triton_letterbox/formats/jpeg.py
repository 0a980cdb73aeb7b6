"""Reading a JPEG's frame header and EXIF, and checking that it is complete (ITU-T T.81)."""

import itertools
import struct
from collections.abc import Iterator

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import Header, cut_short
from triton_letterbox.formats.ifd import exif_orientation
from triton_letterbox.formats.jpeg_markers import next_marker
from triton_letterbox.formats.limits import MAX_PARTS, check_samples, check_size, too_many

END_MARKER = b"\xff\xd9"

_SOI, _EOI, _SOS, _DRI = 0xFFD8, 0xFFD9, 0xFFDA, 0xFFDD
_APP0, _APP1, _APP14 = 0xFFE0, 0xFFE1, 0xFFEE
_SEQUENTIAL = {0xFFC0, 0xFFC1}
_PROGRESSIVE = {0xFFC2, 0xFFCA}
_HUFFMAN_DCT = {0xFFC0, 0xFFC1, 0xFFC2}
FRAMES = {*range(0xFFC0, 0xFFD0)} - {0xFFC4, 0xFFC8, 0xFFCC}
_WITH_LENGTH = {*range(0xFFC0, 0xFFD0), *range(0xFFDA, 0xFFFF)}
_UNREAD = frozenset(_WITH_LENGTH - FRAMES - {_SOS, _DRI, _APP1, _APP14})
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
_LONGEST_SIDE = 65500  # libjpeg's limit
_LONGEST_SCAN = 1 << 28  # so that a bit's position fits 32 bits
_MAX_SCANS = 500  # each costs a pass over the picture; TurboJPEG's optional limit is the same
_R = ord("R")
_STEPS = range(MAX_PARTS)
_ALL_COEFFICIENTS = (1 << 64) - 1

_SEGMENT = struct.Struct(">HH").unpack_from
_FRAME = struct.Struct(">BHHB").unpack_from
_NO_MORE = 0, 0, 0


def _next_segment(
    data: memoryview, at: int, length: int, steps: Iterator[int], unread: frozenset[int] = _UNREAD
) -> tuple[int, int, int]:
    """Return the marker, payload start and payload end of the next segment not in `unread`.

    Scan data and stray bytes are skipped. The marker is 0 if no whole segment is left. `steps`
    limits the work, and is a bare iterator because a call for each segment would slow every
    photograph.
    """
    for _ in steps:
        try:
            marker, size = _SEGMENT(data, at)
        except struct.error:
            marker = 0
        if marker in unread:
            at += 2 + size
            continue
        if marker in _WITH_LENGTH:
            end = at + 2 + size
            return (marker, at + 4, end) if end <= length >= at + 4 else _NO_MORE
        at = next_marker(data, at, length)
        if at == length:
            return _NO_MORE
        marker = 0xFF00 | data[at + 1]
        if marker == _EOI:
            return marker, at + 2, at + 2
        if marker == _SOI:
            raise ImageError("corrupt", f"a second JPEG starts at byte {at}, inside the first")
        if at + 4 > length:
            return _NO_MORE
    raise too_many("JPEG", "segments", MAX_PARTS)


def segments(
    data: memoryview, at: int, length: int, unread: frozenset[int] = _UNREAD
) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, payload start and payload end of each segment from byte `at` to EOI.

    Segments whose marker is in `unread` are skipped.
    """
    marker, steps = 0, iter(_STEPS)
    while marker != _EOI:
        marker, start, at = _next_segment(data, at, length, steps, unread)
        if not marker:
            return
        yield marker, start, at


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    """Return the header of a JPEG. Raises ImageError if it is damaged, cut short or too large."""
    process = orientation = interval_mcus = 0
    transform = None
    steps = iter(_STEPS)
    marker, start, end = _next_segment(data, 2, length, steps)
    while marker != _SOS:
        if marker in FRAMES:
            frame = start + 6
            if process or end - frame < 3 or end - frame != 3 * data[start + 5]:
                raise ImageError("corrupt", f"bad JPEG frame header at byte {start - 4}")
            process, components = marker, data[frame:end].tobytes()
            precision, height, width, count = _FRAME(data, start)
            if not 0 < (pixels := width * height) <= max_pixels:
                check_size("JPEG", width, height, max_pixels)
        elif marker == _APP1 and not orientation and data[start : start + 6] == b"Exif\0\0":
            orientation = exif_orientation(data[start:end])
        elif marker == _APP14 and end - start >= 12 and data[start : start + 5] == b"Adobe":
            transform = data[start + 11]
        elif marker == _DRI and end - start == 2:
            interval_mcus = data[start] << 8 | data[start + 1]
        elif marker in (0, _EOI):
            raise cut_short("JPEG", length, "the first scan")
        marker, start, end = _next_segment(data, end, length, steps)
    if not process:
        raise ImageError("corrupt", "the JPEG has a scan before any frame header")
    if (length - end) * 8 < pixels >> 6 and process in _HUFFMAN_DCT:
        raise cut_short("JPEG", length, "the last block")  # a block takes at least one bit

    single_scan = process in _SEQUENTIAL and end - start == 4 + 2 * count
    whole = single_scan and data[length - 1] == 0xD9 and data[length - 2] == 0xFF
    if not whole:
        length, whole = _follow_scans(data, start - 4, length, process, components[::3])
    chroma = scan = None
    scratch = 0
    factors = components[1::3]
    fits = width <= _LONGEST_SIDE >= height and length <= _LONGEST_SCAN
    if single_scan and precision == 8 and fits and (sampling := _SCAN_SAMPLING.get(factors)):
        named_rgb = components[0] == _R and components[::3] == b"RGB"
        if count == 1 or (not named_rgb and (transform is None or transform == 1)):
            scan = frame, end, sampling, interval_mcus, False
            if whole and width >= _NARROWEST_ORDINARY:
                chroma = _ORDINARY_SAMPLING.get(factors)
        else:
            scan = frame, end, sampling, interval_mcus, not transform and not _has_jfif(data, end)
    else:
        check_samples("JPEG", count, precision)
        if process in _PROGRESSIVE or end - start != 4 + 2 * count:
            scratch = _coefficient_bytes(width, height, factors)
    turn, ordinary = orientation or 1, chroma is not None
    return Header(
        "JPEG", width, height, turn, length, ordinary, count, precision, scratch, chroma, scan
    )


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
        marker == _APP0 and end - start >= 14 and data[start : start + 5] == b"JFIF\0"
        for marker, start, end in segments(data, 2, length, _UNREAD - {_APP0})
    )


def _follow_scans(
    data: memoryview, at: int, length: int, process: int, ids: bytes
) -> tuple[int, bool]:
    """Walk the scans from byte `at`, and return the image's length and whether it is whole.

    The length is in bytes. A whole image has every coefficient and an end marker.
    """
    finished = dict.fromkeys(ids, 0)  # per component, a bit for each coefficient that is complete
    ended, scans = False, 0
    for marker, start, end in segments(data, at, length):
        if marker == _EOI:
            length, ended = end, True
        elif marker == _SOS:
            if (scans := scans + 1) > _MAX_SCANS:
                raise too_many("JPEG", "scans", _MAX_SCANS)
            if not 6 <= end - start <= 12 or end - start != 4 + 2 * data[start]:
                raise ImageError("corrupt", f"bad JPEG scan header at byte {start - 4}")
            first, last, approximation = data[end - 3 : end]
            band = _ALL_COEFFICIENTS
            if process in _PROGRESSIVE:
                band &= 0 if approximation & 15 else (2 << last) - (1 << first)
            for component in data[start + 1 : end - 3 : 2]:
                if component in finished:
                    finished[component] |= band
    complete = all(bits == _ALL_COEFFICIENTS for bits in finished.values())
    # An encoder may end a progressive file early on purpose, but then it writes the marker.
    if not complete and not (ended and process in _PROGRESSIVE):
        raise cut_short("JPEG", length, "the last scan")
    if ended:
        return length, complete
    return min(length + 1, len(data)), False  # a scan may end in a real zero byte
