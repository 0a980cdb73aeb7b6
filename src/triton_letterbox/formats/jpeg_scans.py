"""Following a JPEG's scans, to find whether all are there and where the image ends."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import cut_short
from triton_letterbox.formats.jpeg_markers import (
    APP0,
    DNL,
    DRI,
    EOI,
    FRAMES,
    PROGRESSIVE,
    SOF55,
    SOI,
    SOS,
    STEPS,
    check_not_cut,
    frame_of,
    next_marker,
    second_jpeg,
    segments,
)
from triton_letterbox.formats.limits import MAX_PARTS, too_many

# Each scan costs a pass over the picture, however few bytes it has.
MAX_SCANS = 500  # as TurboJPEG's optional limit
MAX_SCANNED_PIXELS = 24 * 250_000_000  # libjpeg and mozjpeg write up to 18 scans

_ALL_COEFFICIENTS = (1 << 64) - 1
_TABLES = {0xFFC4, 0xFFCC, 0xFFDB, DRI}
_NOT_FILL = re.compile(rb"[^\xff]").search
_METADATA = {*range(APP0, APP0 + 16), 0xFFFE, DNL}
_USUAL = {SOS, EOI, *_TABLES}


class Scans(NamedTuple):
    """What the scan headers of a JPEG say. Whether the coded data is all there is not known.

    Attributes:
        start, end: the byte offsets of the last scan's coded data. It ends at the next marker,
            so without an end marker it may include the start of whatever follows the image.
        length: how many of the file's bytes a decoder needs.
        is_ended: an end marker follows the last scan, with only whole segments between them.
        is_complete: every coefficient has its scans.
        scanned_pixels: the number of scans times the picture's pixels.
    """

    start: int
    end: int
    length: int
    is_ended: bool
    is_complete: bool
    scanned_pixels: int


def scans_of(data: memoryview) -> Scans:
    """Return the scans of a JPEG whose header has been accepted, and which is not JPEG-LS.

    It takes a pass over them, so it belongs in a worker. Raises ImageError if a scan is missing or
    malformed, or if decoding them would take too long.
    """
    process, ids, pixels = 0, b"", 0
    for marker, start, end in segments(data, 2, len(data)):
        if marker in FRAMES:
            height, width = struct.unpack_from(">xHH", data, start)
            process, ids, pixels = marker, bytes(data[start + 6 : end : 3]), width * height
        elif marker == SOS:
            return _follow_scans(data, (start, end), process, ids, pixels)
    raise cut_short("JPEG", len(data), "the first scan")


def _follow_scans(
    data: memoryview, first: tuple[int, int], process: int, ids: bytes, pixels: int
) -> Scans:
    """Walk the scans from the one whose header's payload lies at `first`.

    `process` is the frame's marker, and `ids` names its components.
    """
    finished = dict.fromkeys(ids, 0)  # per component, a bit for each coefficient that is complete
    marker, (start, end) = SOS, first
    count, steps, length = 0, iter(STEPS), len(data)
    while marker == SOS:
        if (count := count + 1) > MAX_SCANS:
            raise too_many("JPEG", "scans", MAX_SCANS)
        if count > 1 and count * pixels > MAX_SCANNED_PIXELS:
            raise ImageError(
                "too_large",
                f"the JPEG has {count} or more scans of {pixels:,} pixels, "
                f"and the limit on scans times pixels is {MAX_SCANNED_PIXELS:,}",
            )
        if not _is_scan_header(scan_header := data[start:end].tobytes()):
            raise ImageError("corrupt", f"bad JPEG scan header at byte {start - 4}")
        _note_coefficients(scan_header, process, finished)
        is_complete = min(finished.values()) == _ALL_COEFFICIENTS
        coded = end, next_marker(data, end, length)
        marker, start, end, is_adjoining = _after_scan(data, coded[1], length, steps, is_complete)
        if is_complete and marker == SOS:
            may_follow = is_adjoining and (count > 1 or process in PROGRESSIVE)
            marker = SOS if may_follow and _is_scan_header(data[start:end]) else 0
    is_ended = marker == EOI and is_adjoining
    # An encoder may end a progressive file early on purpose, but then it writes the marker.
    if not is_complete and not (is_ended and process in PROGRESSIVE):
        raise cut_short("JPEG", length - (data[-1] == 0), "the last scan")  # that may be padding
    if marker != EOI:
        end = min(coded[1] + 2, length)  # with the marker that stops the data
    return Scans(*coded, end, is_ended, is_complete, count * pixels)


def why_not_ended(data: memoryview) -> ImageError | None:
    """Return why a JPEG's scans do not lead to its own end marker, or None if they do.

    This is the error for a file that no decoder will look into.
    """
    try:
        if frame_of(data)[0] == SOF55:
            is_ended, length = data[-2:] == b"\xff\xd9", len(data)
        else:
            scans = scans_of(data)
            is_ended, length = scans.is_ended, scans.length
    except ImageError as error:
        return ImageError(error.code, error.message)  # a traceback would keep the file
    return None if is_ended else cut_short("JPEG", length, "the end marker")


def needed_bytes(data: memoryview) -> int:
    """Return the length of a JPEG without its trailer. Raises ImageError as `scans_of` does."""
    return len(data) if frame_of(data)[0] == SOF55 else scans_of(data).length


def truncated(data: memoryview) -> ImageError:
    """Return the error for coded data that ends too soon. A final zero may be padding."""
    return cut_short("JPEG", len(data) - (data[-1] == 0), "the last block")


def lines_from_dnl(data: memoryview, at: int, length: int) -> int:
    """Return the height in the DNL segment after the scan data at byte `at`, or else 0."""
    at = next_marker(data, at, length)
    is_dnl = data[at : at + 4] == struct.pack(">HH", DNL, 4) and at + 6 <= len(data)
    return int.from_bytes(data[at + 4 : at + 6], "big") if is_dnl else 0


def _is_scan_header(payload: bytes | memoryview) -> bool:
    return 6 <= len(payload) <= 12 and len(payload) == 4 + 2 * payload[0]


def _note_coefficients(scan_header: bytes, process: int, finished: dict[int, int]) -> None:
    first, last, approximation = scan_header[-3:]
    band = _ALL_COEFFICIENTS
    if process in PROGRESSIVE:
        band &= 0 if approximation & 15 else (2 << last) - (1 << first)
    for component in scan_header[1:-3:2]:
        if component in finished:
            finished[component] |= band


def _after_scan(
    data: memoryview, at: int, length: int, steps: Iterator[int], is_complete: bool
) -> tuple[int, int, int, bool]:
    """Return the SOS or EOI that the segments from byte `at` lead to, or a marker of 0.

    It comes with its payload's start and end, and with whether no stray bytes lay on the way. Once
    the picture `is_complete`, markers that cannot be its own belong to what follows it.
    """
    is_adjoining, has_tables, start = True, False, at
    for _ in steps:
        found = at
        if at + 2 > length or data[at] << 8 | data[at + 1] not in _USUAL:  # it saves a search
            if (found := next_marker(data, at, length)) == length:
                break
            if _NOT_FILL(data, at, found):
                is_adjoining = False
                if not is_complete:
                    check_not_cut(data, start, at)
        marker, start = 0xFF00 | data[found + 1], found + 4
        at = found + 2 + (data[found + 2] << 8 | data[found + 3] if start <= length else 0)
        if marker == EOI:  # tables that no scan uses are a sign of false markers
            return marker, found + 2, found + 2, is_adjoining and not (has_tables and is_complete)
        if marker == SOI and not is_complete:
            raise second_jpeg(found)
        if not at <= length >= start:
            break
        if marker == SOS:
            return marker, start, at, is_adjoining
        if marker in _TABLES:
            has_tables = True
        elif marker not in _METADATA:
            break
    else:
        raise too_many("JPEG", "segments", MAX_PARTS)
    return 0, 0, 0, False
