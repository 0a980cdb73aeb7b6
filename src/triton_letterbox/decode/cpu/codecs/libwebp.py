"""Calling the libwebp that Pillow has loaded, so that it decodes straight into our arrays.

Pillow sends every file through libwebp's animation decoder, which clears two RGBA canvases and
copies one to the other, and then copies the result twice more. `first_frame` makes the same checks
as that decoder, so the same files are refused.
"""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint32, c_void_p
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import _webp

# The versions of the structs below. libwebp refuses a call if it has changed them incompatibly.
_DECODER_ABI, _DEMUX_ABI = 0x0209, 0x0107
_CANVAS_WIDTH, _CANVAS_HEIGHT = 1, 2  # values of WebPFormatFeature
_LOSSY = 1  # a value of _Features.format


class _Data(ctypes.Structure):
    """WebPData."""

    _fields_ = (("address", c_void_p), ("size", c_size_t))


class _Features(ctypes.Structure):
    """WebPBitstreamFeatures."""

    _fields_ = (
        *((name, c_int) for name in ("width", "height", "has_alpha", "has_animation", "format")),
        ("padding", c_uint32 * 5),
    )


class _Iterator(ctypes.Structure):
    """WebPIterator."""

    _fields_ = (
        *((name, c_int) for name in ("number", "count", "left", "top", "width", "height")),
        *((name, c_int) for name in ("duration", "dispose_method", "is_complete")),
        ("fragment", _Data),
        *((name, c_int) for name in ("has_alpha", "blend_method")),
        ("padding", c_uint32 * 2),
        ("private", c_void_p),
    )


_INPUT, _OUTPUT = (c_void_p, c_size_t), (c_void_p, c_size_t, c_int)  # address, size and pitch
# Function: the types of its result and of its arguments.
_FUNCTIONS = {
    "WebPGetFeaturesInternal": (c_int, (*_INPUT, c_void_p, c_int)),
    "WebPDemuxInternal": (c_void_p, (c_void_p, c_int, c_void_p, c_int)),
    "WebPDemuxGetI": (c_uint32, (c_void_p, c_int)),
    "WebPDemuxGetFrame": (c_int, (c_void_p, c_int, c_void_p)),
    "WebPDemuxReleaseIterator": (None, (c_void_p,)),
    "WebPDemuxDelete": (None, (c_void_p,)),
    "WebPDecodeRGBInto": (c_void_p, (*_INPUT, *_OUTPUT)),
    "WebPDecodeRGBAInto": (c_void_p, (*_INPUT, *_OUTPUT)),
    "WebPDecodeYUVInto": (c_void_p, (*_INPUT, *_OUTPUT * 3)),
}


@functools.cache
def _library() -> ctypes.CDLL:
    # A symbol is also looked up in the libraries that Pillow's module depends on.
    library = ctypes.CDLL(_webp.__file__)
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def is_available() -> bool:
    """Return whether the functions can be called. A Pillow that links them in may hide them."""
    try:
        _library()
    except (AttributeError, OSError):
        return False
    return True


class Frame(NamedTuple):
    """The picture of a still WebP, or the first frame of an animation.

    Attributes:
        stream: the part of the file that holds its pixels.
        canvas_width, canvas_height: the size of the whole picture.
        left, top, width, height: the part of that which the frame covers.
        has_alpha: whether the file says that it has transparency.
        is_lossy_still: whether it is stored as Y, U and V planes that cover the whole picture.
    """

    stream: NDArray[np.uint8]
    canvas_width: int
    canvas_height: int
    left: int
    top: int
    width: int
    height: int
    has_alpha: bool
    is_lossy_still: bool


def first_frame(data: memoryview) -> Frame:
    """Check the chunks of a whole file, and find its first frame. Raises ValueError."""
    library, file = _library(), np.frombuffer(data, np.uint8)
    address, features, found = file.ctypes.data, _Features(), _Iterator()
    if library.WebPGetFeaturesInternal(address, len(file), byref(features), _DECODER_ABI):
        raise ValueError("libwebp refuses its header")
    demuxer = library.WebPDemuxInternal(byref(_Data(address, len(file))), False, None, _DEMUX_ABI)
    if not demuxer:
        raise ValueError("libwebp refuses its chunks")
    try:
        if not library.WebPDemuxGetFrame(demuxer, 1, byref(found)):
            raise ValueError("it has no frame")
        start = found.fragment.address - address
        return Frame(
            file[start : start + found.fragment.size],
            library.WebPDemuxGetI(demuxer, _CANVAS_WIDTH),
            library.WebPDemuxGetI(demuxer, _CANVAS_HEIGHT),
            found.left,
            found.top,
            found.width,
            found.height,
            has_alpha=bool(features.has_alpha),
            is_lossy_still=features.format == _LOSSY and not features.has_animation,
        )
    finally:
        library.WebPDemuxReleaseIterator(byref(found))
        library.WebPDemuxDelete(demuxer)


def decode_into(frame: Frame, *targets: NDArray[np.uint8]) -> None:
    """Fill one array [height, width, 3 or 4] with RGB or RGBA, or three planes with Y, U and V.

    The rows of an array may lie apart, as in a rectangle of a larger one. Raises ValueError.
    """
    stream, features, library = frame.stream, _Features(), _library()
    arguments = [stream.ctypes.data, len(stream)]
    # A smaller picture would leave old memory in the arrays.
    library.WebPGetFeaturesInternal(*arguments, byref(features), _DECODER_ABI)
    if (features.height, features.width) != targets[0].shape[:2]:
        raise ValueError("its frame gives two different sizes")
    for target in targets:
        pitch = target.strides[0]
        arguments += target.ctypes.data, pitch * (len(target) - 1) + target[0].nbytes, pitch
    if len(targets) == 3:
        function = library.WebPDecodeYUVInto
    else:
        has_alpha = targets[0].shape[2] == 4
        function = library.WebPDecodeRGBAInto if has_alpha else library.WebPDecodeRGBInto
    if not function(*arguments):
        raise ValueError("libwebp refuses its picture data")
