"""Reading the size of a binary or text PBM, PGM or PPM, and checking that no sample is missing."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import Header, cut_short
from triton_letterbox.formats.limits import Steps, check_size, too_many

_MAX_HEADER_BYTES = 1 << 18
_STEP = 1 << 16
_TOKEN = re.compile(rb"#[^\r\n]*|[^\s#]+")
_COMMENT = re.compile(rb"#[^\r\n]*")
_SPACE_OR_X = bytes(b" x"[not bytes([byte]).isspace()] for byte in range(256))


class Layout(NamedTuple):
    """The fields of a PNM header."""

    width: int
    height: int
    channels: int
    maxval: int
    is_bitmap: bool
    is_text: bool
    start: int  # the byte offset of the first sample


def layout(data: memoryview, length: int) -> Layout:
    """Parse the header of a PNM that has `length` bytes without its padding."""
    kind = data[1] - ord("0")
    is_bitmap, is_text = kind in (1, 4), kind < 4
    numbers, end = _numbers(data, length, 2 if is_bitmap else 3)
    width, height, maxval = (*numbers, 1)[:3]
    if not 0 < maxval < 1 << 16:
        raise ImageError("corrupt", f"the PNM gives a maxval of {maxval}, not 1 to 65535")
    # Readers differ on where the samples start in these two, and a byte's shift swaps the colours.
    if data[end] == ord("#"):
        raise ImageError("corrupt", "the PNM header's last number runs into a comment")
    if not is_text and data[2:4] == data[end : end + 2] == b"\r\n":
        raise ImageError("corrupt", "the binary PNM was written as text, with CR LF line ends")
    return Layout(width, height, 3 if kind in (3, 6) else 1, maxval, is_bitmap, is_text, end + 1)


def _numbers(data: memoryview, length: int, count: int) -> tuple[list[int], int]:
    """Return the header's first `count` numbers, and the offset at which the last one ends."""
    steps = Steps("PNM", "comments")
    end = min(length, _MAX_HEADER_BYTES)
    numbers = []
    for token in _TOKEN.finditer(data, 2, end):
        if token.end() == end:
            break
        if data[token.start()] == ord("#"):
            steps.take()
            continue
        if token.end() - token.start() > 10 or not token[0].isdigit():
            raise ImageError("corrupt", f"no number in the PNM header at byte {token.start()}")
        numbers.append(int(token[0]))
        if len(numbers) == count:
            return numbers, token.end()
    if end < length:
        raise too_many("PNM", "bytes of header", _MAX_HEADER_BYTES)
    raise cut_short("PNM", length, "the end of its header")


def _between_comments(data: memoryview, at: int, length: int) -> Iterator[tuple[int, int]]:
    steps = Steps("PNM", "comments")
    for comment in _COMMENT.finditer(data, at, length):
        steps.take()
        yield at, comment.start()
        at = comment.end()
    yield at, length


def _check_text(data: memoryview, length: int, file: Layout) -> None:
    """Raise ImageError if a text PNM has too few samples, or its last may be cut short."""
    missing = file.width * file.height * file.channels
    for start, end in _between_comments(data, file.start, length):
        for at in range(start, end, _STEP):
            shape = bytes(data[at - 1 : min(at + _STEP, end)]).translate(_SPACE_OR_X)
            if at == start:
                shape = b" " + shape[1:]
            missing -= shape.count(b"x", 1) if file.is_bitmap else shape.count(b" x")
            if missing < 0:
                return
    if missing:
        raise cut_short("PNM", length, "the last row")
    last = re.search(rb"\s(\d+)\Z", data[max(start - 1, length - 12) : length])
    if last and not file.is_bitmap and 0 < 10 * int(last[1]) <= file.maxval:  # 25, or 255 cut?
        raise cut_short("PNM", length, "the white space that ends its last sample")


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    """Return the header of a PNM. Raises ImageError if it is damaged, cut short or too large."""
    file = layout(data, length)
    check_size("PNM", file.width, file.height, max_pixels)
    bits = file.maxval.bit_length()
    if file.is_text:
        _check_text(data, length, file)
        end = length
    else:
        sample_bits = 1 if file.is_bitmap else 8 if bits <= 8 else 16
        end = file.start + -(-file.width * file.channels * sample_bits // 8) * file.height
        if end > len(data):
            raise cut_short("PNM", length, "the last row")
    header = Header("PNM", file.width, file.height, 1, end, False, file.channels, bits)
    header.is_frame = not file.is_text and (file.channels, file.maxval) == (3, 255)
    return header
