"""Decoding JPEG, by the way that its coding and its ending call for."""

from typing import Any

from numpy.typing import NDArray

from triton_letterbox.decode.cpu.codecs import jpeg_edits, jpeg_ls, jpeg_unended, libjpeg
from triton_letterbox.decode.cpu.codecs.raster import Raster, plain
from triton_letterbox.formats import Header
from triton_letterbox.formats.jpeg import END_MARKER
from triton_letterbox.formats.jpeg_markers import SOF55, frame_of
from triton_letterbox.formats.jpeg_scans import scans_of


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Return a JPEG's grey, RGB or CMYK samples. Raises ImageError if it is cut or damaged."""
    if header.scan is None:
        process, frame = frame_of(data)
        if process == SOF55:
            return jpeg_ls.decode(data, header)
        # libjpeg needs the height here, even if the file gives it later in a DNL segment.
        data = jpeg_edits.with_size(data, frame, header.width, header.height)
    samples, maximum = _samples(data, header), (1 << header.bits) - 1
    if header.channels == 4:  # stored as Adobe does, which OpenCV and Pillow also assume
        return Raster(samples, "cmyk", maximum, inverted=True)
    return plain(samples, maximum)


def _samples(data: memoryview, header: Header) -> NDArray[Any]:
    complaint = None
    # A single scan needs no limits on its work, so the usual file is spared a pass.
    if header.scan and data[-2:] == END_MARKER:
        result = libjpeg.strict(data, header)
        if not isinstance(result, str):
            return result
        complaint = result
    # The end marker at the end of the data may belong to something that follows the image.
    scans = scans_of(data)
    if header.channels not in libjpeg.COLOUR_SPACES:
        raise NotImplementedError(f"{header.channels} components")
    if scans.length < len(data):
        data, complaint = data[: scans.length], None
    if not scans.is_ended:
        return jpeg_unended.decode(data, header, scans)
    return libjpeg.checked(data, header, complaint)
