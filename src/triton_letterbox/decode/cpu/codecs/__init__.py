"""One file to RGB pixels on the CPU, by whichever library is right for its format."""

import importlib
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import Code, ImageError
from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.pictures import HostPicture
from triton_letterbox.core.resizing import linear
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu.codecs.raster import Raster, to_pixels
from triton_letterbox.formats import Header

# Imported on first use, so that a worker starts quickly. Each has the function
# `decode(data, header, with_alpha) -> Raster`, which may leave alpha out unless it is asked for.
_MODULES = {
    "JPEG": "jpeg",
    "PNG": "png",
    "WebP": "pillow",
    "BMP": "pillow",
    "TIFF": "tiff",
    "JPEG 2000": "jpeg2000",
    "GIF": "gif",
    "PNM": "pnm",
    "AVIF": "avif",
    "HEIC": "heic",
}


def picture(
    data: memoryview, header: Header, placement: Placement, settings: Settings
) -> HostPicture | ImageError:
    """The file's picture, upright and resized, or why it has none."""
    try:
        module = importlib.import_module(f"{__name__}.{_MODULES[header.format]}")
        raster: Raster = module.decode(data, header, settings.background is not None)
        orientation = raster.orientation or header.orientation
        height, width = raster.samples.shape[:2]
        decoded = replace(header, width=width, height=height, orientation=orientation)
        if decoded.upright_size != header.upright_size:
            return ImageError(
                "corrupt", f"the {header.format} decodes to another size than it gives"
            )
        pixels = to_pixels(raster, settings.background)
        del raster
        pixels = _resized(pixels, orientation, placement, settings)
        return HostPicture(max(placement.left, 0), max(placement.top, 0), pixels)
    except Exception as error:  # codecs raise all kinds on damaged files
        return _as_image_error(error, header)


def _resized(
    pixels: NDArray[np.uint8], orientation: int, at: Placement, settings: Settings
) -> NDArray[np.uint8]:
    """The part that is on the canvas, as C-contiguous RGB."""
    shown = at.shown(settings.width, settings.height)
    if settings.filter == "linear":
        pixels = linear.resize(pixels, orientation, at.width, at.height)[shown]
    else:
        from triton_letterbox.core.resizing import antialias

        pixels = antialias.resize(pixels, orientation, at, shown, settings.filter == "triangle")
    if pixels.shape[2] == 1:
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB), np.uint8)
    return np.ascontiguousarray(pixels)


def _as_image_error(error: Exception, header: Header) -> ImageError:
    """Whatever a codec raised on one file, as that file's error."""
    if isinstance(error, ImageError):
        return ImageError(error.code, error.message)  # without the traceback, which holds pixels
    complaint = " ".join(str(error).split())
    if (
        isinstance(error, MemoryError)
        or getattr(error, "code", None) == cv2.Error.StsNoMem
        or any(words in complaint.lower() for words in ("out of memory", "insufficient memory"))
    ):
        return ImageError("out_of_memory", f"no host memory for {header.width} x {header.height}")
    if isinstance(error, ImportError):
        return ImageError("unsupported", f"the {header.format} library does not load: {complaint}")
    if isinstance(error, NotImplementedError) or complaint.lower().startswith("unsupported"):
        return ImageError("unsupported", f"this kind of {header.format}: {complaint}")
    code: Code = "truncated" if "truncated" in complaint.lower() else "corrupt"
    return ImageError(code, f"the {header.format} does not decode: {complaint}")
