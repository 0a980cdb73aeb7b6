"""The search for a JPEG's next marker, through scan data or stray bytes."""

import re

import numpy as np

# Any marker but a restart; FF 00 is a data byte, and FF FF is fill.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]").search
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
            is_marker = is_ff & (code >= 0xC0) & (code != 0xFF) & (code & 0xF8 != 0xD0)
            if is_marker[first := int(is_marker.argmax())]:
                return start + first
    return length
