"""JPEG, by libjpeg-turbo: strictly, because a lenient decoder paints what a cut file lacks."""

import zlib
from typing import Any

import imagecodecs
import simplejpeg
from numpy.typing import NDArray

from triton_letterbox.decoders.codecs import jpeg_edits
from triton_letterbox.decoders.codecs.raster import Raster, plain
from triton_letterbox.errors import ImageError
from triton_letterbox.headers import Header
from triton_letterbox.headers.header import cut_short

_CUT = ("premature end", "marker 0xd9 instead of rst")
_DAMAGE = ("bad huffman code", "bad arithmetic code", "instead of rst", "inconsistent progr")
_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    if header.channels not in _COLOUR_SPACES:
        raise NotImplementedError(f"{header.channels} components")
    if header.bits == 8 and (pixels := _strict(jpeg_edits.ended(data), "RGB", data)) is not None:
        return plain(pixels)
    # The strict decoder stops at the first oddity, however harmless, and reads only 8 bits.
    # So it judges a tidied copy, and the pixels come from a lenient one.
    is_whole = _strict(jpeg_edits.tidied(data), _COLOUR_SPACES[header.channels], data) is not None
    probed = None if is_whole else zlib.crc32(_lenient(jpeg_edits.with_noise(data)))
    samples = _lenient(jpeg_edits.ended(data))
    if probed is not None and probed != zlib.crc32(samples):
        raise _cut_short(data)
    maximum = (1 << header.bits) - 1
    if header.channels == 4:  # stored as Adobe does, which OpenCV and Pillow also assume
        return Raster(samples, "cmyk", maximum, inverted=True)
    return plain(samples, maximum)


def _strict(file: memoryview, colour_space: str, original: memoryview) -> NDArray[Any] | None:
    """The pixels, or None if something other than damage stopped the decoder."""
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
