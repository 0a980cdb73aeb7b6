"""The kernel equals OpenCV on the same decoded pixels: on a GPU, and compiled for the CPU."""

import struct
from types import SimpleNamespace

import numpy as np
import pytest
import simplejpeg
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import SIZES, emulation, noise, normalised, opencv_decode, ultralytics, upright
from triton_letterbox.core import geometry
from triton_letterbox.core.settings import Settings
from triton_letterbox.core.views import View
from triton_letterbox.gpu import cuda
from triton_letterbox.gpu.pictures import packed_picture, planar_picture
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace
from triton_letterbox.render.gpu import GpuRenderer

CANVASES = st.sampled_from([(640, 640), (640, 384), (97, 211), (1, 1)])
ORIENTATIONS = st.integers(1, 8)
CHROMAS = st.sampled_from([None, (0, 0), (1, 1), (2, 1), (2, 2), (1, 2)])


def jpeg_and_planes(width, height, across, down):
    """A file of flat blocks, which pass through JPEG unchanged, and the planes that it holds."""
    columns, rows = -(-width // (8 * across)), -(-height // (8 * down))
    blocks = [noise(columns * across, rows * down), *(noise(columns, rows, n) for n in (1, 2))]
    planes = [block[..., 0].repeat(8, 0).repeat(8, 1) for block in blocks]
    file = bytearray(simplejpeg.encode_jpeg_yuv_planes(*planes, quality=100))
    struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, height, width)
    memory = noise(width, height).reshape(3, height, width)
    memory[0] = planes[0][:height, :width]
    w, h = -(-width // across), -(-height // down)
    memory[1:, :h, :w] = [plane[:h, :w] for plane in planes[1:]]
    return bytes(file), memory


def source(size, orientation, chroma, canvas):
    """A decoder's output, its placement, and OpenCV's canvas for the same image."""
    width, height = size
    if chroma == (0, 0):
        memory = noise(width, height)[..., 0].copy()
        pixels = np.dstack([memory] * 3)
    elif chroma:
        file, memory = jpeg_and_planes(width, height, *chroma)
        pixels = opencv_decode(file)
    else:
        pixels = memory = noise(width, height)
    pixels = upright(pixels, orientation)
    at = geometry.Geometry(Settings(width=canvas[0], height=canvas[1])).place(*pixels.shape[1::-1])
    return memory, at, ultralytics(pixels, *canvas)[0]


def picture_at(address, size, orientation, chroma):
    width, height = size
    if not chroma:
        return packed_picture(address, width, height, orientation)
    return planar_picture(
        pixels=address,
        width=width,
        height=height,
        orientation=orientation,
        chroma_x=chroma[0],
        chroma_y=chroma[1],
        luma_pitch=width,
        luma_rows=height,
        chroma_pitch=width,
        chroma_rows=height,
        is_rgb=False,
    )


@pytest.mark.parametrize("kind", emulation.EMULATED_AND_REAL)
@settings(max_examples=100)
@given(
    sources=st.lists(st.tuples(SIZES, ORIENTATIONS, CHROMAS), min_size=1, max_size=5),
    canvas=CANVASES,
    dtype=st.sampled_from(["fp32", "fp16", "uint8"]),
)
@example(
    sources=[
        ((1, 1), 1, None),
        ((32738, 23), 1, (2, 1)),
        ((1280, 1280), 1, None),
        ((641, 479), 8, (0, 0)),
        ((1920, 1080), 6, (2, 2)),
        ((4032, 3024), 7, (1, 2)),
    ],
    canvas=(640, 640),
    dtype="fp32",
)
def test_a_ragged_batch(kind, sources, canvas, dtype):
    with emulation.gpu(kind), (gpu := cuda.Gpu(None)).selected():
        renderer = GpuRenderer(Settings(width=canvas[0], height=canvas[1], dtype=dtype), gpu)
        memories, placements, expected = zip(*(source(*s, canvas) for s in sources), strict=True)
        uploaded = [gpu.cupy.asarray(memory) for memory in memories]
        pictures = {n: picture_at(uploaded[n].data.ptr, *each) for n, each in enumerate(sources)}
        views = [View(n, placement, n) for n, placement in enumerate(placements)]
        outputs = renderer.launcher.allocate(len(pictures), ("images", "preview"), canvas)
        workspace = Workspace(gpu)
        workspace.buffer.reserve(TABLE_BYTES)
        renderer.render(
            SimpleNamespace(pictures=pictures, workspace=workspace), views[::-1], outputs
        )
        workspace.stream.wait()
        expected = np.array(expected)
        np.testing.assert_array_equal(
            outputs.images.get(), normalised(expected, outputs.images.dtype)
        )
        np.testing.assert_array_equal(outputs.preview.get(), expected.transpose(0, 2, 3, 1))
