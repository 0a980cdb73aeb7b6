"""Reading an image's format, size and orientation from its bytes, without decoding it.

`peek` is the entry point. It calls the `read(data, length, max_pixels)` of the format's module,
where `data` is the file with any zero padding and `length` is its size in bytes without trailing
zeros. A reader returns a `Header` or raises ImageError.
"""

import struct
from collections.abc import Callable
from functools import partial

from triton_letterbox.core.errors import ImageError, too_many_bytes
from triton_letterbox.formats import bmp, gif, heif, jpeg, jpeg2000, mistakes, png, pnm, tiff, webp
from triton_letterbox.formats.header import Header, unpadded_length
from triton_letterbox.formats.signatures import SIGNATURE_BYTES, sniff
from triton_letterbox.formats.text import unwrap

__all__ = ["SIGNATURE_BYTES", "Header", "peek", "sniff", "unwrap"]

_READERS: dict[str, Callable[[memoryview, int, int], Header]] = {
    "JPEG": jpeg.read,
    "PNG": png.read,
    "WebP": webp.read,
    "BMP": bmp.read,
    "TIFF": tiff.read,
    "JPEG 2000": jpeg2000.read,
    "GIF": gif.read,
    "PNM": pnm.read,
    "AVIF": partial(heif.read, "AVIF"),
    "HEIC": partial(heif.read, "HEIC"),
}


def peek(data: memoryview, max_pixels: int, max_bytes: int) -> Header:
    """Return the header of an encoded image, which may be followed by zero padding.

    Raises ImageError for a file that is over a limit, or whose structure shows that it cannot be
    decoded whole. A JPEG is read only up to its first scan.
    """
    # A request pads its files to the length of the longest, so padding must not count as size.
    length = len(data) if data and data[-1] else unpadded_length(data)
    if length == 0:
        raise ImageError("empty", "the file has no bytes, or only zeros")
    if length > max_bytes:
        raise too_many_bytes(length, max_bytes)
    name = "JPEG" if length > 1 and data[0] == 0xFF and data[1] == 0xD8 else sniff(data)
    if name is None:
        raise mistakes.refusal(bytes(data[: mistakes.HEAD_BYTES]), "this is")
    try:
        return _READERS[name](data, length, max_pixels)
    except (struct.error, OverflowError):
        raise ImageError("truncated", f"{name} data ends inside a header") from None
