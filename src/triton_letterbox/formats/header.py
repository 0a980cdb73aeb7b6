"""What every format's reader returns, and the checks that they share."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from triton_letterbox.core.errors import ImageError

_FIRST_STEP, _STEP = 64, 1 << 16

# The layout of an 8-bit sequential Huffman JPEG that has all its components in one scan:
# - the byte offsets of the frame header's list of components, and of the coded data;
# - an MCU's blocks across and down, of Y and then of Cb or Cr, which are 0 for grey;
# - the MCUs between restart markers, or 0;
# - whether the components are R, G and B instead of Y, Cb and Cr.
Scan = tuple[int, int, tuple[int, int, int, int], int, bool]


class PngChunks(NamedTuple):
    """Where a PNG keeps its pixels, and what their values mean.

    Attributes:
        starts: the byte offset of each IDAT chunk, and then that of the last one's end.
        palette, transparency: the data of a PLTE and a tRNS chunk that apply to the pixels.
        oddity: a word for why these do not describe the file, or "" if they do.
    """

    starts: "array[int]"
    palette: bytes
    transparency: bytes
    oddity: str


@dataclass(slots=True)
class Header:
    """What is known of an image file before it is decoded.

    Attributes:
        width, height: the stored size, before orientation.
        orientation: EXIF orientation, 1 to 8.
        length: how many of the file's bytes a decoder needs. A JPEG's includes any trailer.
        ordinary: the file is of a plain 8-bit grey or colour kind, on whose pixels decoders agree,
            and is complete unless it is a JPEG. Only these go to `nvimgcodec`, since the others
            need the rules of the CPU decoder. The scheduler clears it for a file that may be
            damaged.
        channels: stored samples per pixel, with alpha. A palette index is one.
        bits: the bit depth of the deepest sample.
        scratch: bytes that the file's structure makes a decoder hold besides the picture.
        chroma: for an ordinary JPEG, the pixels per chroma sample, across and down. Grey is (0, 0).
        scan: the scan's layout, if this is a JPEG of the kind that `cuda_jpeg` decodes.
        progressive: the same for a progressive JPEG, with the data and the restart interval of its
            first scan.
        png: for a PNG, what `cuda_png` needs to know of its chunks.
        crop: for an AVIF or HEIC that shows only a part of its frame, the (left, top) of that part
            before orientation. `width` and `height` are the part's.
        next_picture: the byte at which a JPEG's MPF index says that another JPEG starts, or 0. It
            may be wrong.
        is_frame: the image needs no codec. It is an array, or a PPM that ends in 8-bit RGB pixels.
    """

    format: str
    width: int
    height: int
    orientation: int
    length: int
    ordinary: bool
    channels: int = 3
    bits: int = 8
    scratch: int = 0
    chroma: tuple[int, int] | None = None
    scan: Scan | None = None
    progressive: Scan | None = None
    png: PngChunks | None = None
    crop: tuple[int, int] | None = None
    next_picture: int = 0
    is_frame: bool = False

    @property
    def upright_size(self) -> tuple[int, int]:
        """The (width, height) in pixels once the orientation is applied."""
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)


def unpadded_length(data: memoryview) -> int:
    """Return the length of `data` without its trailing zeros.

    Valid files can end in zeros too, so never cut a file at this length.
    """
    end = len(data)
    # Half of all WebP files end in one zero, which this finds ten times as fast as NumPy.
    if last := len(bytes(data[-_FIRST_STEP:]).rstrip(b"\0")):
        return max(end - _FIRST_STEP, 0) + last
    while end:
        start = max(0, end - _STEP)
        block = np.frombuffer(data[start:end], np.uint8)
        if block.max():
            return end - int((block[::-1] != 0).argmax())
        end = start
    return 0


def kept_length(data: memoryview, end: int) -> int:
    """Return how many bytes to give the decoder, for a format that has no end marker.

    `end` is where the file's last known part ends. Some zeros after that may belong to the file, so
    up to 1 MiB is kept. The rest is padding, which must not add to the file's cost.
    """
    return min(len(data), end + (1 << 20))


def cut_short(name: str, length: int, missing: str) -> ImageError:
    """Return the `truncated` error for a file of format `name` that ends before `missing`."""
    return ImageError("truncated", f"{name} data ends at byte {length}, before {missing}")
