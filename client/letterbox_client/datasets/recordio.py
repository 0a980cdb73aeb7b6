"""Reading MXNet RecordIO shards.

A record has one or more parts, each of which opens with a magic number. Its image follows its
labels.
"""

import re
import struct
from collections.abc import Iterator

from letterbox_client.datasets.idx import IdxReader
from letterbox_client.datasets.location import Location, size_of
from letterbox_client.datasets.record import Record, record_of
from letterbox_client.datasets.stream import CHUNK, Header, Stream
from triton_letterbox.core.errors import ImageError, too_many_bytes
from triton_letterbox.formats import sniff

_MAGIC = struct.pack("<I", 0xCED7230A)
_WHOLE, _FIRST, _MIDDLE, _LAST = range(4)
_IMAGE_HEADER = struct.Struct("<IfQQ")  # the count of labels behind it, one label, and two ids
_RANGE = struct.Struct("<8sIfQQff")  # a whole record that has two labels and no image
_RANGE_START = _MAGIC + struct.pack("<I", _RANGE.size - 8)
_ROOM_FOR_LABELS = 1 << 20
_MAX_LOOKAHEAD = 32 << 20


def _kind_and_length(head: bytes) -> tuple[int, int]:
    return divmod(int.from_bytes(head[4:8], "little"), 1 << 29)


HEADER = Header(
    8,
    lambda head: head.startswith(_MAGIC) and _kind_and_length(head)[0] in (_WHOLE, _FIRST),
    re.compile(re.escape(_MAGIC)),
)


def _has_aligned_magic(data: bytes) -> bool:
    at = data.find(_MAGIC)
    while at > 0 and at % 4:
        at = data.find(_MAGIC, at + 1)
    return at >= 0


def _has_a_record(stream: Stream, seen: bytes) -> bool:
    """Return whether `seen`, the stream's next bytes, holds a header that leads to another.

    A magic number that occurs by chance would not lead to one.
    """
    at = HEADER.find(seen)
    while at is not None:
        length = _kind_and_length(seen[at : at + HEADER.size])[1]
        end = at + HEADER.size + length + -length % 4
        if length <= _MAX_LOOKAHEAD and stream.peek(len(_MAGIC), end) == _MAGIC:
            return True
        at = HEADER.find(seen, at + 1)
    return False


def _read_part(stream: Stream, length: int, kept: list[bytes] | None) -> ImageError | None:
    """Consume a part of `length` bytes, adding them to `kept` if given. Return any error.

    The writer splits a record at each aligned magic number, so one inside a part is damage. Looking
    at a chunk at a time keeps a damaged length from drawing 512 MB into memory.
    """
    wrong = f"the record's length of {length:,} bytes is wrong"
    for start in range(0, length, CHUNK):
        size = min(CHUNK, length - start)
        padded = size + -size % 4
        seen = stream.peek(padded + HEADER.size)
        data, following = seen[:size], seen[padded : padded + 4]
        # Bytes that were lost or added leave the records behind them out of alignment.
        if start + size < length and len(seen) >= padded:
            is_misaligned = _has_a_record(stream, seen)
        else:
            ends_well = following == _MAGIC or len(seen) == padded
            is_misaligned = not ends_well and HEADER.find(seen) is not None
        if is_misaligned or _has_aligned_magic(seen[:padded]):
            return stream.damage(HEADER, wrong)
        if not stream.skip(padded):
            return stream.cut(f"inside a record of {length:,} bytes")
        if kept is not None:
            kept.append(data)
    return None


