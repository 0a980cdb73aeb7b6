"""Edited copies of a JPEG, with which libjpeg reveals whether the coded data is complete."""

import re
import struct
from collections.abc import Iterator

import numpy as np

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs.buffers import joined
from triton_letterbox.formats.jpeg import END_MARKER, LONGEST_SIDE
from triton_letterbox.formats.jpeg_markers import APP0, EOI, FRAMES, SOS, frame_of, segments

_DQT, _FIRST_ARITHMETIC = 0xFFDB, 0xFFC9
_VISIBLE_QUANTISER = 4  # a step of it moves some pixel by half a level
_RESTART = re.compile(rb"\xff(?<!\xff\xff)\xff*[\xd0-\xd7]")
_NOISE = bytes((89 + 151 * n) % 255 for n in range(1020))  # it has no FF, and so no marker
_SHORT_NOISE = _NOISE[:8]
_NOISE_BYTES = 1 << 22  # half for the ends of scans, and half for restart intervals

Pieces = Iterator[bytes | memoryview]


def ended(data: memoryview) -> memoryview:
    """Return the file, with an end marker appended if it has none."""
    return data if data[-2:] == END_MARKER else joined((data, END_MARKER), len(data) + 2)


def _parts(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield (marker, whole segment) for each segment, and (0, coded data) for each scan.

    Stray bytes are left out.
    """
    scan = None
    for marker, start, end in segments(data, 2, len(data), frozenset()):
        start -= 2 if marker == EOI else 4
        if scan is not None:
            yield 0, data[scan:start]
        if marker != EOI:
            yield marker, data[start:end]
        scan = end if marker == SOS else None
    if scan is not None:
        yield 0, data[scan:]


def is_arithmetic(data: memoryview) -> bool:
    """Return whether the JPEG uses arithmetic coding instead of Huffman coding."""
    return frame_of(data)[0] >= _FIRST_ARITHMETIC


def with_size(data: memoryview, frame: int, width: int, height: int) -> memoryview:
    """Return the file with this size in the frame header, whose payload is at byte `frame`."""
    fields = struct.pack(">HH", height, width)
    if data[frame + 1 : frame + 5] == fields:
        return data
    return joined((data[: frame + 1], fields, data[frame + 5 :]), len(data))


def magnified(data: memoryview, frame: int, width: int, height: int) -> memoryview:
    """Return a copy whose picture shows any change of an AC coefficient in its last block.

    Its size is rounded up to whole blocks, and its finest AC quantisers are made coarser.
    """
    copy = joined((data,), len(data))
    sides = (min(side + -side % 8, LONGEST_SIDE) for side in (height, width))
    struct.pack_into(">HH", copy, frame + 1, *sides)
    for marker, start, end in segments(data, 2, len(data), frozenset()):
        while marker == _DQT and start + 65 <= end and copy[start] < 16:  # a table of bytes
            quantisers = np.frombuffer(copy, np.uint8, 63, start + 2)
            np.maximum(quantisers, _VISIBLE_QUANTISER, out=quantisers)
            start += 65
    return copy


def tidied(data: memoryview) -> memoryview:
    """Return a copy with the same coded data, without stray bytes or metadata, labelled 8-bit.

    Its pixels are of no use, but precision does not change how the codes are read.
    """

    def pieces() -> Pieces:
        yield data[:2]
        for marker, part in _parts(data):
            if marker in FRAMES:
                yield from (part[:4], b"\x08", part[5:])
            elif marker < APP0:
                yield part
        yield END_MARKER

    return joined(pieces(), len(data) + 2)


def with_noise(data: memoryview) -> memoryview:
    """Return a copy with noise before the markers that end its scans and restart intervals.

    The noise changes the picture only where the Huffman data had run out.
    """

    def pieces() -> Pieces:
        yield data[:2]
        intervals = iter(range(_NOISE_BYTES // 2 // len(_SHORT_NOISE)))
        is_huffman = not is_arithmetic(data)  # that decoder reads past the end of whole data too
        for marker, part in _parts(data):
            yield from _noisy_scan(part, intervals) if is_huffman and not marker else (part,)
        yield END_MARKER

    return joined(pieces(), len(data) + _NOISE_BYTES)


def _noisy_scan(scan: memoryview, intervals: Iterator[int]) -> Pieces:
    at = number = 0
    for restart in _RESTART.finditer(scan):
        if scan[restart.end() - 1] != 0xD0 + number:
            raise ImageError("corrupt", "the JPEG has a restart marker out of sequence")
        number = (number + 1) % 8
        if next(intervals, None) is not None:
            yield from (scan[at : restart.start()], _SHORT_NOISE)
            at = restart.start()
    # One more interval, in case the cut fell exactly between two.
    yield from (without_fill(scan[at:]), _NOISE, bytes((0xFF, 0xD0 + number)), _NOISE)


def false_restart(data: memoryview, start: int, end: int) -> int:
    """Return the offset of the first restart marker out of sequence in a scan, or else `end`."""
    for number, restart in enumerate(_RESTART.finditer(data, start, end)):
        if data[restart.end() - 1] != 0xD0 + number % 8:
            return restart.start()
    return end


def with_noise_beyond(data: memoryview) -> memoryview:
    """Return a copy with two zeros and then noise at its end.

    Complete arithmetic-coded data may leave off two final zeros, so the noise comes after them.
    """
    pieces = without_fill(data), bytes(2), _NOISE, END_MARKER
    return joined(pieces, sum(map(len, pieces)))


def without_fill(data: memoryview) -> memoryview:
    """Return `data` without the FF bytes at its end, which may stand before any marker."""
    end = len(data)
    while end and data[end - 1] == 0xFF:
        end -= 1
    return data[:end]
