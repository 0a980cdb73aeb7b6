"""Reading the header of a JPEG 2000 (ITU-T T.800), as a JP2 file or a raw codestream."""

import struct

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.boxes import boxes
from triton_letterbox.formats.header import Header, cut_short
from triton_letterbox.formats.limits import Steps, check_samples, check_size, max_data_parts

_START = b"\xff\x4f\xff\x51"  # SOC, then SIZ
_COD, _SOT, _EOC = 0xFF52, 0xFF90, b"\xff\xd9"
_SIZ = struct.Struct(">4sH2x8IH").unpack_from
_SIGNED = 0x80
_TILE_BYTES, _TILE_COMPONENT_BYTES = 10_000, 1_100  # OpenJPEG's records, kept for every tile
_BLOCK_BYTES = 600  # OpenJPEG's record of a code-block with its precinct
_USUAL_BLOCK_LOG2 = 10  # 32 x 32; the records of larger ones are small beside the samples
_PLAIN_COMPONENT = b"\x07\x01\x01"  # 8 bits, unsigned, not subsampled
_PLAIN_COLOUR = {1: b"\x01\0\0\0\0\0\x11", 3: b"\x01\0\0\0\0\0\x10"}  # enumerated grey and sRGB


def _tiles_along(start: int, end: int, tile_start: int, tile_size: int) -> int:
    if not tile_start <= start < tile_start + tile_size:  # nvImageCodec would divide by zero
        raise ImageError("corrupt", "the JPEG 2000's first tile lies outside its picture")
    return -(-(end - tile_start) // tile_size)


def _small_blocks(style: memoryview, samples: int) -> int:
    """Return how many unusually small code-blocks a COD segment cuts a tile's samples into."""
    has_precincts, levels, across, down = struct.unpack_from("B4xBBB", style)
    precincts = style[10 : 11 + levels][::-1] if has_precincts & 1 else b"\xff"
    blocks = 0
    for level, sides in enumerate(precincts):  # finest first; a band has half a precinct's sides
        log2 = min(across + 2, max((sides & 15) - 1, 0)) + min(down + 2, max((sides >> 4) - 1, 0))
        if log2 < _USUAL_BLOCK_LOG2:
            blocks += samples >> 2 * level + log2
    return blocks


def _walk(data: memoryview, start: int, length: int, tiles: int) -> tuple[int, memoryview]:
    """Walk the main header and tile-parts. Return the codestream's end and the COD payload."""
    at, style = start + 2, None
    seen: set[int] = set()
    steps = Steps("JPEG 2000", "segments and tile-parts", max_data_parts(length))
    while at + 2 <= length:
        steps.take()
        if data[at : at + 2] == _EOC:
            if len(seen) != tiles or max(seen) >= tiles:  # decoders leave a missing tile blank
                raise ImageError("corrupt", f"the JPEG 2000 does not hold its {tiles} tiles")
            if style is None or len(style) < 10:
                raise ImageError("corrupt", "the JPEG 2000 gives no coding style")
            return at + 2, style
        marker, size = struct.unpack_from(">HH", data, at)
        if marker == _SOT:
            tile, tile_bytes = struct.unpack_from(">HI", data, at + 4)
            seen.add(tile)
            at = at + tile_bytes if tile_bytes else max(length - 2, at + 1)  # 0: to the end
        elif marker >> 8 == 0xFF:
            if marker == _COD:
                style = data[at + 4 : at + 2 + size]
            at += 2 + size
        elif at + 2 < length:
            raise ImageError("corrupt", f"no JPEG 2000 marker at byte {at}")
        else:
            break
    raise cut_short("JPEG 2000", length, "the end marker")


def read(data: memoryview, length: int, max_pixels: int) -> Header:
    """Return the header of a JPEG 2000, after checking that it holds all its tiles."""
    start, end = 0, length
    description = None
    if data[:4] != _START:
        steps = Steps("JPEG 2000", "boxes")
        for kind, start, end in boxes(data, 0, length, steps):
            if kind == b"jp2h":
                inner = boxes(data, start, min(end, length), steps)
                description = {k: data[a:b] for k, a, b in inner}
            elif kind == b"jp2c":
                break
        else:
            raise cut_short("JPEG 2000", length, "the codestream")
    if start + 43 > length:
        raise cut_short("JPEG 2000", length, "the end of its header")
    marker, size, right, bottom, left, top, *tiling, count = _SIZ(data, start)
    if marker != _START or size != 38 + 3 * count or not count:
        raise ImageError("corrupt", "the JPEG 2000 codestream does not start with SOC and SIZ")
    check_size("JPEG 2000", right - left, bottom - top, max_pixels)
    check_samples("JPEG 2000", count, 8)
    tile_width, tile_height, tile_left, tile_top = tiling
    across = _tiles_along(left, right, tile_left, tile_width)
    down = _tiles_along(top, bottom, tile_top, tile_height)
    end, style = _walk(data, start, min(end, length), across * down)
    components = bytes(data[start + 42 : start + 42 + 3 * count])  # bits - 1, and two samplings
    if max(components[::3]) & _SIGNED:
        raise ImageError("unsupported", "JPEG 2000 with signed samples")
    if 0 in components[1::3] + components[2::3]:
        raise ImageError("corrupt", "the JPEG 2000 gives a sampling step of 0")
    ordinary = (
        count in _PLAIN_COLOUR
        and left == top == 0
        and components == _PLAIN_COMPONENT * count
        and (
            description is None
            or (
                description.get(b"colr") == _PLAIN_COLOUR[count]
                and not description.keys() & {b"pclr", b"cdef"}
            )
        )
    )
    bits = max(components[::3]) + 1
    check_samples("JPEG 2000", count, bits)
    scratch = (across * down - 1) * (_TILE_BYTES + count * _TILE_COMPONENT_BYTES)
    tile_samples = min(tile_width, right - left) * min(tile_height, bottom - top) * count
    scratch += _small_blocks(style, tile_samples) * _BLOCK_BYTES
    return Header("JPEG 2000", right - left, bottom - top, 1, end, ordinary, count, bits, scratch)
