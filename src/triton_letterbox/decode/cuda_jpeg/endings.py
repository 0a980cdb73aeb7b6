"""Telling that a scan without an end marker is whole, where the CPU decoder is sure to agree.

decode/cpu/codecs/jpeg_unended.py has the full rule, which takes several decodes.
"""

from triton_letterbox.formats.jpeg_endings import TEXT_BYTES, ends_exactly, runs_on
from triton_letterbox.formats.signatures import ANOTHER_FILE

_MOST_SPARE_BYTES = 16384  # that are searched here
_MOST_FILL_BYTES = 8


def is_whole(data: memoryview, scan_end: int, spare_bytes: int, is_sealed: bool) -> bool:
    """Return whether a scan in which every block was found is surely whole.

    Its data stops at byte `scan_end`, with a marker or the file's end, and has `spare_bytes` after
    its last block once it is unstuffed. It `is_sealed` if ones fill that block's byte, and the
    block would be unfinished if the last zero before them were a one.
    """
    if spare_bytes > _MOST_SPARE_BYTES:
        return False
    start = max(scan_end - _MOST_FILL_BYTES - spare_bytes - TEXT_BYTES, 0)
    tail = data[start:scan_end].tobytes().rstrip(b"\xff")
    used = len(tail) - spare_bytes
    # Without an FF among them, the spare bytes are the same in the file as in the stream.
    if used < TEXT_BYTES or tail.find(0xFF, used - 1) >= 0:
        return False
    if not (tail[used - 2] or tail[used - 1]):  # the CPU takes a second zero for padding
        return False
    stop = len(tail)
    if spare_bytes and (another := ANOTHER_FILE.search(tail)):
        stop = another.start()
    elif data[scan_end : scan_end + 2] not in (b"", b"\xff\xd8"):
        return False
    view = memoryview(tail)
    whole, rest = view[:used], view[used:stop]
    return stop >= used and not runs_on(whole, rest) and (is_sealed or ends_exactly(whole, rest))
