"""Writing deflate streams bit by bit, in ways that zlib would not, and wrapping them in a PNG."""

import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint8]  # a 0 or 1 for each bit, in the order of the stream

END_OF_BLOCK = 256
FIXED_LENGTHS = [8] * 144 + [9] * 112 + [7] * 24 + [8] * 8
EVEN_LENGTHS = [8] * 255 + [9] * 2  # a complete code for literals alone


def number(value: int, count: int) -> Bits:
    return np.asarray(value >> np.arange(count) & 1, np.uint8)


def coded(symbols: Sequence[int] | NDArray[Any], lengths: Sequence[int]) -> Bits:
    """Return symbols in the canonical Huffman code that has these lengths."""
    table = np.full((len(lengths), max(lengths)), 2, np.uint8)  # 2 stands for no bit
    code = previous = 0
    for length, symbol in sorted((n, symbol) for symbol, n in enumerate(lengths) if n):
        code <<= length - previous
        table[symbol, :length] = number(code, length)[::-1]
        code, previous = code + 1, length
    padded = table[np.asarray(symbols, np.intp)]
    return np.asarray(padded[padded < 2])


def header(lengths: Sequence[int], distances: Sequence[int] = (0,), is_final: bool = True) -> Bits:
    """Return a block's header: a fixed one for FIXED_LENGTHS, and otherwise a dynamic one."""
    if lengths == FIXED_LENGTHS:
        return number(is_final + 2, 3)
    fields = [(is_final + 4, 3), (len(lengths) - 257, 5), (len(distances) - 1, 5), (15, 4)]
    fields += [(0, 3)] * 3 + [(4, 3)] * 16  # every length has 4 bits, and none is repeated
    all_lengths = coded([*lengths, *distances], [4] * 16)
    return np.concatenate([*(number(*field) for field in fields), all_lengths])


def packed(parts: Iterable[Bits]) -> bytes:
    return np.packbits(np.concatenate([*parts]), bitorder="little").tobytes()


def zlib_stream(blocks: bytes, raw: bytes) -> bytes:
    return b"\x78\x9c" + blocks + struct.pack(">I", zlib.adler32(raw))


def one_block(raw: bytes, lengths: Sequence[int]) -> bytes:
    """Return a stream with a single block of literals. Some fast encoders write only one block."""
    literals = coded(np.frombuffer(raw, np.uint8), lengths)
    return zlib_stream(packed((header(lengths), literals, coded([END_OF_BLOCK], lengths))), raw)


def flushed(raw: bytes, step: int, mode: int, *options: Any) -> bytes:
    """Return zlib's stream with a flush every `step` bytes. `options` are `compressobj`'s."""
    packer = zlib.compressobj(*options)
    pieces = (raw[at : at + step] for at in range(0, len(raw), step))
    return b"".join(packer.compress(each) + packer.flush(mode) for each in pieces) + packer.flush()


def png(width: int, height: int, chunks: Iterable[tuple[bytes, bytes]], kind: bytes) -> bytes:
    """Return a PNG with these chunks between IHDR and IEND. `kind` is its depth and colour type."""
    ihdr = struct.pack(">II2s3x", width, height, kind)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in ((b"IHDR", ihdr), *chunks, (b"IEND", b""))
    )
