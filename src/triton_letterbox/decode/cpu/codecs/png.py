"""Decoding PNG with libdeflate and libspng for the usual kinds, and OpenCV's libpng otherwise."""

import struct
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.resizing import bands
from triton_letterbox.decode.cpu.codecs.buffers import joined
from triton_letterbox.decode.cpu.codecs.raster import Banded, Raster, plain
from triton_letterbox.formats import Header
from triton_letterbox.formats.header import cut_short, unpadded_length
from triton_letterbox.formats.png import (
    GREY,
    GREY_ALPHA,
    PALETTE,
    RGB,
    RGBA,
    SIGNATURE,
    chunks,
    is_cgbi,
)

_LONGEST_SIDE = 1_000_000  # libpng's limit
_USUAL_CHANNELS = {GREY: 1, RGB: 3, RGBA: 4}
_SUB, _LAST_FILTER = 1, 4
_IHDR = struct.Struct(">IIBB3s")
_NOT_INTERLACED = bytes(3)
_ZLIB_HEADER = b"\x78\x9c"
_INFLATE_STEP = 1 << 12  # deflate expands these bytes to at most about 4 MB


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Return a PNG's 8-bit or 16-bit samples. Transparency may be dropped unless `with_alpha`."""
    if max(header.width, header.height) > _LONGEST_SIDE:
        raise ImageError("unsupported", f"PNG with a side of over {_LONGEST_SIDE:,} pixels")
    try:
        return (_cgbi_raster if is_cgbi(data) else _raster)(data, header, with_alpha)
    except ImageError as error:
        if error.code == "corrupt" and all(kind != b"IEND" for kind, _, _ in chunks(data)):
            raise cut_short("PNG", unpadded_length(data), "the end of its pixels") from None
        raise


