"""The rows of the table that tells the kernel where each picture is and where it goes."""

import struct

from triton_letterbox.core.pictures import DevicePicture

_ROW = struct.Struct("<Q2d15i4x")  # `Descriptor` in source.cu
FRAME = struct.Struct("<2iq")  # `Frame` in canvas.cu
MOST_PICTURES = 64  # of one launch: with the levels, their rows and frames fit `cuda.TABLE_BYTES`


def padding(row: int) -> bytes:
    return _ROW.pack(*[0] * 17, row)


def describe(picture: DevicePicture) -> bytes:
    at = picture.placement
    across, down, luma_pitch, luma_rows, chroma_pitch, chroma_rows, is_rgb = picture.planes
    return _ROW.pack(
        picture.address,
        # Two divisions, as in OpenCV: source_width / width can differ in the last bit.
        1 / at.scale_x, 1 / at.scale_y,
        picture.width, picture.height, picture.orientation,
        at.left, at.top, at.width, at.height,
        across, down, luma_pitch, luma_rows, chroma_pitch, chroma_rows, is_rgb, picture.row,
    )  # fmt: skip
