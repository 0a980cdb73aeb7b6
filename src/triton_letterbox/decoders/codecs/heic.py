"""HEIC, by libheif, which crops and turns the picture itself."""

import numpy as np
import pi_heif

from triton_letterbox.decoders.codecs.raster import Banded, Raster, plain
from triton_letterbox.errors import ImageError
from triton_letterbox.headers import Header

pi_heif.options.DECODE_THREADS = 0  # none but the caller's
pi_heif.options.THUMBNAILS = pi_heif.options.DEPTH_IMAGES = pi_heif.options.AUX_IMAGES = False


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    file = pi_heif.open_heif(bytes(data), convert_hdr_to_8bit=True)
    image = file[file.primary_index]
    if image.size != header.upright_size:
        raise ImageError("corrupt", "the HEIC gives two different sizes")
    height, width, channels = np.atleast_3d(np.asarray(image)).shape
    # The array does not keep libheif's memory alive, so the function holds on to `image`.
    raster = plain(
        Banded((height, width, channels), lambda rows: np.atleast_3d(np.asarray(image))[rows])
    )
    raster.premultiplied, raster.upright = image.premultiplied_alpha, True
    return raster
