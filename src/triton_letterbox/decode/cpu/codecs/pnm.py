"""Decoding PBM, PGM and PPM with NumPy.

OpenCV ignores maxval, and Pillow loops over unusual samples in Python.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs.raster import Banded, Raster, plain
from triton_letterbox.formats import Header
from triton_letterbox.formats.header import cut_short
from triton_letterbox.formats.pnm import Layout, layout

# A comment, or text of a bounded length that does not end inside a number.
_PIECE = re.compile(rb"#[^\r\n]*|([^#]{1,65536}\d{0,16})")


def decode(data: memoryview, header: Header, with_alpha: bool) -> Raster:
    """Return the samples of a binary or text PNM, whose maxval is their full scale."""
    file = layout(data, len(data))
    shape = file.height, file.width, file.channels
    samples: NDArray[Any] | Banded
    if file.is_bitmap and not file.is_text:
        packed = np.frombuffer(data[file.start : header.length], np.uint8)
        packed = packed.reshape(file.height, -1, 1)
        samples = Banded(shape, lambda rows: np.unpackbits(packed[rows], 1, file.width))
    else:
        dtype = np.dtype("u1" if file.maxval < 256 else ">u2")
        if file.is_text:
            samples = _from_text(data, file, dtype).reshape(shape)
        else:
            samples = np.frombuffer(data[file.start : header.length], dtype).reshape(shape)
            if file.maxval < np.iinfo(dtype).max:
                _check_range(samples, file)
    raster = plain(samples, file.maxval)
    raster.inverted = file.is_bitmap
    return raster


def _check_range(samples: NDArray[Any], file: Layout) -> None:
    if samples.max(initial=0) > file.maxval:
        raise ImageError("corrupt", f"the PNM has a sample over its maxval of {file.maxval}")


def _from_text(data: memoryview, file: Layout, dtype: np.dtype[Any]) -> NDArray[Any]:
    samples = np.empty(file.height * file.width * file.channels, dtype)
    filled = 0
    for piece in _PIECE.finditer(data, file.start):
        words = (piece[1] or b"").split()
        wanted = len(samples) - filled
        digits = b"".join(words)[:wanted] if file.is_bitmap else b"".join(words[:wanted])
        if not digits:
            continue
        if not digits.isdigit():
            raise ImageError("corrupt", f"the PNM has no number, soon after byte {piece.start()}")
        if file.is_bitmap:  # which needs no space between its samples
            values = np.frombuffer(digits, np.uint8) - ord("0")
        else:
            values = np.fromiter(map(int, words[:wanted]), np.int64)
        _check_range(values, file)
        samples[filled : filled + len(values)] = values
        filled += len(values)
        if filled == len(samples):
            return samples
    raise cut_short("PNM", len(data), "the last row")
