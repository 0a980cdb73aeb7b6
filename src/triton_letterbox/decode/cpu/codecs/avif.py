"""AVIF, by Pillow's libavif, which neither crops nor turns."""

from PIL import AvifImagePlugin

from triton_letterbox.decode.cpu.codecs.pillow import open_as, raster_of
from triton_letterbox.decode.cpu.codecs.raster import Raster
from triton_letterbox.formats import Header

AvifImagePlugin.DEFAULT_MAX_THREADS = 1


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    image = open_as(AvifImagePlugin.AvifImageFile, data, header)
    box = None if header.crop is None else (*header.crop, header.width, header.height)
    return raster_of(image, with_alpha, box)
