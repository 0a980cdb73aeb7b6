"""Describing the planes that transform.cu writes to the renderer."""

from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.formats.header import Header, Scan
from triton_letterbox.gpu.pictures import planar_picture


def picture_of(header: Header, scan: Scan, mcus_x: int, mcus_y: int, address: int) -> DevicePicture:
    """Describe the planes at a GPU address, of a JPEG with this many MCUs across and down."""
    _, _, (luma_x, luma_y, chroma_x, chroma_y), _, is_rgb = scan
    return planar_picture(
        pixels=address,
        width=header.width,
        height=header.height,
        orientation=header.orientation,
        chroma_x=chroma_x and luma_x // chroma_x,
        chroma_y=chroma_y and luma_y // chroma_y,
        luma_pitch=8 * luma_x * mcus_x,
        luma_rows=8 * luma_y * mcus_y,
        chroma_pitch=8 * chroma_x * mcus_x,
        chroma_rows=8 * chroma_y * mcus_y,
        is_rgb=is_rgb,
    )
