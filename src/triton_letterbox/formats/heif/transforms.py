"""Reducing a picture's crop, rotation and mirror properties to a rectangle and an orientation."""

import math
import struct
from fractions import Fraction

from triton_letterbox.core.errors import ImageError
from triton_letterbox.formats.boxes import Fields
from triton_letterbox.formats.heif.picture import Picture

# The EXIF orientation, by whether the stored x and y are reversed and the axes then swapped.
_ORIENTATIONS = {
    (False, False, False): 1,
    (True, False, False): 2,
    (True, True, False): 3,
    (False, True, False): 4,
    (False, False, True): 5,
    (False, True, True): 6,
    (True, True, True): 7,
    (True, False, True): 8,
}
_MAX_CROPS = 4


def view(name: str, picture: Picture) -> tuple[tuple[int, int], tuple[int, int], int]:
    """Return the shown part's (left, top), its (width, height) and its EXIF orientation.

    The rectangle is in stored pixels, before the orientation is applied.
    """
    corner, size = [0, 0], [picture.width, picture.height]
    reverse = [False, False]
    x, y = 0, 1  # the stored axes that run across and down so far
    crops = 0
    for kind, payload in picture.properties:
        if kind == b"irot":
            for _ in range(Fields(payload).number(1) & 3):  # quarter turns, anticlockwise
                x, y = y, x
                reverse[y] ^= True
        elif kind == b"imir":
            reverse[x if Fields(payload).number(1) & 1 else y] ^= True
        elif kind == b"clap":
            crops += 1
            numbers = struct.unpack_from(">IIIIiIiI", payload)
            if 0 in numbers[1::2] or crops > _MAX_CROPS:
                raise _bad_crop(name)
            across, down, right, lower = map(Fraction, numbers[::2], numbers[1::2])
            for axis, span, off_centre in (x, across, right), (y, down, lower):
                kept = math.floor(span + Fraction(1, 2))
                before = math.floor((size[axis] - span) / 2 + off_centre)
                after = size[axis] - kept - before
                if kept < 1 or before < 0 or after < 0:
                    raise _bad_crop(name)
                corner[axis] += after if reverse[axis] else before
                size[axis] = kept
    orientation = _ORIENTATIONS[reverse[0], reverse[1], x == 1]
    return (corner[0], corner[1]), (size[0], size[1]), orientation


def _bad_crop(name: str) -> ImageError:
    return ImageError("corrupt", f"the {name}'s crop is not a part of its picture")
