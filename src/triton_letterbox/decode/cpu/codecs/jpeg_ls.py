"""Decoding JPEG-LS (ITU-T T.87) with imagecodecs' CharLS."""

import re

import imagecodecs

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs.raster import Raster, plain
from triton_letterbox.formats import Header
from triton_letterbox.formats.header import cut_short
from triton_letterbox.formats.jpeg import END_MARKER
from triton_letterbox.formats.jpeg_markers import APP0, SOF55, SOS, segments

_APP8, _LSE = APP0 + 8, 0xFFF8
_PRESETS = 1  # the kind of LSE segment that gives the samples' maximum
_SPIFF_SPACES = {2, 8, 10}  # not given, grey and RGB
_END = re.compile(rb"\xff[\xd8\xd9]")  # or the start of the next JPEG; coded data has neither


def decode(data: memoryview, header: Header) -> Raster:
    """Return the grey or RGB samples. Raises ImageError for other kinds, or if it is cut."""
    if header.channels not in (1, 3):
        raise _unsupported(f"of {header.channels} components")
    maximum = (1 << header.bits) - 1
    for marker, start, end in segments(data, 2, len(data), frozenset()):
        payload = data[start:end]
        if marker == SOF55 and set(payload[7::3]) != {0x11}:
            raise _unsupported("with subsampling")
        if marker == _APP8 and payload[:6] == b"SPIFF\0" and payload[18] not in _SPIFF_SPACES:
            raise _unsupported("that is not grey or RGB")
        if marker == _LSE:
            if payload[0] != _PRESETS:
                raise _unsupported("with a palette or an oversize picture")
            maximum = int.from_bytes(payload[1:3], "big") or maximum
        if marker == SOS:
            break
    found = _END.search(data, end)
    if not found or found[0] != END_MARKER:  # CharLS cannot always tell that the last byte is lost
        raise cut_short("JPEG-LS", found.start() if found else len(data), "the end marker")
    return plain(imagecodecs.jpegls_decode(data[: found.end()]), maximum)


def _unsupported(kind: str) -> ImageError:
    return ImageError("unsupported", f"JPEG-LS {kind}")
