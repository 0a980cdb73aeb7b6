"""Reading the headers of AVIF and HEIC, which share the HEIF container (ISO/IEC 23008-12)."""

import struct
from itertools import islice

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.boxes import boxes
from triton_letterbox.formats.header import Header, cut_short, kept_length
from triton_letterbox.formats.heif import frames, tracks, transforms
from triton_letterbox.formats.heif.items import Items
from triton_letterbox.formats.heif.picture import Coded, Extent, Picture
from triton_letterbox.formats.limits import MAX_PARTS, Steps, check_coded_pixels, check_size
from triton_letterbox.formats.signatures import ANOTHER_FILE, SIGNATURE_BYTES

_MAX_STEPS = 5 * MAX_PARTS  # a tile takes about 25, and 200 megapixels are 800 tiles
_CODECS = {
    b"av01": ("AVIF", frames.av1),
    b"hvc1": ("HEIC", frames.hevc),
    b"hev1": ("HEIC", frames.hevc),
}
# Limits on the search for another file. A HEIF may hold a few as thumbnails.
_SEARCHED_BYTES, _MAX_EMBEDDED_FILES = 4 << 20, 8
_NEEDED = (b"meta", b"moov", b"mdat")


def read(name: str, data: memoryview, length: int, max_pixels: int) -> Header:
    """Return the header of an AVIF or HEIC.

    `name` is the format that the file's brands announce. The header's `format` follows the
    picture's codec, which may differ.
    """
    steps = Steps(name, "boxes, table entries and coded units", _MAX_STEPS)
    top: dict[bytes, Extent] = {}
    claimed = 0  # how far the boxes reach
    try:
        for kind, start, end in boxes(data, 0, length, steps):
            if kind in _NEEDED:
                top.setdefault(kind, (start, end))
                claimed = end
            elif b"mdat" in top and not kind.isalnum():  # bytes after the file
                break
        inner = _box_types(data, top[b"meta"], steps) if b"meta" in top else []
        if top.keys() == {b"mdat"} or (b"mdat" not in top and b"idat" not in inner):
            raise cut_short(name, length, "its picture")
        pictures = _pictures(data, top, steps, max_pixels)
        if claimed > len(data):
            raise cut_short(name, length, "the end of its last box")
        # Zero padding in the table that links items to properties would read as "no property",
        # and so drop a rotation or a crop unnoticed.
        if claimed > length and kind == b"meta" and inner[-1] == b"iprp":
            raise cut_short(name, length, "the end of its meta box")
        if length > max(end for _, end in top.values()):
            _check_not_overrun(name, data, pictures)
        header = _describe(data, length, pictures, steps, max_pixels)
        header.length = kept_length(data, max(length, claimed))
        return header
    except KeyError as error:
        (missing,) = error.args
        part = f"box {missing!r}" if isinstance(missing, bytes) else "item"
        failure = ImageError("corrupt", f"the {name} lacks a needed {part}")
    except struct.error:
        failure = ImageError("corrupt", f"a box or coded unit of the {name} is too short")
    except ImageError as error:
        if error.code != "corrupt":
            raise
        failure = error
    raise cut_short(name, length, "the end of its last box") if claimed > length else failure


def _box_types(data: memoryview, meta: Extent, steps: Steps) -> list[bytes]:
    """Return the types of the boxes inside the `meta` box, as far as the file has them."""
    return [kind for kind, _, _ in boxes(data, meta[0] + 4, min(meta[1], len(data)), steps)]


def _check_not_overrun(name: str, data: memoryview, pictures: list[Picture]) -> None:
    """Raise ImageError if another file starts inside the coded data, which was then cut there.

    The decoders take almost any bytes for the rest of a frame.
    """
    extents = [extent for picture in pictures for tile in picture.tiles for extent in tile.extents]
    last = max((end for _, end in extents), default=0)
    found = ANOTHER_FILE.finditer(data, max(last - _SEARCHED_BYTES, 0), last + SIGNATURE_BYTES)
    for at in (match.start() for match in islice(found, _MAX_EMBEDDED_FILES)):
        if any(start <= at < end for start, end in extents):
            raise cut_short(name, at, "the end of its picture")


def _pictures(
    data: memoryview, top: dict[bytes, Extent], steps: Steps, max_pixels: int
) -> list[Picture]:
    """Return the colour picture, followed by its alpha if it has any.

    A file may hold both items and tracks. libavif prefers tracks, and libheif items.
    """
    prefers_tracks = steps.name == "AVIF" and data[8:12] != b"avif"
    if b"moov" in top and (prefers_tracks or b"meta" not in top):
        return tracks.pictures(data[slice(*top[b"moov"])], steps)
    return Items(data, top[b"meta"], steps, max_pixels).pictures()


def _describe(
    data: memoryview, length: int, pictures: list[Picture], steps: Steps, max_pixels: int
) -> Header:
    """Check the coded frames of `pictures`, and return the header that they add up to."""
    name, colour = steps.name, pictures[0]
    check_size(name, colour.width, colour.height, max_pixels)
    corner, (width, height), orientation = transforms.view(name, colour)
    # Tiles may share their data, but not so often that a small file takes long to read.
    joined = Steps(name, "bytes in scattered extents", len(data))
    channels = bits = scratch = 0
    for picture in pictures:
        tiles = [_frame(data, length, tile, steps, joined) for tile in picture.tiles]
        coded = max(sum(tile.pixels for tile in tiles), picture.width * picture.height)
        check_coded_pixels(name, coded, width, height, max_pixels)
        samples = max(tile.channels for tile in tiles)
        channels += samples if picture is colour else 1
        bits = max(bits, *(tile.bits for tile in tiles))
        one_tile = max(tile.pixels for tile in tiles) if len(tiles) > 1 else 0
        scratch += (max(coded - width * height, 0) + one_tile) * samples * -(-bits // 8)
    name = _CODECS[colour.tiles[0].codec][0]
    header = Header(name, width, height, orientation, len(data), False, channels, bits, scratch)
    if (width, height) != (colour.width, colour.height):
        header.crop = corner
    return header


def _frame(data: memoryview, length: int, tile: Coded, steps: Steps, joined: Steps) -> frames.Frame:
    if tile.codec not in _CODECS:
        raise ImageError("unsupported", f"HEIF whose picture is of type {tile.codec!r}")
    if any(start >= length or end > len(data) for start, end in tile.extents):
        raise cut_short(steps.name, length, "the end of its picture")
    parts = [data[start:end] for start, end in tile.extents]
    if len(parts) > 1:
        joined.take(sum(map(len, parts)))
    coded = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
    frame = _CODECS[tile.codec][1](coded, tile.properties, steps)
    # Both codecs close a frame with a set bit, so its last byte is never part of the padding.
    if frame.end > sum(min(end, length) - start for start, end in tile.extents):
        raise cut_short(steps.name, length, "the end of its picture")
    return frame
