"""The boxes that JPEG 2000 and HEIF files are made of (ISO/IEC 14496-12)."""

import struct
from collections.abc import Iterator

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.limits import Steps


def boxes(data: memoryview, at: int, end: int, steps: Steps) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, payload start and payload end of each box from byte `at` to `end`.

    The last box may claim to reach past `end`.
    """
    while at + 8 <= end:
        steps.take()
        size, kind = struct.unpack_from(">I4s", data, at)
        start = at + 8
        if size == 1:
            (size,), start = struct.unpack_from(">Q", data, start), start + 8
        box_end = at + size if size else len(data)
        if box_end < start:
            raise ImageError("corrupt", f"bad {steps.name} box at byte {at}")
        yield kind, start, box_end
        at = box_end


def children(payload: memoryview, steps: Steps) -> Iterator[tuple[bytes, memoryview]]:
    """Yield the type and payload of each box inside another box's payload."""
    for kind, start, end in boxes(payload, 0, len(payload), steps):
        if end > len(payload) or not kind[3]:
            raise ImageError("corrupt", f"bad {steps.name} box {kind!r}")
        yield kind, payload[start:end]


class Fields:
    """A cursor that reads big-endian fields in turn. Raises struct.error past the end."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self.at = 0

    def take(self, size: int) -> memoryview:
        """Return the next `size` bytes."""
        self.at += size
        if self.at > len(self._data):
            raise struct.error("a field lies outside its box")
        return self._data[self.at - size : self.at]

    def number(self, size: int) -> int:
        """Return the next `size` bytes as an unsigned integer."""
        return int.from_bytes(self.take(size), "big")

    def version_and_flags(self) -> tuple[int, int]:
        """Return the version and the flags with which a full box starts."""
        return self.number(1), self.number(3)

    def rest(self) -> memoryview:
        """Return the unread bytes, without moving the cursor."""
        return self._data[self.at :]
