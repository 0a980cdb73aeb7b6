"""Describing decoded pixels in GPU memory to the kernels that render them."""

from collections.abc import Callable
from typing import cast

from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.gpu.structs import INT, POINTER, CudaStruct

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
    return planar_picture(
        pixels=address,
        width=width,
        height=height,
        orientation=orientation,
        chroma_x=0,
        chroma_y=0,
        luma_pitch=0,
        luma_rows=0,
        chroma_pitch=0,
        chroma_rows=0,
        is_rgb=True,
    )