def _next_data(stream: Stream, max_bytes: int) -> bytes | ImageError:
    head = stream.peek(HEADER.size)
    if not HEADER.fits(head):
        return stream.bad_header(HEADER, "no record starts here")
    parts: list[bytes] = []
    total = 0
    while True:
        kind, length = _kind_and_length(head)
        stream.skip(HEADER.size)
        total += length
        fits = total <= max_bytes + _ROOM_FOR_LABELS
        if error := _read_part(stream, length, parts if fits else None):
            return error
        if kind in (_WHOLE, _LAST):
            return b"".join(parts) if fits else too_many_bytes(total, max_bytes)
        head, total = stream.peek(HEADER.size), total + len(_MAGIC)
        if not head.startswith(_MAGIC) or _kind_and_length(head)[0] not in (_MIDDLE, _LAST):
            return stream.bad_header(HEADER, "a split record lacks its last part")
        if fits:
            parts.append(_MAGIC)


def _image(data: bytes | ImageError) -> tuple[str | None, bytes | ImageError]:
    """Return the id in a record's image header, if it has one, and the image or its error."""
    if isinstance(data, ImageError) or not data or sniff(data):  # an image needs no header
        return None, data
    labels, _, number, _ = _IMAGE_HEADER.unpack(data[:24].ljust(_IMAGE_HEADER.size, b"\0"))
    start = _IMAGE_HEADER.size + 4 * labels
    if start > len(data):
        return None, ImageError("unknown_format", "the record does not have an image header")
    return str(number), data[start:]


def _range(data: bytes) -> tuple[int, float, float] | None:
    """Return the id and the two labels of a record shaped like an index record, or else None."""
    if len(data) == _RANGE.size and data.startswith(_RANGE_START):
        _, labels, _, number, _, start, end = _RANGE.unpack(data)
        if labels == 2 and 1 <= start <= end and start.is_integer() and end.is_integer():
            return number, start, end
    return None


class _IndexRecords:
    """Tells InsightFace's index records from empty images that have two labels.

    Each person has a record with the range of their images' ids. These follow all the images, and
    form a chain from 1. Record 0 goes on from its end, and stands before it, behind it or first.
    """

    def __init__(self, path: Location, stream: Stream) -> None:
        self._path, self._stream = path, stream
        self._first = _range(stream.peek(_RANGE.size))
        self._is_inside = False

    def _last(self) -> tuple[int, float, float] | None:
        if not (size := size_of(self._path)):
            return None
        with self._path.open("rb") as file:
            file.seek(max(size - _RANGE.size, 0))
            return _range(file.read(_RANGE.size))

    def one_is_next(self) -> bool:
        """Return whether the stream's next record is an index record."""
        if not (this := _range(self._stream.peek(_RANGE.size))):
            self._is_inside &= not HEADER.fits(self._stream.peek(HEADER.size))  # not after damage
            return False
        number, start, end = this
        if self._stream.offset == number == 0 and (last := self._last()) and last[2] == start:
            return True
        ahead = self._stream.peek(_RANGE.size, _RANGE.size)
        if not self._is_inside and (following := _range(ahead) if ahead else self._first):
            opens = (start, end) == (1, following[1]) or (number, following[1]) == (0, 1)
            self._is_inside = opens and start < end
        return self._is_inside


def records(path: Location, stream: Stream, key: str | None, max_bytes: int) -> Iterator[Record]:
    """Yield the images of a RecordIO shard, and an error for each record that is lost.

    `key` is unused, because a record holds one image.
    """
    idx, index_records, index = IdxReader(path), _IndexRecords(path, stream), 0
    while not stream.at_end():
        offset, is_index = stream.offset, index_records.one_is_next()
        data = _next_data(stream, max_bytes)
        name, image = _image(data)
        listed = idx.key_at(offset)
        if not is_index:
            yield record_of(path, index, offset, listed or name, image)
        index += 1
        for lost, at in idx.before(stream.offset):
            reason = "the .idx lists a record here, but none starts"
            yield record_of(path, index, at, lost, ImageError("corrupt", reason))
            index += isinstance(data, ImageError)
    if rest := idx.rest():
        count, lost, at = rest
        error = stream.cut(f"and its .idx lists {count:,} more records")
        yield record_of(path, index, at, lost, error)
