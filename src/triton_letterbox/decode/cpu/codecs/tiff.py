"""Decoding TIFF with tifffile, or with libtiff for fax, JPEG and YCbCr.

tifffile gives the samples as they are stored.
"""

import io
import logging
import operator
import struct
from contextlib import suppress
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
from triton_letterbox.formats.tiff import (
    ASSOCIATED,
    MOST_FINAL_ZEROS,
    SIGNED,
    STREAM_COMPRESSIONS,
    UNASSOCIATED,
    UNSIGNED,
    read_pieces,
)

logging.getLogger("tifffile").disabled = True  # it would log a few lines for each damaged file
TiffImagePlugin.READ_LIBTIFF = True  # Pillow's own reader takes YCbCr for RGB

# Compressions. tifffile knows many more, and would pass them to codecs of unlisted formats.
_UNCOMPRESSED, _OLD_JPEG = 1, 6
_BY_TIFFFILE = {_UNCOMPRESSED, *STREAM_COMPRESSIONS}
_BY_LIBTIFF = {2, 3, 4, _OLD_JPEG, 7, 32771}  # CCITT and JPEG
_WHITE_IS_ZERO, _YCBCR, _CIE_LAB, _ICC_LAB = 0, 6, 8, 9
_MODELS: dict[int, Model] = {_WHITE_IS_ZERO: "grey", 1: "grey", 2: "rgb", 3: "palette", 5: "cmyk"}
_PHOTOMETRIC, _COLOUR_MAP, _INK_SET = 262, 320, 332
_FINAL_ZEROS = 4  # a stream's own, as in a checksum, when its byte count cannot tell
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
            _correct_byte_counts(data, page)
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
    if page.compression in _BY_LIBTIFF and max(ends) > length + MOST_FINAL_ZEROS:
        raise cut_short("TIFF", length, "the end of its pixels")


def _correct_byte_counts(data: memoryview, page: Any) -> None:
    """Give tifffile the right byte counts of the strips or tiles, where the file's are wrong.

    A count that reaches past the end of the file may also mean a cut. So a compressed piece whose
    count was replaced must decode to exactly its size.
    """
    length = unpadded_length(data)
    pieces = read_pieces(data, length)
    if pieces is None:
        return
    used = len(page.databytecounts)  # tifffile drops any that the picture does not need
    starts, counts = pieces.starts[:used].astype(int), pieces.counts[:used].astype(int)
    if page.compression != _UNCOMPRESSED:
        is_replaced = counts != page.databytecounts
        # A count that is a little too high may also reach into padding, which Zstandard refuses.
        for index in np.flatnonzero(is_replaced | (starts + counts > length)):
            start, size = starts[index], int(pieces.sizes[index])
            if count := _stream_bytes(data[start : start + counts[index]], size, page):
                counts[index] = count
            elif is_replaced[index]:
                raise cut_short("TIFF", length, "the end of its pixels")
    page.databytecounts = tuple(counts.tolist())


def _stream_bytes(room: memoryview, size: int, page: Any) -> int:
    """Return the length of the stream in `room` that decodes to `size` bytes, or else 0."""
    decompress, shortest = tifffile.TIFF.DECOMPRESSORS[page.compression], unpadded_length(room)
    for count in range(shortest, min(shortest + _FINAL_ZEROS, len(room)) + 1):
        with suppress(RuntimeError, ValueError):
            if len(decompress(room[:count], out=size + 1)) == size:  # a spare byte shows excess
                return count
    return 0


def _check_kind(page: Any, header: Header) -> None:
    if page.compression not in _BY_TIFFFILE | _BY_LIBTIFF:
        raise NotImplementedError(f"compression {int(page.compression)}")
    if page.imagedepth != 1 or page.tiledepth != 1:
        raise NotImplementedError("a volume")
    if page.sampleformat != UNSIGNED:
        is_plain = page.compression in _BY_TIFFFILE and page.photometric in _MODELS
        if page.sampleformat != SIGNED or header.bits not in (8, 16, 32, 64) or not is_plain:
            raise NotImplementedError("float samples, or signed ones of this depth or coding")
    if page.bitspersample != header.bits:
        raise NotImplementedError("samples of different depths")
    found = page.imagewidth, page.imagelength, page.samplesperpixel
    if found != (header.width, header.height, header.channels):
        raise ImageError("corrupt", "the TIFF gives two different sizes")


def _by_tifffile(page: Any) -> Raster:
    if _PHOTOMETRIC not in page.tags:
        raise ImageError("corrupt", "the TIFF does not say what its samples mean")
    is_lab = page.photometric in (_CIE_LAB, _ICC_LAB)
    model = _MODELS.get(page.photometric)
    if is_lab and page.bitspersample in (8, 16):
        model = "lab"
    if model is None or page.tags.valueof(_INK_SET, 1) != 1:
        raise NotImplementedError(
            "colours that are not grey, RGB, CMYK, YCbCr, a palette, or CIE Lab of 8 or 16 bits"
        )
    colours = COLOUR_CHANNELS[model]
    if page.samplesperpixel < colours:
        if is_lab:
            raise NotImplementedError("Lab without its a and b")
        raise ImageError("corrupt", "the TIFF has too few samples for its colours")
    samples = _unsigned(_stored(page))
    if page.photometric == _CIE_LAB:  # its a and b are signed, where ICC's are offset
        samples[..., 1:3] ^= 1 << page.bitspersample - 1
    raster = Raster(samples, model, (1 << page.bitspersample) - 1)
    raster.inverted = page.photometric == _WHITE_IS_ZERO
    if model == "palette":
        raster.palette = _palette(page.colormap)
    # OpenCV writes RGBA without saying what the fourth sample is.
    extras = page.extrasamples or (UNASSOCIATED,) * (page.samplesperpixel == colours + 1)
    for channel, meaning in zip(range(colours, page.samplesperpixel), extras, strict=False):
        if meaning in (ASSOCIATED, UNASSOCIATED):
            raster.alpha, raster.premultiplied = channel, meaning == ASSOCIATED
            break
    return raster


def _unsigned(samples: NDArray[Any]) -> NDArray[Any]:
    """Return signed samples as the unsigned ones of the same value and depth.

    Negative ones are refused, since the file does not say which value is black.
    """
    if samples.dtype.kind != "i":
        return samples
    if (lowest := samples.min()) < 0:
        raise ImageError("unsupported", f"TIFF with negative samples, down to {lowest}")
    return samples.view(samples.dtype.str.replace("i", "u"))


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
