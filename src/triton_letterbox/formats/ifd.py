"""Reading the image file directory (IFD), the table of tags that TIFF and EXIF share."""

import struct
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.limits import Steps, too_many

ORIENTATION = 274

_BIGTIFF = 43  # its version number
_MAX_TAGS = 4096  # as in libtiff and tifffile
_MAX_REPEATS = 64  # tifffile takes quadratic time over a repeated tag
# BYTE, SHORT, LONG and LONG8, then their signed forms, and then IFD and IFD8.
_INTEGER_TYPES = {1, 3, 4, 16, 6, 8, 9, 17, 13, 18}
_VALUE_BYTES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8, 8, 8), start=1))


def directory_offset(data: memoryview) -> int:
    """Return the byte offset of the first directory of a TIFF or BigTIFF."""
    order = "<" if data[:2] == b"II" else ">"
    is_big = struct.unpack_from(order + "H", data, 2)[0] == _BIGTIFF
    return int(struct.unpack_from(order + ("8xQ" if is_big else "4xI"), data)[0])


def read_tags(
    data: memoryview, wanted: Collection[int]
) -> dict[int, NDArray[np.unsignedinteger[Any]]]:
    """Return the `wanted` integer tags of the first directory of a TIFF or BigTIFF, by number.

    The values are unsigned views of `data`, so a negative one reads as too large. Raises
    struct.error or OverflowError where the directory or a value lies outside the data.
    """
    order = "<" if data[:2] == b"II" else ">"
    if struct.unpack_from(order + "H", data, 2)[0] == _BIGTIFF:
        word, word_bytes, count_code, count_bytes = "Q", 8, "Q", 8
    else:
        word, word_bytes, count_code, count_bytes = "I", 4, "H", 2
    (start,) = struct.unpack_from(order + word, data, word_bytes)
    (entries,) = struct.unpack_from(order + count_code, data, start)
    entry = struct.Struct(f"{order}HH{word}{word}")
    found: dict[int, NDArray[np.unsignedinteger[Any]]] = {}
    seen = set()
    # Values may overlap, and Pillow reads each of them.
    value_bytes = Steps("TIFF", "bytes of tag values", 4 * len(data))
    for index in range(entries):
        if index == _MAX_TAGS:
            raise too_many("TIFF", "tags", _MAX_TAGS)
        at = start + count_bytes + index * entry.size
        tag, kind, count, offset = entry.unpack_from(data, at)
        if tag == 0 and kind == 0:  # zero padding, where the rest of the directory should be
            break
        seen.add(tag)
        if index - len(seen) >= _MAX_REPEATS:
            raise too_many("TIFF", "repeated tags", _MAX_REPEATS)
        if offset + (size := count * _VALUE_BYTES.get(kind, 0)) <= len(data):
            value_bytes.take(size)
        if tag in wanted and kind in _INTEGER_TYPES and count:
            item = _VALUE_BYTES[kind]
            if count * item <= word_bytes:
                offset = at + entry.size - word_bytes
            if offset + count * item > len(data):
                raise struct.error("a value lies outside the data")
            values = np.frombuffer(data, f"{order}u{item}", count, offset)
            if tag in found and not np.array_equal(found[tag], values):  # decoders pick either
                raise ImageError("corrupt", f"the TIFF gives two values for tag {tag}")
            found[tag] = values
            if len(found) == len(wanted):
                break
    return found


def orientation_of(tags: dict[int, NDArray[np.unsignedinteger[Any]]]) -> int:
    """Return the EXIF orientation, 1 to 8, in `tags`. A missing or invalid one is 1."""
    value = int(tags[ORIENTATION][0]) if ORIENTATION in tags else 1
    return value if 1 <= value <= 8 else 1


def exif_orientation(block: memoryview) -> int:
    """Return an EXIF block's orientation. A missing or unreadable one is 1, as in OpenCV."""
    if block[:6] == b"Exif\0\0":
        block = block[6:]
    if block[:2] not in (b"II", b"MM"):
        return 1
    try:
        return orientation_of(read_tags(block, {ORIENTATION}))
    except (struct.error, OverflowError, ImageError):
        return 1
