"""TIFF and BigTIFF: the first page's size, orientation and layout."""

import struct

from triton_letterbox.errors import ImageError
from triton_letterbox.headers.header import Header, check_size, cut_short
from triton_letterbox.headers.ifd import ORIENTATION, orientation_of, read_tags

_WIDTH, _HEIGHT, _PHOTOMETRIC, _SAMPLES = 256, 257, 262, 277
_PIECES = ((273, 279), (324, 325))  # offsets and byte counts, of strips and of tiles
_PLAIN_COLOUR = {(1, 1), (2, 3)}  # photometric and samples: grey from black, and RGB
# Tag, its default, and the values that an ordinary file has.
_PLAIN_LAYOUT = {
    258: (1, {8}),  # bits per sample
    259: (1, {1}),  # uncompressed: nvTIFF returns damaged LZW and deflate data as a picture
    266: (1, {1}),  # bit order
    284: (1, {1}),  # interleaved
    339: (1, {1}),  # unsigned
}
_WANTED = {_WIDTH, _HEIGHT, _PHOTOMETRIC, _SAMPLES, ORIENTATION, *_PLAIN_LAYOUT, *sum(_PIECES, ())}


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    try:
        tags = read_tags(data, _WANTED)
    except (struct.error, OverflowError):
        raise cut_short("TIFF", length, "the end of its directory") from None
    if not tags:
        raise cut_short("TIFF", length, "its directory")
    if _WIDTH not in tags or _HEIGHT not in tags:
        raise ImageError("corrupt", "the TIFF directory gives no size")
    width, height = int(tags[_WIDTH][0]), int(tags[_HEIGHT][0])
    check_size("TIFF", width, height, max_pixels)
    for offsets, counts in _PIECES:
        if offsets in tags and counts in tags:
            if len(tags[offsets]) != len(tags[counts]):
                raise ImageError("corrupt", "the TIFF's offsets and byte counts differ in number")
            if int((tags[offsets] + tags[counts]).max()) > len(data):
                raise cut_short("TIFF", len(data), "the end of its pixels")
    colour = int(tags.get(_PHOTOMETRIC, [0])[0]), int(tags.get(_SAMPLES, [1])[0])
    ordinary = colour in _PLAIN_COLOUR and all(
        set(map(int, tags.get(tag, [default])[:3])) <= plain
        for tag, (default, plain) in _PLAIN_LAYOUT.items()
    )
    return Header("TIFF", width, height, orientation_of(tags), len(data), ordinary)
