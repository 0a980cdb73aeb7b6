"""The host memory that the CPU codecs need for one file, from its header. Imports no codec.

`python -m tests.decode.cpu.peak` compares these bounds with what is used.
"""

from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.presets import Colour
from triton_letterbox.core.resizing import (
    ANTIALIASED_BAND_PIXELS,
    LARGEST_TURNED_COPY,
    SUPPORTS,
    goes_down_first,
    margin_of,
    pixel_bytes,
)
from triton_letterbox.core.settings import Settings
from triton_letterbox.formats import Header

_RGB = 3
_BANDS = 8 << 20  # for converting a picture band by band
_BAND_BYTES_PER_COLUMN = 64  # a band is at least one row
_LIBRARIES = 12 << 20  # for those that a worker loads on first use
_TIFF_PIECE_BYTES = 400  # Python objects for each strip or tile


def host_bytes(header: Header, background: Colour | None) -> int:
    """Return an upper bound on the rise in a worker's resident memory during `codecs.picture`.

    It counts the file's own bytes, and not the resized picture.
    """
    fixed = _BANDS + LARGEST_TURNED_COPY * (header.orientation > 4)
    if header.format not in ("JPEG", "PNG"):
        fixed += _LIBRARIES
    file_copies, per_pixel, scratch = _needs(header, background is not None)
    per_column = per_pixel * header.height + _BAND_BYTES_PER_COLUMN
    return fixed + file_copies * header.length + per_column * header.width + scratch


def resizing_bytes(header: Header, at: Placement | None, settings: Settings) -> int:
    """Return the bytes for resizing a picture to a placement, or without one for turning it.

    The result is in the worker and in the serving process at once for a moment.
    """
    if at is None:
        return 2 * _RGB * header.width * header.height
    width, height = min(at.width, settings.width), min(at.height, settings.height)
    result = 2 * pixel_bytes(settings) * width * height
    if settings.filter == "linear":
        return result + _RGB * at.width * at.height * (settings.fit in ("crop", "squash"))
    if settings.filter == "float_linear":
        return result + _BANDS + 2 * _RGB * at.source_width
    longest = max(at.source_width, at.source_height, at.width, at.height)
    if settings.filter == "triangle":
        longest += 2 * margin_of(min(at.scale_x, at.scale_y))
    # Copies of a band on its way through Pillow, and Pillow's table of weights.
    bands = 24 * max(ANTIALIASED_BAND_PIXELS, longest) + 48 * SUPPORTS[settings.filter] * longest
    between = at.source_height * width
    if goes_down_first(at, settings):
        between = at.source_width * height
    return result + _RGB * between + bands + _LIBRARIES


def _needs(header: Header, with_alpha: bool) -> tuple[int, int, int]:
    """Return a codec's copies of the file, its bytes for each pixel, and its other bytes."""
    channels, scratch = header.channels, header.scratch
    sample = 1 << (max(header.bits, 8) - 1).bit_length() - 3  # bytes: 1, 2, 4 or 8
    stored = channels * sample
    match header.format:
        case "JPEG":
            is_ready = header.bits == 8 and channels != 4
            return 3, stored if is_ready else stored + _RGB, scratch
        case "PNG":  # the header does not say whether OpenCV will read it, which copies its result
            return 2, 2 * 4 * sample if with_alpha else _RGB + max(_RGB, channels), scratch
        case "WebP":  # only a simple lossy file, which has no scratch, is sure to have no alpha
            return 1, _RGB + 4 * (with_alpha and scratch > 0), scratch
        case "BMP":
            return 2, 4 + _RGB, 0
        case "GIF":  # the frame, and what would replace it
            return 3, 2 + _RGB, 0
        case "PNM":
            return 1, stored + _RGB, 0
        case "TIFF":  # Pillow holds 4 bytes a pixel, and twice that while it turns them
            bits = header.width * header.height * channels * header.bits
            pieces = channels * (bits // max(8 * scratch, 1) + 1)
            return 3, max(stored + _RGB, 8), 3 * scratch + pieces * _TIFF_PIECE_BYTES
        case "JPEG 2000":  # OpenJPEG has planes of 4 bytes a sample, and one more set for a tile
            planes = channels * (2 if scratch else 1)
            if header.ordinary:
                return 3, 4 * planes + 2 * channels, scratch
            # A palette or YCC is converted into new planes.
            return 3, 4 * (planes + 4) + max(stored, 4) + channels, scratch
        case "AVIF":  # the decoder's planes, RGBA, a copy of that, and Pillow's image
            return 3, 2 * stored + 3 * 4, 10 * scratch
        case _:  # HEIC: the decoder's planes, libheif's copy, and two steps of conversion
            return 3, 3 * max(stored, 3 * sample) + 4, 10 * scratch
