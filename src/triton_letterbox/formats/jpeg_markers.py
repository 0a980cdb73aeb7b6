"""Finding a JPEG's markers and segments, through scan data or stray bytes."""

import re
import struct
from collections.abc import Iterator

import numpy as np

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.limits import MAX_PARTS, too_many

SOI, EOI, SOS, DNL, DRI = 0xFFD8, 0xFFD9, 0xFFDA, 0xFFDC, 0xFFDD
APP0, APP1, APP2, APP14 = 0xFFE0, 0xFFE1, 0xFFE2, 0xFFEE
DHP, SOF55, SOF57 = 0xFFDE, 0xFFF7, 0xFFF9  # a hierarchy of frames, and JPEG-LS's two frames
FRAMES = {*range(0xFFC0, 0xFFD0), DHP, SOF55, SOF57} - {0xFFC4, 0xFFC8, 0xFFCC}
PROGRESSIVE = {0xFFC2, 0xFFCA}
_WITH_LENGTH = {*range(0xFFC0, 0xFFD0), *range(0xFFDA, 0xFFFF)}
UNREAD = frozenset(_WITH_LENGTH - FRAMES - {SOS, DRI, APP1, APP2, APP14})
STEPS = range(MAX_PARTS)

_SEGMENT = struct.Struct(">HH").unpack_from
_NO_MORE = 0, 0, 0
_SIGNATURE = re.compile(rb"\xff\xd8\xff[\xc0\xc4\xdb\xe0-\xe2\xee\xfe]")

# Any marker but a restart; FF 00 is a data byte, and FF FF is fill.
_MARKER = re.compile(rb"\xff[\x01-\xcf\xd8-\xfe]").search
_SHORT = 1 << 20  # up to this many bytes, the regex alone is quickest and never slow
_NEAR, _STEP = 1 << 10, 1 << 15
_USUAL_FF = _STEP // 32  # coded data has one in about 256 bytes


def next_marker(data: memoryview, at: int, length: int) -> int:
    """Return the offset of the first marker at or after `at`, or `length` if there is none."""
    near = length if length - at <= _SHORT else at + _NEAR
    if found := _MARKER(data, at, near):
        return found.start()
    for start in range(near - 1, length - 1, _STEP):
        end = min(start + _STEP + 1, length)
        block = np.frombuffer(data[start:end], np.uint8)
        is_ff = block[:-1] == 0xFF
        if np.count_nonzero(is_ff) <= _USUAL_FF:
            if found := _MARKER(data, start, end):
                return found.start()
        else:  # the pattern is slow at each FF, and a file can be made of them
            code = block[1:]
            is_marker = is_ff & (code != 0) & (code != 0xFF) & (code & 0xF8 != 0xD0)
            if is_marker[first := int(is_marker.argmax())]:
                return start + first
    return length


def next_segment(
    data: memoryview,
    previous: int,
    at: int,
    length: int,
    steps: Iterator[int],
    unread: frozenset[int] = UNREAD,
) -> tuple[int, int, int]:
    """Return the marker, payload start and payload end of the next segment not in `unread`.

    The search starts at byte `at`, where the segment that started at byte `previous` ends. Scan
    data and stray bytes are skipped. The marker is 0 if no whole segment is left. `steps` limits
    the work, and is a bare iterator because a call for each segment would slow every photograph.
    """
    for _ in steps:
        try:
            marker, size = _SEGMENT(data, at)
        except struct.error:
            marker = 0
        if marker in unread:
            previous = at
            at += 2 + size
            continue
        if marker in _WITH_LENGTH:
            end = at + 2 + size
            return (marker, at + 4, end) if end <= length >= at + 4 else _NO_MORE
        found = next_marker(data, at, length)
        if found == length:
            return _NO_MORE
        if found > at and marker != 0xFFFF:  # stray bytes, and not only fill
            check_not_cut(data, previous, at)
        previous = at = found
        marker = 0xFF00 | data[at + 1]
        if marker == EOI:
            return marker, at + 2, at + 2
        if marker == SOI:
            raise second_jpeg(at)
        if at + 4 > length:
            return _NO_MORE
        if marker not in _WITH_LENGTH:  # a reserved code, which is only more stray bytes
            at += 2
    raise too_many("JPEG", "segments", MAX_PARTS)


def check_not_cut(data: memoryview, start: int, end: int) -> None:
    """Raise ImageError if a segment that stray bytes follow has swallowed the start of a JPEG.

    The file was then cut in that segment, and the rest is another's. A thumbnail has its own end.
    """
    found = _SIGNATURE.search(data, start, end + 3)
    if found and b"\xff\xd9" not in bytes(data[found.end() : end]):
        raise second_jpeg(found.start())


def second_jpeg(at: int) -> ImageError:
    """Return the error for a JPEG that another interrupts at byte `at`."""
    return ImageError("corrupt", f"a second JPEG starts at byte {at}, inside the first")


def segments(
    data: memoryview, at: int, length: int, unread: frozenset[int] = UNREAD
) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, payload start and payload end of each segment from byte `at` to EOI.

    Segments whose marker is in `unread` are skipped.
    """
    marker, start, steps = 0, at, iter(STEPS)
    while marker != EOI:
        marker, start, at = next_segment(data, start, at, length, steps, unread)
        if not marker:
            return
        yield marker, start, at


def frame_of(data: memoryview) -> tuple[int, int]:
    """Return the frame header's marker, and the byte offset of its payload."""
    return next((marker, at) for marker, at, _ in segments(data, 2, len(data)) if marker in FRAMES)
