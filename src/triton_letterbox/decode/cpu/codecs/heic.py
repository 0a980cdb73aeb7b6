"""Decoding HEIC with libheif, which crops and rotates the picture itself."""

from typing import Any

import numpy as np
import pi_heif
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs.raster import Banded, Raster, plain
from triton_letterbox.formats import Header

pi_heif.options.DECODE_THREADS = 0  # decode on the calling thread only
pi_heif.options.THUMBNAILS = pi_heif.options.DEPTH_IMAGES = pi_heif.options.AUX_IMAGES = False


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Return a HEIC's primary picture, already cropped and upright."""
    file = pi_heif.open_heif(bytes(data), convert_hdr_to_8bit=True)
    image = file[file.primary_index]
    if image.size != header.upright_size:
        raise ImageError("corrupt", "the HEIC gives two different sizes")

    def band(rows: slice) -> NDArray[Any]:
        """The array does not keep libheif's memory alive, so this function holds `image`."""
        samples: NDArray[Any] = np.atleast_3d(np.asarray(image))
        return samples[rows]

    whole = band(slice(None))
    height, width, channels = whole.shape
    # Deep grey is not converted to 8 bits, but shifted up to 16.
    raster = plain(Banded((height, width, channels), band), int(np.iinfo(whole.dtype).max))
    raster.premultiplied, raster.orientation = image.premultiplied_alpha, 1
    return raster
