"""The rows of the table that tells the kernel where each picture is and where it goes."""

import struct

from triton_letterbox.pictures import DevicePicture

_ROW = struct.Struct("<Q2d10i")  # `Descriptor` in letterbox.cu
ROW_BYTES = _ROW.size
PADDING_ROW = bytes(ROW_BYTES)


def describe(picture: DevicePicture) -> bytes:
    at, address, width, height, orientation, chroma = picture
    upright_width, upright_height = (height, width) if orientation > 4 else (width, height)
    return _ROW.pack(
        address,
        # Two divisions, as in OpenCV: upright_width / at.width can differ in the last bit.
        1 / (at.width / upright_width),
        1 / (at.height / upright_height),
        width,
        height,
        orientation,
        chroma is not None,
        *(chroma or (0, 0)),
        at.left,
        at.top,
        at.width,
        at.height,
    )
