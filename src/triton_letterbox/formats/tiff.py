"""Reading the size, orientation and layout of the first page of a TIFF or BigTIFF."""

import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.header import Header, cut_short, kept_length
from triton_letterbox.formats.ifd import ORIENTATION, directory_offset, orientation_of, read_tags
from triton_letterbox.formats.limits import (
    MAX_CHANNELS,
    MAX_DATA_PARTS,
    check_coded_pixels,
    check_samples,
    check_size,
    too_many,
    too_many_bands,
)

_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _BIT_ORDER = 256, 257, 258, 259, 262, 266
_SAMPLES, _STRIP_HEIGHT, _PLANAR, _TILE_WIDTH, _TILE_HEIGHT, _FORMAT = 277, 278, 284, 322, 323, 339
_SUBFILE_TYPE, _SUB_DIRECTORIES, _EXTRA_SAMPLES, _DNG_VERSION = 254, 330, 338, 50706
_STRIPS, _TILES = (273, 279), (324, 325)  # offsets and byte counts
_OLD_JPEG = 6  # a compression
# Compressions that decode to a whole piece or fail: LZW, deflate, PackBits, LZMA and Zstandard.
STREAM_COMPRESSIONS = {5, 8, 32773, 32946, 34925, 50000}
UNSIGNED, SIGNED = 1, 2  # sample formats
ASSOCIATED, UNASSOCIATED = 1, 2  # the meanings of an extra sample that is alpha
_GREY = (0, 1)  # photometric: from white, and from black
_ALIGNMENT = 16  # writers leave fewer bytes than this between the parts of a file
MOST_FINAL_ZEROS = 256  # in compressed data; PackBits has literal runs of up to 128 bytes
_SMALLEST_TILE = 16 * 16
_PIECE_HEADER_BYTES = 1024  # enough for a JPEG's tables
_PLAIN_COLOUR = {(1, 1), (2, 3)}  # photometric and samples: grey from black, and RGB
_WANTED = {
    *(_WIDTH, _HEIGHT, _BITS, _COMPRESSION, _PHOTOMETRIC, _BIT_ORDER, ORIENTATION, _SAMPLES),
    *(_STRIP_HEIGHT, _PLANAR, _TILE_WIDTH, _TILE_HEIGHT, _FORMAT, *_STRIPS, *_TILES),
    *(_SUBFILE_TYPE, _SUB_DIRECTORIES, _EXTRA_SAMPLES, _DNG_VERSION),
}


class Pieces(NamedTuple):
    """The strips or tiles of a TIFF.

    Attributes:
        starts, counts: each one's offset and number of bytes in the file.
        sizes: each one's number of bytes when it is not compressed.
        end: the byte offset at which the last one ends.
        is_as_given: the counts are the file's own, and none had to be put right.
    """

    starts: NDArray[np.float64]
    counts: NDArray[np.float64]
    sizes: NDArray[np.float64]
    end: int
    is_as_given: bool

    def with_counts(self, counts: NDArray[np.float64]) -> "Pieces":
        """Return the same pieces with other byte counts."""
        end = int((self.starts + counts).max())
        return Pieces(self.starts, counts, self.sizes, end, is_as_given=False)


class _Tags(dict[int, NDArray[np.unsignedinteger[Any]]]):
    def first(self, tag: int, default: int = 1) -> int:
        return int(self[tag][0]) if tag in self else default


def _check_kind(tags: _Tags) -> None:
    """Raise ImageError for samples that have no meaning as 8-bit grey or colour."""
    if _FORMAT in tags and _values(tags, _FORMAT) not in ({UNSIGNED}, {SIGNED}):
        raise ImageError("unsupported", "TIFF with float, complex or mixed samples")
    # OpenCV and Pillow both take two samples for grey and one more, whatever that one is marked as.
    if (samples := tags.first(_SAMPLES)) > 2 and tags.first(_PHOTOMETRIC, -1) in _GREY:
        extras = tags[_EXTRA_SAMPLES][: samples - 1].tolist() if _EXTRA_SAMPLES in tags else []
        alphas = extras.count(ASSOCIATED) + extras.count(UNASSOCIATED)
        if samples - alphas > 1:
            raise too_many_bands("TIFF", samples - alphas)


def _values(tags: _Tags, tag: int) -> set[int]:
    """Return the different values of a tag that has one for each sample."""
    return set(tags[tag][:MAX_CHANNELS].tolist())


def _piece_size(tags: _Tags, width: int, height: int) -> tuple[int, int]:
    """Return the (width, height) in pixels of one strip or tile."""
    if _TILE_WIDTH in tags:
        return tags.first(_TILE_WIDTH), tags.first(_TILE_HEIGHT)
    return width, min(tags.first(_STRIP_HEIGHT, height), height)


