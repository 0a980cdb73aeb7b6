"""The signs, shared by the JPEG decoders, that a scan without an end marker is whole or cut.

`whole` is the file up to the byte in which the last block ends, and `rest` is what follows it.
"""

import re

from triton_letterbox.formats.header import unpadded_length

_TEXT = re.compile(rb"[ -~\t\r\n]+")
_USUAL_PADDING = b"\0\n"
TEXT_BYTES = 8  # coded data ends in so many characters once in 2,000 files
_REPEAT_BYTES, _REPEAT_WINDOW = 4, 4096


def runs_on(whole: memoryview, rest: memoryview) -> bool:
    """Return whether the end of the coded data looks like a part of the bytes that follow it."""
    if not rest:
        return False
    if bytes(whole[-_REPEAT_BYTES:]) in bytes(rest[:_REPEAT_WINDOW]):
        return True
    before, after = whole[-TEXT_BYTES:], rest[:TEXT_BYTES]
    return bool(_TEXT.fullmatch(before) and _TEXT.fullmatch(after))


def ends_exactly(whole: memoryview, rest: memoryview) -> bool:
    """Return whether the data ends with its file, given that `rest` stops at the file's end.

    Such data is whole, however its encoder filled the last byte.
    """
    return whole[-1] not in _USUAL_PADDING and not unpadded_length(rest)
