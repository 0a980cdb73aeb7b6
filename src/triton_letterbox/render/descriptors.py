"""The rows of the table that tells the kernel where each picture is and where it goes."""

import struct

from triton_letterbox.pictures import DevicePicture

_ROW = struct.Struct("<Q2q2d6i")  # `Descriptor` in letterbox.cu
ROW_BYTES = _ROW.size
PADDING_ROW = bytes(ROW_BYTES)

_LAST_COLUMN_FIRST = {2, 3, 7, 8}
_LAST_ROW_FIRST = {3, 4, 6, 7}


def describe(picture: DevicePicture) -> bytes:
    at, origin, width, height, orientation = picture
    step_x, step_y = 3, 3 * width
    if orientation in _LAST_COLUMN_FIRST:
        origin, step_x = origin + (width - 1) * step_x, -step_x
    if orientation in _LAST_ROW_FIRST:
        origin, step_y = origin + (height - 1) * step_y, -step_y
    if orientation > 4:
        step_x, step_y, width, height = step_y, step_x, height, width
    # Two divisions, as in OpenCV: width / at.width can differ in the last bit.
    scale_x, scale_y = 1 / (at.width / width), 1 / (at.height / height)
    return _ROW.pack(
        origin,
        step_x,
        step_y,
        scale_x,
        scale_y,
        width,
        height,
        at.left,
        at.top,
        at.width,
        at.height,
    )
