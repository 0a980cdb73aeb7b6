"""Reading the size, orientation and layout of the first page of a TIFF or BigTIFF."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import Header, cut_short, kept_length
from triton_letterbox.formats.ifd import ORIENTATION, orientation_of, read_tags
from triton_letterbox.formats.limits import (
    MAX_CHANNELS,
    MAX_DATA_PARTS,
    check_coded_pixels,
    check_samples,
    check_size,
    too_many,
)

_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _BIT_ORDER = 256, 257, 258, 259, 262, 266
_SAMPLES, _STRIP_HEIGHT, _PLANAR, _TILE_WIDTH, _TILE_HEIGHT, _FORMAT = 277, 278, 284, 322, 323, 339
_SUBFILE_TYPE, _SUB_DIRECTORIES, _DNG_VERSION = 254, 330, 50706
_STRIPS, _TILES = (273, 279), (324, 325)  # offsets and byte counts
_OLD_JPEG = 6  # a compression
_SMALLEST_TILE = 16 * 16
_PIECE_HEADER_BYTES = 1024  # enough for a JPEG's tables
_PLAIN_COLOUR = {(1, 1), (2, 3)}  # photometric and samples: grey from black, and RGB
_WANTED = {
    *(_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _BIT_ORDER, ORIENTATION, _SAMPLES),
    *(_STRIP_HEIGHT, _PLANAR, _TILE_WIDTH, _TILE_HEIGHT, _FORMAT, *_STRIPS, *_TILES),
    *(_SUBFILE_TYPE, _SUB_DIRECTORIES, _DNG_VERSION),
}


class _Tags(dict[int, NDArray[np.unsignedinteger[Any]]]):
    def first(self, tag: int, default: int = 1) -> int:
        return int(self[tag][0]) if tag in self else default


def _check_kind(tags: _Tags) -> None:
    if tags.first(_FORMAT) != 1:
        raise ImageError("unsupported", "TIFF with signed or float samples")


def _piece_size(tags: _Tags, width: int, height: int) -> tuple[int, int]:
    """Return the (width, height) in pixels of one strip or tile."""
    if _TILE_WIDTH in tags:
        return tags.first(_TILE_WIDTH), tags.first(_TILE_HEIGHT)
    return width, min(tags.first(_STRIP_HEIGHT, height), height)


def _check_pieces(tags: _Tags, width: int, height: int, length: int) -> int:
    """Check the strips or tiles, and return the byte offset at which the last ends.

    They must cover the picture, since decoders leave uncovered pixels unwritten.
    """
    tiled = _TILE_WIDTH in tags
    offsets, counts = (tags.get(tag) for tag in (_TILES if _TILES[0] in tags else _STRIPS))
    piece_width, piece_height = _piece_size(tags, width, height)
    if offsets is None or not piece_width or not piece_height:
        raise ImageError("corrupt", "the TIFF directory does not say where its pixels are")
    if len(offsets) > (limit := MAX_DATA_PARTS + width * height // _SMALLEST_TILE):
        raise too_many("TIFF", "strips or tiles", limit)
    planes = tags.first(_SAMPLES) if tags.first(_PLANAR) == 2 else 1
    down = -(-height // piece_height)
    pieces = -(-width // piece_width) * down * planes
    is_raw = tags.first(_COMPRESSION) == 1
    if len(offsets) < pieces or (is_raw and len(offsets) > pieces):
        raise ImageError("corrupt", f"the TIFF has {len(offsets)} strips or tiles, not {pieces}")
    if counts is None:
        return length
    if len(offsets) != len(counts):
        raise ImageError("corrupt", "the TIFF's offsets and byte counts differ in number")
    if (end := (offsets.astype(float) + counts).max()) > length:
        raise cut_short("TIFF", length, "the end of its pixels")
    row_bits = piece_width * tags.first(_BITS) * tags.first(_SAMPLES) // planes
    # Blank pieces may share their bytes, but a decoder reads them again for each.
    limit = length + pieces * (_PIECE_HEADER_BYTES + piece_height * row_bits // 4)
    if counts.sum(dtype=float) > limit:
        raise too_many("TIFF", "bytes in overlapping strips or tiles", limit)
    if is_raw:
        rows = np.full(pieces, float(piece_height))
        if not tiled:
            rows[down - 1 :: down] = height - (down - 1) * piece_height
        if (counts[:pieces] < rows * -(-row_bits // 8)).any():
            raise ImageError("corrupt", "a strip or tile of the TIFF is shorter than its pixels")
    return int(end)


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    """Return the header of a TIFF's first page, after checking its strips or tiles."""
    try:
        tags = _Tags(read_tags(data, _WANTED))
    except (struct.error, OverflowError):
        raise cut_short("TIFF", length, "the end of its directory") from None
    if not tags:
        raise cut_short("TIFF", length, "its directory")
    if _DNG_VERSION in tags or (tags.first(_SUBFILE_TYPE, 0) & 1 and _SUB_DIRECTORIES in tags):
        raise ImageError("unsupported", "camera raw, or another TIFF that starts with a preview")
    if _WIDTH not in tags or _HEIGHT not in tags:
        raise ImageError("corrupt", "the TIFF directory gives no size")
    width, height = tags.first(_WIDTH), tags.first(_HEIGHT)
    check_size("TIFF", width, height, max_pixels)
    channels = tags.first(_SAMPLES)
    bits = max(map(int, tags.get(_BITS, [1])[:MAX_CHANNELS]))
    check_samples("TIFF", channels, bits)
    _check_kind(tags)
    piece_width, piece_height = _piece_size(tags, width, height)
    if piece_width and piece_height:
        coded = (width + -width % piece_width) * (height + -height % piece_height)
        check_coded_pixels("TIFF", coded, width, height, max_pixels)
    scratch = -(-piece_width * channels * bits // 8) * piece_height
    end = len(data)
    if tags.first(_COMPRESSION) != _OLD_JPEG:  # which may keep its pixels elsewhere
        end = kept_length(data, max(length, _check_pieces(tags, width, height, end)))
    ordinary = (
        (tags.first(_PHOTOMETRIC, 0), tags.first(_SAMPLES)) in _PLAIN_COLOUR
        and set(map(int, tags.get(_BITS, [1])[:3])) == {8}
        and tags.first(_COMPRESSION) == 1  # nvTIFF returns damaged LZW and deflate as a picture
        and tags.first(_BIT_ORDER) == tags.first(_PLANAR) == 1
        and (_TILES if _TILE_WIDTH in tags else _STRIPS)[1] in tags
    )
    orientation = orientation_of(tags)
    return Header("TIFF", width, height, orientation, end, ordinary, channels, bits, scratch)
