"""Decoding BMP with Pillow."""

from PIL import BmpImagePlugin

from triton_letterbox.decode.cpu.codecs.pillow import open_as, raster_of
from triton_letterbox.decode.cpu.codecs.raster import Raster
from triton_letterbox.formats import Header


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Decode a BMP. Alpha is kept only `with_alpha`."""
    return raster_of(open_as(BmpImagePlugin.BmpImageFile, data, header), with_alpha)
