"""One file to RGB pixels on the CPU, by whichever library is right for its format."""

import io
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import (
    BmpImagePlugin,
    Image,
    Jpeg2KImagePlugin,
    JpegImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from triton_letterbox.errors import ImageError
from triton_letterbox.geometry import Placement
from triton_letterbox.headers import Header, png
from triton_letterbox.headers.header import cut_short
from triton_letterbox.headers.ifd import ORIENTATION
from triton_letterbox.headers.jpeg import END_MARKER
from triton_letterbox.pictures import HostPicture
from triton_letterbox.render.cpu import resize
from triton_letterbox.settings import Colour

# Named outright, so that no other plug-in sees the bytes and Image.open's size limit is not met.
_PILLOW_READERS: dict[str, Any] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "TIFF": TiffImagePlugin.TiffImageFile,
    "JPEG 2000": Jpeg2KImagePlugin.Jpeg2KImageFile,
}
_JPEG_CUT = ("premature end", "marker 0xd9 instead of rst")
_JPEG_DAMAGE = ("bad huffman code", "bad arithmetic code", "instead of rst", "inconsistent progr")
_PROBE_BYTES = 4096
_PNG_LONGEST_SIDE = 1_000_000  # libpng's limit
_PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND"}


def picture(
    data: memoryview, header: Header, placement: Placement, background: Colour | None
) -> HostPicture | ImageError:
    """The file's picture, upright and resized, or why it has none."""
    try:
        pixels, orientation = decode(data, header)
        height, width = pixels.shape[:2]
        decoded = replace(header, width=width, height=height, orientation=orientation)
        if decoded.upright_size != header.upright_size:
            return ImageError(
                "corrupt", f"the {header.format} decodes to another size than it gives"
            )
        return resize(pixels, orientation, placement)
    except Exception as error:  # codecs raise all kinds on damaged files
        return as_image_error(error, header)


def decode(data: memoryview, header: Header) -> tuple[NDArray[Any], int]:
    """RGB bytes [height, width, 3], and the orientation that is still to be applied."""
    if header.format == "JPEG":
        return _jpeg(data, header), header.orientation
    if header.format == "PNG":
        return _png(data, header), header.orientation
    # Pillow turns a TIFF upright by itself.
    return _pillow(data, header), 1 if header.format == "TIFF" else header.orientation


def _jpeg(data: memoryview, header: Header) -> NDArray[Any]:
    """Strict libjpeg-turbo, because every lenient decoder paints the missing part of a cut file."""
    ended = data[-2:] == END_MARKER
    try:
        pixels: NDArray[Any] = simplejpeg.decode_jpeg(
            data if ended else b"".join((data, END_MARKER)), strict=True
        )
        return pixels
    except ValueError as error:
        complaint = str(error)
    if any(cut in complaint.lower() for cut in _JPEG_CUT):
        raise cut_short("JPEG", len(data) - (data[-1] == 0), "the last block")
    if any(damage in complaint.lower() for damage in _JPEG_DAMAGE):
        raise ImageError("corrupt", complaint)
    if not ended:  # the strict pass stopped early, so nothing shows that the data is complete
        raise cut_short("JPEG", len(data) - (data[-1] == 0), "the end marker")
    return _odd_jpeg(data, header)


def _odd_jpeg(data: memoryview, header: Header) -> NDArray[Any]:
    """A JPEG with a harmless oddity, which stops the strict pass before it could see a cut.

    Zeros before the end marker change the picture only if the decoder had run out of data.
    """
    pixels = _pillow(data, header)
    longer = b"".join((bytes(data[:-2]).rstrip(b"\xff"), bytes(_PROBE_BYTES), END_MARKER))
    if not np.array_equal(pixels, _pillow(memoryview(longer), header)):
        raise cut_short("JPEG", len(data) - 2, "the last block")
    return pixels


def _png(data: memoryview, header: Header) -> NDArray[Any]:
    """libpng, which unlike Pillow checks the pixel chunks' checksums and counts the rows."""
    if max(header.width, header.height) > _PNG_LONGEST_SIDE:
        raise ImageError("unsupported", f"PNG with a side of over {_PNG_LONGEST_SIDE:,} pixels")
    kept = (data[start:end] for kind, start, end in png.chunks(data) if kind in _PNG_PIXEL_CHUNKS)
    return _opencv(memoryview(b"".join((png.SIGNATURE, *kept))), header)


def _opencv(data: memoryview, header: Header) -> NDArray[Any]:
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    if pixels is None:
        raise ImageError("corrupt", f"the {header.format}'s pixel data does not decode")
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)


def _pillow(data: memoryview, header: Header) -> NDArray[Any]:
    try:
        image = _PILLOW_READERS[header.format](io.BytesIO(data))
    except (SyntaxError, NotImplementedError) as error:
        raise ImageError("unsupported", f"this kind of {header.format}: {error}") from None
    with image:
        # The limits were checked against our reading of the header, so Pillow's must agree.
        if sorted(image.size) != sorted((header.width, header.height)):
            raise ImageError("corrupt", f"the {header.format} gives two different sizes")
        if image.mode in ("I", "F", "LAB", "I;16S"):
            raise ImageError("unsupported", f"{header.format} with signed, float or Lab samples")
        tags = {}
        if header.format == "TIFF":
            tags = image.tag_v2
            image.getexif()[ORIENTATION] = header.orientation  # or Pillow would also ask XMP
        if not image.mode.startswith("I;16"):
            if header.deep:  # Pillow rounds the brightest samples up to 256, and so to black
                return _opencv(data, header)
            return np.asarray(image.convert("RGB"))
        # Pillow's own conversion would clip deep grey to white.
        bits = tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
        grey = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
        if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:
            grey = 255 - grey
        return np.dstack((grey, grey, grey))


def as_image_error(error: Exception, header: Header) -> ImageError:
    """Whatever a codec raised on one file, as that file's error."""
    if isinstance(error, ImageError):
        return ImageError(error.code, error.message)  # without the traceback, which holds pixels
    if isinstance(error, MemoryError) or getattr(error, "code", None) == cv2.Error.StsNoMem:
        return ImageError("out_of_memory", f"no host memory for {header.width} x {header.height}")
    if isinstance(error, Image.DecompressionBombError):
        return ImageError("too_large", str(error))
    code: Any = "truncated" if "truncated" in str(error).lower() else "corrupt"
    return ImageError(code, f"the {header.format} does not decode: {error}")
