"""Describing decoded pixels in GPU memory to the kernels that render them."""

from collections.abc import Callable, Sequence
from typing import cast

from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.gpu.structs import INT, POINTER, CudaStruct

MAX_STRIDE = (1 << 31) - 1  # of a packed picture, in bytes

# render/source.cu declares the same struct, and explains each field.
PICTURE = CudaStruct(
    "Picture",
    pixels=POINTER,
    width=INT,
    height=INT,
    orientation=INT,
    chroma_x=INT,
    chroma_y=INT,
    luma_pitch=INT,
    luma_rows=INT,
    chroma_pitch=INT,
    chroma_rows=INT,
    is_rgb=INT,
    is_webp=INT,
)

# Describes a JPEG's planes. It takes every field of PICTURE as a keyword argument, and only
# `is_webp` may be left out.
planar_picture = cast("Callable[..., DevicePicture]", PICTURE.pack)
planar_picture.__kwdefaults__ = {"is_webp": False}


def packed_picture(address: int, width: int, height: int, orientation: int = 1) -> DevicePicture:
    """Describe RGB bytes [height, width, 3] at a GPU address, as stored and not yet upright."""
    return strided_picture(address, width, height, (3 * width, 3, 1), orientation)


def strided_picture(
    address: int, width: int, height: int, strides: Sequence[int], orientation: int = 1
) -> DevicePicture:
    """Describe RGB bytes [height, width, 3] with NumPy's `strides`, which may be negative."""
    row_stride, pixel_stride, channel_stride = strides
    return planar_picture(
        pixels=address,
        width=width,
        height=height,
        orientation=orientation,
        chroma_x=0,
        chroma_y=channel_stride,  # the strides share the fields that only planes need
        luma_pitch=0,
        luma_rows=row_stride,
        chroma_pitch=pixel_stride,
        chroma_rows=0,
        is_rgb=True,
    )


# Stands in for the picture of a view that is all padding. It has no area, so nothing reads it.
NO_PICTURE = packed_picture(0, 0, 0)
