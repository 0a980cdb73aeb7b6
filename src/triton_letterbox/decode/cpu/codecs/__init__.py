"""One file to RGB pixels on the CPU, by whichever library is right for its format."""

import importlib
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import resizing
from triton_letterbox.core.errors import Code, ImageError
from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.pictures import HostPicture
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu.codecs.raster import Raster, to_pixels
from triton_letterbox.formats import Header

# Each format's module is imported on first use, so that a worker starts quickly. It has the
# function `decode(data, header, with_alpha) -> Raster`, which may omit alpha unless asked for it.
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
    data: memoryview, header: Header, resize_to: Placement | None, settings: Settings
) -> HostPicture | ImageError:
    """Return a file's upright picture, resized if there is a placement, or why it has none."""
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
        if resize_to is None:
            return HostPicture(_as_rgb(resizing.upright(pixels, orientation)))
        pixels = resizing.resize(pixels, orientation, resize_to, settings)
        return HostPicture(_as_rgb(pixels), is_resized=True)
    except Exception as error:  # codecs raise all kinds on damaged files
        return _as_image_error(error, header)


def _as_rgb(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return grey or RGB pixels [height, width, channels] as C-contiguous RGB."""
    if pixels.shape[2] == 1:
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB), np.uint8)
    return np.ascontiguousarray(pixels)


def _as_image_error(error: Exception, header: Header) -> ImageError:
    """Turn whatever a codec raised on one file into that file's error."""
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
