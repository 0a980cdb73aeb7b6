"""Decoding TIFF with tifffile, or with libtiff for fax, JPEG and YCbCr.

tifffile gives the samples as they are stored.
"""

import io
import logging
import operator
import struct
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import TiffImagePlugin

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs.pillow import open_as, raster_of
from triton_letterbox.decode.cpu.codecs.raster import COLOUR_CHANNELS, Model, Raster
from triton_letterbox.formats import Header
from triton_letterbox.formats.header import cut_short, unpadded_length
from triton_letterbox.formats.ifd import ORIENTATION, read_tags

logging.getLogger("tifffile").disabled = True  # it would log a few lines for each damaged file
TiffImagePlugin.READ_LIBTIFF = True  # Pillow's own reader takes YCbCr for RGB

# Compressions. tifffile knows many more, and would pass them to codecs of unlisted formats.
_BY_TIFFFILE = {1, 5, 8, 32773, 32946, 34925, 50000}  # none, LZW, deflate, PackBits, LZMA, Zstd
_BY_LIBTIFF = {2, 3, 4, 6, 7, 32771}  # CCITT and JPEG
_UNCOMPRESSED = 1
_MOST_FINAL_ZEROS = 256  # in compressed data; PackBits has literal runs of up to 128 bytes
_WHITE_IS_ZERO, _YCBCR = 0, 6
_MODELS: dict[int, Model] = {_WHITE_IS_ZERO: "grey", 1: "grey", 2: "rgb", 3: "palette", 5: "cmyk"}
_PHOTOMETRIC, _COLOUR_MAP, _INK_SET = 262, 320, 332
_ASSOCIATED, _UNASSOCIATED = 1, 2
_TRANSPOSED = 5  # of the orientations
_READ_BYTES = 1 << 20


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Return the samples of a TIFF's first page."""
    # The flags stop it from reading further pages of microscope files.
    flags: dict[str, Any] = {"is_lsm": False, "is_ndpi": False, "is_scanimage": False}
    with tifffile.TiffFile(io.BytesIO(data), **flags) as file:
        page: Any = file.pages.first
        _check_ending(data, page, file.tiff)
        _check_kind(page, header)
        if page.compression not in _BY_LIBTIFF:
            if page.photometric != _YCBCR:
                return _by_tifffile(page)
            if page.subsampling == (1, 1):
                _stored(page)  # raises on damage, which libtiff's YCbCr reader passes over
    image = open_as(TiffImagePlugin.TiffImageFile, data, header)
    # Pillow has already chosen the rotated size. With exif=false, it must therefore transpose the
    # picture, and the raster's orientation transposes it back.
    is_undone = header.orientation == 1 and image.size != (header.width, header.height)
    # Always set, or Pillow would also ask XMP.
    image.getexif()[ORIENTATION] = _TRANSPOSED if is_undone else header.orientation
    raster = raster_of(image, with_alpha)
    raster.orientation = _TRANSPOSED if is_undone else 1
    return raster


def _check_ending(data: memoryview, page: Any, variant: Any) -> None:
    """Raise ImageError for the truncations that the header's reader does not detect.

    Those are a lost palette, and zero padding in the place of lost data.
    """
    length = unpadded_length(data)
    (tags,) = struct.unpack_from(variant.tagnoformat, data, page.offset)
    if page.offset + variant.tagnosize + (tags - 1) * variant.tagsize + 4 >= length:
        raise cut_short("TIFF", length, "the end of its directory")
    try:
        read_tags(data, {_COLOUR_MAP})
    except struct.error:
        raise cut_short("TIFF", length, "the end of its palette") from None
    ends = map(operator.add, page.dataoffsets, page.databytecounts)
    if page.compression != _UNCOMPRESSED and max(ends) > length + _MOST_FINAL_ZEROS:
        raise cut_short("TIFF", length, "the end of its pixels")


def _check_kind(page: Any, header: Header) -> None:
    if page.compression not in _BY_TIFFFILE | _BY_LIBTIFF:
        raise NotImplementedError(f"compression {int(page.compression)}")
    if page.imagedepth != 1 or page.tiledepth != 1 or page.sampleformat != 1:
        raise NotImplementedError("a volume, or signed or float samples")
    if page.bitspersample != header.bits:
        raise NotImplementedError("samples of different depths")
    found = page.imagewidth, page.imagelength, page.samplesperpixel
    if found != (header.width, header.height, header.channels):
        raise ImageError("corrupt", "the TIFF gives two different sizes")


def _by_tifffile(page: Any) -> Raster:
    if _PHOTOMETRIC not in page.tags:
        raise ImageError("corrupt", "the TIFF does not say what its samples mean")
    model = _MODELS.get(page.photometric)
    if model is None or page.tags.valueof(_INK_SET, 1) != 1:
        raise NotImplementedError("colours that are not grey, RGB, CMYK, YCbCr or a palette")
    colours = COLOUR_CHANNELS[model]
    if page.samplesperpixel < colours:
        raise ImageError("corrupt", "the TIFF has too few samples for its colours")
    raster = Raster(_stored(page), model, (1 << page.bitspersample) - 1)
    raster.inverted = page.photometric == _WHITE_IS_ZERO
    if model == "palette":
        raster.palette = _palette(page.colormap)
    # OpenCV writes RGBA without saying what the fourth sample is.
    extras = page.extrasamples or (_UNASSOCIATED,) * (page.samplesperpixel == colours + 1)
    for channel, meaning in zip(range(colours, page.samplesperpixel), extras, strict=False):
        if meaning in (_ASSOCIATED, _UNASSOCIATED):
            raster.alpha, raster.premultiplied = channel, meaning == _ASSOCIATED
            break
    return raster


def _stored(page: Any) -> NDArray[Any]:
    """Return the page's samples as they are stored, [height, width, channels]."""
    if not all(page.dataoffsets) or not all(page.databytecounts):  # tifffile would leave it black
        raise ImageError("corrupt", "a strip or tile of the TIFF has no data")
    planes: NDArray[Any] = page.asarray(squeeze=False, maxworkers=1, buffersize=_READ_BYTES)
    samples = planes[0, 0] if len(planes) == 1 else np.moveaxis(planes[:, 0, ..., 0], 0, 2)
    return samples.view(np.uint8) if samples.dtype == bool else samples


def _palette(colormap: NDArray[Any] | None) -> NDArray[np.uint8]:
    if colormap is None:
        raise ImageError("corrupt", "the TIFF lacks its palette")
    # Some writers store 8-bit colours. libtiff tells them apart in the same way.
    return (colormap >> 8 if colormap.max() > 255 else colormap).T.astype(np.uint8, order="C")
