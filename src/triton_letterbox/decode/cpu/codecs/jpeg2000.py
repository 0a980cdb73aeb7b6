"""Decoding JPEG 2000 with imagecodecs' OpenJPEG, which unlike Pillow keeps every bit depth."""

import struct

import imagecodecs

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs.raster import COLOUR_CHANNELS, Raster, plain
from triton_letterbox.formats import Header
from triton_letterbox.formats.boxes import boxes
from triton_letterbox.formats.limits import Steps, too_many_bands

_ENUMERATED = 1  # the other methods of giving a colour space are ICC profiles
_CMYK, _SRGB, _GREY, _SYCC = 12, 16, 17, 18
_ICC_SPACES = {b"GRAY": _GREY, b"RGB ": _SRGB, b"CMYK": _CMYK}  # from byte 16 of a profile
_OPACITY, _PREMULTIPLIED = 1, 2


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Return a JPEG 2000's samples at their stored depth. An ICC profile is not applied."""
    file = bytearray(data)
    description: dict[bytes, memoryview] = {}
    for kind, start, end in _description(data):
        description.setdefault(kind, data[start:end])
        if kind == b"colr" and data[start] != _ENUMERATED:  # imagecodecs would apply the profile
            file[start] = 0xFF  # a method that readers must ignore
    space = _colour_space(description.get(b"colr"))
    bits = _palette_bits(description[b"pclr"]) if b"pclr" in description else header.bits
    raster = plain(imagecodecs.jpeg2k_decode(file, numthreads=1), (1 << bits) - 1)
    channels = raster.samples.shape[2]
    if space == _CMYK and channels >= 4:
        raster.model, raster.alpha = "cmyk", None
    elif space == _GREY:
        raster.model, raster.alpha = "grey", 1 if channels == 2 else None
    if b"cdef" in description:
        _find_alpha(raster, description[b"cdef"])
    bands = channels - (raster.alpha is not None)
    if bands > COLOUR_CHANNELS[raster.model] and space in (None, 0, _GREY):
        raise too_many_bands("JPEG 2000", bands)
    return raster


def _description(data: memoryview) -> list[tuple[bytes, int, int]]:
    """Return the type, start and end of each box in `jp2h`. A raw codestream has none."""
    steps = Steps("JPEG 2000", "boxes")
    found: list[tuple[bytes, int, int]] = []
    if data[4:8] == b"jP  ":
        for kind, start, end in boxes(data, 0, len(data), steps):
            if kind == b"jp2h":
                found += boxes(data, start, end, steps)
            elif kind == b"jp2c":
                break
    return found


def _colour_space(colr: memoryview | None) -> int | None:
    """Return the enumerated colour space, or the one that an ICC profile is a form of."""
    if colr is None:
        return None
    if colr[0] != _ENUMERATED:
        return _ICC_SPACES.get(bytes(colr[19:23]))
    space = int.from_bytes(colr[3:7], "big")
    if space not in (0, _CMYK, _SRGB, _GREY, _SYCC):
        raise NotImplementedError(f"colour space {space}")
    return space


def _palette_bits(pclr: memoryview) -> int:
    if not 0 < pclr[2] <= 4 or max(pclr[3 : 3 + pclr[2]]) > 15:
        raise NotImplementedError("a palette of over 4 channels or 16 bits, or with signs")
    return pclr[3] + 1


def _find_alpha(raster: Raster, cdef: memoryview) -> None:
    """Set the raster's alpha channel from the channel definition box.

    OpenJPEG has moved the colours to the front by swapping channels, so the swaps are retraced.
    """
    definitions = list(struct.iter_unpack(">3H", cdef[2:]))
    order = list(range(raster.samples.shape[2]))
    for channel, meaning, colour in definitions:
        if meaning == 0 and 0 < colour <= len(order):
            at = order.index(channel)
            order[at], order[colour - 1] = order[colour - 1], channel
    raster.alpha = None
    for channel, meaning, _ in definitions:
        if meaning in (_OPACITY, _PREMULTIPLIED):
            raster.alpha, raster.premultiplied = order.index(channel), meaning == _PREMULTIPLIED
            if raster.alpha < COLOUR_CHANNELS[raster.model]:
                raise ImageError("corrupt", "the JPEG 2000 has too few colour channels")
            return
