"""Calling libjpeg-turbo so that it refuses coded data that is cut or damaged.

Left to itself, it invents the pixels that a truncated file lacks.
"""

import re
import zlib
from typing import Any

import imagecodecs
import simplejpeg
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs import jpeg_edits
from triton_letterbox.formats import Header
from triton_letterbox.formats.jpeg_scans import truncated

COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}

_CUT = ("premature end", "marker 0xd9 instead of rst")
_DAMAGE = ("bad huffman code", "bad arithmetic code", "instead of rst", "inconsistent progr")
_SPARE = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


def strict(file: memoryview, header: Header) -> NDArray[Any] | str:
    """Return the 8-bit pixels, or the decoder's complaint about the first oddity that it met."""
    try:
        colour_space = COLOUR_SPACES[header.channels]
        pixels: NDArray[Any] = simplejpeg.decode_jpeg(file, colour_space, strict=True)
        return pixels
    except ValueError as error:
        return str(error)


def lenient(file: memoryview) -> NDArray[Any]:
    """Return the samples at any depth, with whatever is missing filled in."""
    samples: NDArray[Any] = imagecodecs.jpeg8_decode(file)
    return samples


def checked(data: memoryview, header: Header, complaint: str | None = None) -> NDArray[Any]:
    """Return the samples of a JPEG with nothing after it, unless its data is cut or damaged.

    It may lack its end marker. `complaint` is what `strict` said of it, if that has been asked.
    """
    if complaint is None and header.bits == 8:
        result = strict(jpeg_edits.ended(data), header)
        if not isinstance(result, str):
            return result
        complaint = result
    _raise_on_damage(complaint or "", data)
    # The strict decoder stops at the first oddity, however harmless, and reads only 8 bits.
    # So it judges a tidied copy, and the pixels come from a lenient one.
    complaint = _complaint_when_tidied(data, header)
    noisy = digest(lenient(jpeg_edits.with_noise(data))) if complaint else None
    samples = lenient(jpeg_edits.ended(data))
    if noisy is not None and noisy != digest(samples):
        raise truncated(data)
    return samples


def spare_bytes(data: memoryview, header: Header) -> int:
    """Return how many bytes the last block leaves unused at the end of Huffman-coded `data`.

    The figure may be too low, since libjpeg reads ahead. Raises ImageError as `checked` does.
    """
    complaint = _complaint_when_tidied(data, header)
    if found := _SPARE.search(complaint):
        return int(found[1])
    if complaint:
        checked(data, header, complaint)
    return 0


def digest(samples: NDArray[Any]) -> int:
    """Return a checksum with which two pictures can be compared without holding both."""
    return zlib.crc32(samples.data)


def _complaint_when_tidied(data: memoryview, header: Header) -> str:
    result = strict(jpeg_edits.tidied(data), header)
    complaint = result if isinstance(result, str) else ""
    _raise_on_damage(complaint, data)
    return complaint


def _raise_on_damage(complaint: str, data: memoryview) -> None:
    if any(cut in complaint.lower() for cut in _CUT):
        raise truncated(data)
    if any(damage in complaint.lower() for damage in _DAMAGE):
        raise ImageError("corrupt", complaint)
