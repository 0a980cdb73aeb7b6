"""One file to RGB pixels on the CPU, by whichever library is right for its format."""

import functools
import importlib
from types import ModuleType
from typing import Any, Literal, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core import resizing
from triton_letterbox.core.errors import Code, ImageError
from triton_letterbox.core.geometry import Placement
from triton_letterbox.core.pictures import HostPicture, StoredPicture
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu.codecs.raster import Raster, to_pixels
from triton_letterbox.formats import Header

# Each format's module is imported on first use, so that a worker starts quickly. It has the
# function `decode(data, header, with_alpha) -> Raster`, which may omit alpha unless asked for it.
_MODULES = {
    "JPEG": "jpeg",
    "PNG": "png",
    "WebP": "webp",
    "BMP": "bmp",
    "TIFF": "tiff",
    "JPEG 2000": "jpeg2000",
    "GIF": "gif",
    "PNM": "pnm",
    "AVIF": "avif",
    "HEIC": "heic",
}


@functools.cache
def _codec(format: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_MODULES[format]}")


def picture(
    data: memoryview,
    header: Header,
    resize_to: Placement | None,
    settings: Settings,
    is_for_gpu: bool = False,
) -> HostPicture | StoredPicture | ImageError:
    """Return a file's upright picture, resized if there is a placement, or why it has none.

    If a GPU will render that placement, a picture with no more bytes than the canvas stays as it is
    stored. Resizing it here would save little of its transport, and the GPU gives the same bytes.
    """
    room = 3 * settings.width * settings.height if is_for_gpu and resize_to else 0
    with_alpha = settings.background is not None
    try:
        codec = _codec(header.format)
        if header.format == "WebP" and (planes := codec.planes(data, header, with_alpha, room)):
            return cast("StoredPicture", planes)
        raster: Raster = codec.decode(data, header, with_alpha)
        orientation = raster.orientation or header.orientation
        height, width = raster.samples.shape[:2]
        if ((height, width) if orientation > 4 else (width, height)) != header.upright_size:
            return ImageError(
                "corrupt", f"the {header.format} decodes to another size than it gives"
            )
        pixels = to_pixels(raster, settings.background)
        del raster
        if pixels.nbytes <= room:
            layout: Literal["rgb", "grey"] = "rgb" if pixels.shape[2] == 3 else "grey"
            return StoredPicture(pixels.reshape(-1), layout, width, height, orientation)
        if resize_to is None:
            return HostPicture(_as_rgb(resizing.upright(pixels, orientation)))
        pixels = resizing.resize(pixels, orientation, resize_to, settings)
        return HostPicture(_as_rgb(pixels), is_resized=True)
    except Exception as error:  # codecs raise all kinds on damaged files
        return _as_image_error(error, header)


def _as_rgb(pixels: NDArray[Any]) -> NDArray[Any]:
    """Return grey or RGB pixels [height, width, channels] as C-contiguous RGB."""
    if pixels.shape[2] == 1:
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB), pixels.dtype)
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
