"""Decoding AVIF with Pillow's libavif, which neither crops nor rotates the picture."""

from PIL import AvifImagePlugin

from triton_letterbox.decode.cpu.codecs.pillow import open_as, raster_of
from triton_letterbox.decode.cpu.codecs.raster import Raster
from triton_letterbox.formats import Header

AvifImagePlugin.DEFAULT_MAX_THREADS = 1


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Decode an AVIF, and crop it as the header says. Alpha is kept only `with_alpha`."""
    image = open_as(AvifImagePlugin.AvifImageFile, data, header)
    box = None if header.crop is None else (*header.crop, header.width, header.height)
    return raster_of(image, with_alpha, box)