def _cgbi_raster(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Decode Apple's CgBI, which stores premultiplied BGR or BGRA without zlib's framing."""
    ihdr = next(_checked(data, {b"IHDR"}))
    _, _, bits, kind, _ = _IHDR.unpack(ihdr[8:-4])
    if bits != 8 or kind not in (RGB, RGBA):
        raise ImageError("unsupported", "CgBI, Apple's PNG, other than 8-bit RGB or RGBA")
    stream = joined((chunk[8:-4] for chunk in _checked(data, {b"IDAT"})), len(data))
    # The rows of interlacing have fewer than 2 filter bytes for each of the picture's.
    checksum = _adler32(stream, header.height * (2 + header.width * header.channels) + 8)
    idat = _chunk(b"IDAT", b"".join((_ZLIB_HEADER, stream, checksum)))
    del stream
    standard = memoryview(b"".join((SIGNATURE, ihdr, idat)))
    del idat
    bgr = _raster(standard, header, with_alpha).samples
    order = [2, 1, 0, 3][: bgr.shape[2]]
    height, width, channels = bgr.shape
    raster = plain(Banded((height, width, channels), lambda rows: bgr[rows].take(order, axis=2)))
    raster.premultiplied = True
    return raster


def _adler32(stream: memoryview, most_bytes: int) -> bytes:
    """Return zlib's checksum for a raw deflate stream, which must hold at most `most_bytes`."""
    inflater, checksum = zlib.decompressobj(-zlib.MAX_WBITS), zlib.adler32(b"")
    with suppress(zlib.error):
        for at in range(0, len(stream), _INFLATE_STEP):
            piece = inflater.decompress(stream[at : at + _INFLATE_STEP])
            checksum = zlib.adler32(piece, checksum)
            if (most_bytes := most_bytes - len(piece)) < 0:
                break
            if inflater.eof:
                return struct.pack(">I", checksum)
    raise ImageError("corrupt", "the CgBI PNG's pixel data does not decode")


def _raster(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    _, _, bits, kind, methods = _IHDR.unpack(next(_checked(data, {b"IHDR"}))[8:-4])
    transparency = next(_checked(data, {b"tRNS"}), None) if with_alpha else None
    samples = None
    if bits == 8 and kind in _USUAL_CHANNELS and methods == _NOT_INTERLACED:
        samples = _by_libdeflate(data, header, kind)
    if samples is None:
        is_transparent = transparency is not None or kind in (GREY_ALPHA, RGBA)
        samples = _by_opencv(data, kind, with_alpha and is_transparent)
    raster = plain(samples, int(np.iinfo(samples.dtype).max))
    if transparency is not None and kind in (GREY, RGB):
        full = (1 << bits) - 1
        key = np.frombuffer(transparency[8:-4], ">u2").tolist()
        if len(key) == _USUAL_CHANNELS[kind]:
            raster.key = tuple((value & full) * (raster.maximum // full) for value in key)
    return raster


def _checked(data: memoryview, kinds: Collection[bytes]) -> Iterator[memoryview]:
    """Yield each whole chunk whose type is in `kinds`, after verifying its checksum."""
    for kind, start, end in chunks(data):
        if kind in kinds:
            if _checksum(data[start + 4 : end - 4]) != data[end - 4 : end]:
                raise ImageError("corrupt", f"the PNG chunk at byte {start} fails its checksum")
            yield data[start:end]


def _checksum(body: bytes | memoryview) -> bytes:
    return struct.pack(">I", imagecodecs.deflate_crc32(body))


def _chunk(kind: bytes, payload: bytes) -> bytes:
    body = kind + payload
    return b"".join((struct.pack(">I", len(payload)), body, _checksum(body)))


def _by_libdeflate(data: memoryview, header: Header, kind: int) -> NDArray[Any] | None:
    """Return the samples [H, W, channels] of an 8-bit PNG that is not interlaced.

    Returns None if the pixel data is irregular in any way, so that libpng decides.
    """
    height, width, channels = header.height, header.width, _USUAL_CHANNELS[kind]
    stream = joined((chunk[8:-4] for chunk in _checked(data, {b"IDAT"})), len(data))
    buffer = np.empty(height * (1 + width * channels), np.uint8)
    try:
        if not stream or len(imagecodecs.deflate_decode(stream, out=buffer.data)) != len(buffer):
            return None
    except imagecodecs.DeflateError:
        return None
    filtered = buffer.reshape(height, -1)
    if filtered[:, 0].max() > _LAST_FILTER:
        return None
    # Without their filter bytes the rows fit the same buffer, behind those still to be read.
    samples = buffer[: height * width * channels].reshape(height, width, channels)
    above = np.zeros(1 + width * channels, np.uint8)
    for rows in bands(height, width // 2 + 1):
        band = filtered[rows]
        if (band[:, 0] == _SUB).all():  # as OpenCV writes them
            samples[rows] = imagecodecs.delta_decode(
                band[:, 1:].reshape(-1, width, channels), axis=1
            )
        else:
            samples[rows] = _unfiltered(np.vstack((above, band)), width, kind)[1:]
        above[1:] = samples[rows.stop - 1].ravel()
    return samples


def _unfiltered(band: NDArray[Any], width: int, kind: int) -> NDArray[Any]:
    """Undo the row filters of `band`, and return its samples [rows, width, channels].

    libspng accepts only a whole PNG, so the rows are wrapped in one that needs no inflating.
    """
    file = (
        SIGNATURE,
        _chunk(b"IHDR", _IHDR.pack(width, len(band), 8, kind, _NOT_INTERLACED)),
        _chunk(b"IDAT", imagecodecs.deflate_encode(band.ravel().data, 0)),
        _chunk(b"IEND", b""),
    )
    return np.asarray(imagecodecs.spng_decode(b"".join(file))).reshape(len(band), width, -1)


def _by_opencv(data: memoryview, kind: int, with_alpha: bool) -> NDArray[Any]:
    """Decode with OpenCV. It gets only the pixel chunks, so it neither rotates nor animates."""
    kinds = {b"IHDR", b"PLTE", b"IDAT"}
    if with_alpha and kind == PALETTE:
        kinds.add(b"tRNS")

    def pieces() -> Iterator[bytes | memoryview]:
        yield SIGNATURE
        yield from _checked(data, kinds)
        yield _chunk(b"IEND", b"")

    file = np.frombuffer(joined(pieces(), len(data) + 12), np.uint8)
    samples = cv2.imdecode(file, cv2.IMREAD_UNCHANGED if with_alpha else cv2.IMREAD_COLOR)
    if samples is None:
        raise ImageError("corrupt", "the PNG's pixel data does not decode")
    if samples.ndim == 2:
        return samples
    swap = cv2.COLOR_BGR2RGB if samples.shape[2] == 3 else cv2.COLOR_BGRA2RGBA
    return cv2.cvtColor(samples, swap, dst=samples)
