"""The kernel equals OpenCV on the same decoded pixels: on a GPU, and compiled for the CPU."""

import struct
from dataclasses import replace

import numpy as np
import pytest
import simplejpeg
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import SIZES, emulation, noise, normalised, opencv_decode, ultralytics, upright
from triton_letterbox.core import geometry
from triton_letterbox.core.pictures import PACKED_RGB, DevicePicture
from triton_letterbox.core.settings import Settings
from triton_letterbox.gpu import cuda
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
    """A decoder's output, its picture at address 0, and OpenCV's canvas for the same image."""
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
    planes = (*chroma, width, height, width, height, False) if chroma else PACKED_RGB
    picture = DevicePicture(0, at, 0, width, height, orientation, planes)
    return memory, picture, ultralytics(pixels, *canvas)[0]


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
        memories, pictures, expected = zip(*(source(*s, canvas) for s in sources), strict=True)
        uploaded = [gpu.cupy.asarray(memory) for memory in memories]
        pictures = [replace(p, row=n, address=uploaded[n].data.ptr) for n, p in enumerate(pictures)]
        canvases = renderer.allocate(len(pictures), ("images", "preview"), canvas)
        lane = cuda.Lane(gpu)
        lane.buffer.reserve(cuda.TABLE_BYTES)
        renderer.draw(pictures[::-1], canvases, lane)
        lane.stream.wait()
        expected = np.array(expected)
        np.testing.assert_array_equal(
            canvases.images.get(), normalised(expected, canvases.images.dtype)
        )
        np.testing.assert_array_equal(canvases.preview.get(), expected.transpose(0, 2, 3, 1))
