"""Finding where a JPEG ends among other bytes, from its markers alone (ITU-T T.81, annex B)."""

import re
import sys
from typing import NamedTuple

import numpy as np

from letterbox_client.datasets.stream import Header

_SOI, _EOI, _SOS, _APP0, _APP1, _APP2 = 0xD8, 0xD9, 0xDA, 0xE0, 0xE1, 0xE2
_FRAME_HEADERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_START = re.compile(rb"\xff\xd8\xff[\xc0-\xcf\xdb\xdd\xe0-\xef\xf7\xfe\xff]")
# This is any marker but a restart. In scan data, FF 00 is a data byte and FF FF is fill.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
# This is the entry NumberOfImages of the Multi-Picture Format, in both byte orders.
_MPF_COUNT = re.compile(rb"\xb0\x01\0\x04\0\0\0\x01(....)|\x01\xb0\x04\0\x01\0\0\0(....)", re.S)
_XMP_OF_A_CONTAINER = re.compile(rb"Container:Directory|:MotionPhoto|:MicroVideo")
_OPENING_BYTES = 24  # This reaches past a JFIF segment, to the marker behind it.
_START_MARKER = np.frombuffer(b"\xff\xd8", "<u2")[0]
_LONG = 1 << 13  # From this many bytes on, NumPy searches faster than a regex.
_STEP = 1 << 18

HEADER = Header(4, lambda head: _START.match(head) is not None, _START)


class Picture(NamedTuple):
    """One JPEG within a longer run of bytes.

    Attributes:
        end: the offset behind its end marker, or else that of the next JPEG or of the data's end.
        is_closed: whether it has an end marker.
        samples: width times height times components, or 0 if it has no frame header.
        companions: how many of the JPEGs that follow belong to it, as its header says.
    """

    end: int
    is_closed: bool
    samples: int
    companions: int


def _companions(marker: int, payload: bytes) -> int:
    """Return how many further JPEGs a segment announces."""
    if marker == _APP2 and payload.startswith(b"MPF\0") and (entry := _MPF_COUNT.search(payload)):
        count = int.from_bytes(entry[1] or entry[2][::-1], "big")
        return max(count - 1, 0)
    if marker == _APP1 and payload.startswith(b"http:") and _XMP_OF_A_CONTAINER.search(payload):
        return sys.maxsize
    return 0


def _start_within(data: bytes, picture: int, segment: int, end: int) -> int | None:
    """Return the offset of a JPEG that starts inside a segment which was cut short, or None."""
    marker = data[segment + 1]
    ends_well = marker == _SOS or _MARKER.match(data, end)
    if marker < _APP0 and not ends_well:
        found = _START.search(data, segment + 2, end + HEADER.size)
        return found.start() if found else None
    if marker >= _APP0 and data[end - 2 : end + 2] == data[picture : picture + HEADER.size]:
        return end - 2  # The marker that follows the segment is the other JPEG's second.
    # To be no thumbnail and no accident of a table's values, it must start as this JPEG does.
    opening = data[picture : picture + _OPENING_BYTES]
    if marker >= _APP0 and not ends_well:
        opening = opening[: segment + 2 - picture]
    elif marker >= _APP0 and segment + 4 > picture + _OPENING_BYTES:
        return None
    at = data.find(opening, segment + 2, end + len(opening) - 1)
    return at if at >= 0 else None


def picture_at(data: bytes, start: int) -> Picture:
    """Return the JPEG that starts at byte `start`. Segments are skipped, with any thumbnail."""
    at, samples, companions = start + 2, 0, 0
    while found := _MARKER.search(data, at):
        at, marker = found.start(), data[found.start() + 1]
        if marker == _EOI:
            return Picture(at + 2, True, samples, companions)
        if marker == _SOI:
            return Picture(at, False, samples, companions)
        end = at + 2 + max(int.from_bytes(data[at + 2 : at + 4], "big"), 2)
        if marker in _FRAME_HEADERS and not samples and len(fields := data[at + 5 : at + 10]) == 5:
            height, width = int.from_bytes(fields[:2], "big"), int.from_bytes(fields[2:4], "big")
            samples = max(height, 1) * width * fields[4]
        elif marker in (_APP1, _APP2):
            companions = max(companions, _companions(marker, data[at + 4 : end]))
        if other := _start_within(data, start, at, end):
            return Picture(other, False, samples, companions)
        at = end
    return Picture(len(data), False, samples, companions)


def may_hold_several(data: bytes) -> bool:
    """Return whether `data` is a JPEG with the start marker of another behind its metadata.

    Every JPEG that is read passes through here, so this is much quicker than `picture_at`.
    """
    if not HEADER.fits(data):
        return False
    at, size = 2, len(data)
    while at + 4 <= size and data[at] == 0xFF and _APP0 <= data[at + 1] < 0xFF:
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    if size - at < _LONG:
        return _START.search(data, at) is not None
    for start in range(at, size - 2, _STEP):
        for first in start, start + 1:
            pairs = np.frombuffer(data, "<u2", min(_STEP, size - first) // 2, first)
            if b"\1" in (pairs == _START_MARKER).tobytes():  # NumPy would give up the GIL again.
                return True
    return False
