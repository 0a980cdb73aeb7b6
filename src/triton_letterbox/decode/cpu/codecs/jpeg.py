"""Decoding JPEG with libjpeg-turbo.

Decoding is strict, because a lenient decoder invents the pixels that a truncated file lacks.
"""

import zlib
from contextlib import suppress
from typing import Any

import imagecodecs
import simplejpeg
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs import jpeg_edits
from triton_letterbox.decode.cpu.codecs.buffers import joined
from triton_letterbox.decode.cpu.codecs.raster import Raster, plain
from triton_letterbox.formats import Header
from triton_letterbox.formats.header import cut_short
from triton_letterbox.formats.jpeg import END_MARKER

_CUT = ("premature end", "marker 0xd9 instead of rst")
_DAMAGE = ("bad huffman code", "bad arithmetic code", "instead of rst", "inconsistent progr")
_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Return a JPEG's grey, RGB or CMYK samples. Raises ImageError if it is cut or damaged."""
    if header.channels not in _COLOUR_SPACES:
        raise NotImplementedError(f"{header.channels} components")
    if data[-2:] != END_MARKER and jpeg_edits.is_arithmetic(data):
        samples = _unended_arithmetic(data, header)
    elif data[-1] == 0 and data[-2] != 0xFF:
        samples = _ending_in_zero(data, header)
    else:
        samples = _samples(data, header)
    maximum = (1 << header.bits) - 1
    if header.channels == 4:  # stored as Adobe does, which OpenCV and Pillow also assume
        return Raster(samples, "cmyk", maximum, inverted=True)
    return plain(samples, maximum)


def _unended_arithmetic(data: memoryview, header: Header) -> NDArray[Any]:
    """Decode an arithmetic-coded JPEG that has no end marker, unless it is truncated.

    The decoder reads zeros past the end without an error. It reads many only after a cut, so only
    then does noise in their place change the picture.
    """
    noisy = _digest(_lenient(jpeg_edits.with_noise_beyond(data)))
    with suppress(ImageError):  # those zeros may also form a bad code
        samples = _samples(data, header)
        if noisy == _digest(samples):
            return samples
    raise _cut_short(data)


def _ending_in_zero(data: memoryview, header: Header) -> NDArray[Any]:
    """Decode a JPEG whose last byte is a zero that may be either padding or data.

    Encoders fill the last byte up with ones, so a zero that is data matters to its last bit.
    """
    with suppress(ImageError):
        return _samples(data[:-1], header)
    with_one = None
    with suppress(ImageError):
        with_one = _digest(_samples(joined((data[:-1], b"\1", END_MARKER), len(data) + 2), header))
    samples = _samples(data, header)
    if with_one == _digest(samples):
        raise _cut_short(data)
    return samples


def _samples(data: memoryview, header: Header) -> NDArray[Any]:
    """Decode with the strict decoder if possible, or else leniently after a check for cuts."""
    colour_space = _COLOUR_SPACES[header.channels]
    if header.bits == 8:
        pixels = _strict(jpeg_edits.ended(data), colour_space, data)
        if pixels is not None:
            return pixels
    # The strict decoder stops at the first oddity, however harmless, and reads only 8 bits.
    # So it judges a tidied copy, and the pixels come from a lenient one.
    is_whole = _strict(jpeg_edits.tidied(data), colour_space, data) is not None
    noisy = None if is_whole else _digest(_lenient(jpeg_edits.with_noise(data)))
    samples = _lenient(jpeg_edits.ended(data))
    if noisy is not None and noisy != _digest(samples):
        raise _cut_short(data)
    return samples


def _digest(samples: NDArray[Any]) -> int:
    """Return a checksum with which two pictures can be compared without holding both."""
    return zlib.crc32(samples.data)


def _strict(file: memoryview, colour_space: str, original: memoryview) -> NDArray[Any] | None:
    """Return the pixels, or None if something other than damage stopped the decoder."""
    try:
        pixels: NDArray[Any] = simplejpeg.decode_jpeg(file, colour_space, strict=True)
        return pixels
    except ValueError as error:
        complaint = str(error)
    if any(cut in complaint.lower() for cut in _CUT):
        raise _cut_short(original)
    if any(damage in complaint.lower() for damage in _DAMAGE):
        raise ImageError("corrupt", complaint)
    return None


def _lenient(file: memoryview) -> NDArray[Any]:
    samples: NDArray[Any] = imagecodecs.jpeg8_decode(file)
    return samples


def _cut_short(data: memoryview) -> ImageError:
    return cut_short("JPEG", len(data) - (data[-1] == 0), "the last block")