def _pieces(tags: _Tags, data: memoryview, length: int, is_thorough: bool) -> Pieces | None:
    """Check the strips or tiles, and return them, or None if the file gives no byte counts.

    They must cover the picture, since decoders leave uncovered pixels unwritten. Unless it
    `is_thorough`, this leaves a wrong count of compressed bytes that is within the limits.
    """
    width, height, tiled = tags.first(_WIDTH), tags.first(_HEIGHT), _TILE_WIDTH in tags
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
        return None
    if len(offsets) != len(counts):
        raise ImageError("corrupt", "the TIFF's offsets and byte counts differ in number")
    row_bits = piece_width * tags.first(_BITS) * tags.first(_SAMPLES) // planes
    row_bytes = -(-row_bits // 8)
    full = float(piece_height * row_bytes)  # floats, because integers could overflow
    sizes = np.full(len(offsets), full)
    if not tiled:
        sizes[down - 1 :: down] = (height - (down - 1) * piece_height) * row_bytes
    starts, given = offsets.astype(float), counts.astype(float)
    found = Pieces(starts, given, sizes, int((starts + given).max()), is_as_given=True)
    # Blank pieces may share their bytes, but a decoder reads them again for each.
    limit = len(data) + pieces * (_PIECE_HEADER_BYTES + piece_height * row_bits // 4)
    if is_raw and found.end <= len(data) and ((given >= sizes) & (given <= full)).all():
        return found
    if is_raw:
        found = _with_raw_counts(found, data, length)
    elif found.end <= length and given.sum() <= limit and not is_thorough:
        return found
    elif tags.first(_COMPRESSION) in STREAM_COMPRESSIONS:
        found = _with_stream_counts(found, data, length)
    if found.end > len(data):
        raise cut_short("TIFF", len(data), "the end of its pixels")
    if found.counts.sum() > limit:
        raise too_many("TIFF", "bytes in overlapping strips or tiles", limit)
    return found


def _room(starts: NDArray[np.float64], data: memoryview, end: int) -> NDArray[np.float64]:
    """Return the bytes from each piece's start to the next piece, the directory or `end`."""
    stops = np.sort(np.append(starts, (directory_offset(data), np.inf)))
    room: NDArray[np.float64] = np.minimum(stops[stops.searchsorted(starts, "right")], end) - starts
    return room


def _with_raw_counts(given: Pieces, data: memoryview, length: int) -> Pieces:
    """Return uncompressed pieces with the byte counts that their pixels take.

    A count that is too low may instead mean a damaged width or height. So it is put right only if
    the pixels then just fill the room that the piece has.
    """
    # Zeros at the file's end may be padding, so they count as pixels only if no count denies it.
    least, most = (_room(given.starts, data, end) for end in (length, len(data)))
    spare = np.where(given.counts == 0, most, least) - given.sizes
    fits = (spare > -_ALIGNMENT) & (least - given.sizes < _ALIGNMENT)
    if ((given.counts < given.sizes) & ~fits).any():
        if max(given.end, (given.starts + given.sizes).max()) > len(data):
            raise cut_short("TIFF", length, "the end of its pixels")
        raise ImageError("corrupt", "a strip or tile of the TIFF is shorter than its pixels")
    return given.with_counts(given.sizes)


def _with_stream_counts(given: Pieces, data: memoryview, length: int) -> Pieces:
    """Return compressed pieces whose byte counts, where 0 or too high, are the room they have."""
    room = _room(given.starts, data, min(len(data), length + MOST_FINAL_ZEROS))
    is_wrong = ((given.counts == 0) | (given.counts > room)) & (room > 0) & (given.starts > 0)
    if not is_wrong.any():
        return given
    return given.with_counts(np.where(is_wrong, room, given.counts))


def read_pieces(data: memoryview, length: int) -> Pieces | None:
    """Return the strips or tiles of a TIFF that `read` has accepted, with byte counts put right.

    Returns None if the file gives no byte counts.
    """
    return _pieces(_Tags(read_tags(data, _WANTED)), data, length, is_thorough=True)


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
    end, pieces = len(data), None
    if tags.first(_COMPRESSION) != _OLD_JPEG:  # which may keep its pixels elsewhere
        pieces = _pieces(tags, data, length, is_thorough=False)
    if pieces:
        end = kept_length(data, max(length, pieces.end))
    ordinary = (
        (tags.first(_PHOTOMETRIC, 0), tags.first(_SAMPLES)) in _PLAIN_COLOUR
        and set(map(int, tags.get(_BITS, [1])[:3])) == {8}
        and tags.first(_COMPRESSION) == 1  # nvTIFF returns damaged LZW and deflate as a picture
        and tags.first(_BIT_ORDER) == tags.first(_PLANAR) == 1
        and tags.first(_FORMAT) == UNSIGNED
        and pieces is not None
        and pieces.is_as_given
        and (_TILES if _TILE_WIDTH in tags else _STRIPS)[1] in tags
    )
    orientation = orientation_of(tags)
    return Header("TIFF", width, height, orientation, end, ordinary, channels, bits, scratch)
