"""Valid PNG files whose streams are built to make a parallel decoder slow."""

import zlib
from collections.abc import Callable

import numpy as np

from benchmarks import deflate
from benchmarks.deflate import EVEN_LENGTHS

Size = tuple[int, int]  # width and height

_FULL_HD = 1920, 1080
_STORED_BYTES = 0x5555  # the header of such a block has no long run of ones


def _rows(size: Size, content: bytes = b"") -> bytes:
    """Return unfiltered RGB rows that repeat `content`, or else have four levels of noise."""
    width, height = size
    pixels = np.random.default_rng(0).integers(0, 4, (height, 3 * width), np.uint8)
    if content:
        pixels = np.resize(np.frombuffer(content, np.uint8), pixels.shape)
    return np.pad(pixels, ((0, 0), (1, 0))).tobytes()


def _file(size: Size, stream: bytes) -> bytes:
    return deflate.png(*size, [(b"IDAT", stream)], b"\x08\x02")


def _stored(size: Size, content: bytes) -> bytes:
    return _file(size, deflate.flushed(_rows(size, content), _STORED_BYTES, zlib.Z_BLOCK, 0))


def tiny_fixed_blocks(size: Size = _FULL_HD) -> bytes:
    options = 1, zlib.DEFLATED, zlib.MAX_WBITS, zlib.DEF_MEM_LEVEL, zlib.Z_FIXED
    return _file(size, deflate.flushed(_rows(size), 64, zlib.Z_BLOCK, *options))


def tiny_dynamic_blocks(size: Size = _FULL_HD) -> bytes:
    return _file(size, deflate.flushed(_rows(size), 256, zlib.Z_FULL_FLUSH, 1))


def empty_blocks(size: Size = _FULL_HD) -> bytes:
    stream = zlib.compress(_rows(size), 1)
    return _file(size, stream[:2] + b"\0\0\0\xff\xff" * (size[0] * size[1] // 2) + stream[2:])


def false_headers(size: Size = _FULL_HD) -> bytes:
    """The pixels are stored as they are, and consist of the headers of dynamic blocks."""
    return _stored(size, deflate.packed([deflate.header([1] + [0] * 255 + [1])]))


def false_blocks_without_end(size: Size = _FULL_HD) -> bytes:
    """The same with a header in every other row, whose block would run to the end of the file."""
    return _stored(size, deflate.packed([deflate.header(EVEN_LENGTHS)]).ljust(6 * size[0], b"\0"))


def longest_copy_chains(size: Size = _FULL_HD) -> bytes:
    """Every byte but the first is a copy of the one before it."""
    return _file(size, zlib.compress(_rows(size, b"\0"), 9))


def never_in_step(size: Size = _FULL_HD) -> bytes:
    """Every code has 8 bits wherever a decoder starts, so a wrong guess stays wrong."""
    return _file(size, deflate.one_block(_rows(size), EVEN_LENGTHS))


SLOW_PNGS: dict[str, Callable[..., bytes]] = {
    build.__name__.replace("_", " "): build
    for build in (
        tiny_fixed_blocks,
        tiny_dynamic_blocks,
        empty_blocks,
        false_headers,
        false_blocks_without_end,
        longest_copy_chains,
        never_in_step,
    )
}
