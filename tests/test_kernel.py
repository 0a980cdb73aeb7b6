"""The kernel equals OpenCV on the same decoded pixels: on a GPU, and compiled for the CPU."""

import ctypes
import shutil
import struct
import subprocess

import numpy as np
import pytest
import simplejpeg
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import ROOT, SIZES, noise, normalised, opencv_decode, ultralytics, upright
from triton_letterbox import cuda, geometry
from triton_letterbox.pictures import DevicePicture
from triton_letterbox.render import descriptors
from triton_letterbox.render.gpu import GpuRenderer
from triton_letterbox.settings import Settings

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
    elif chroma and width > 4:
        file, memory = jpeg_and_planes(width, height, *chroma)
        pixels = opencv_decode(file)
    else:
        chroma, memory = None, noise(width, height)
        pixels = memory
    pixels = upright(pixels, orientation)
    at = geometry.place(pixels.shape[1], pixels.shape[0], *canvas)
    picture = DevicePicture(at, 0, width, height, orientation, chroma)
    return memory, picture, ultralytics(pixels, *canvas)[0]


@pytest.fixture(scope="module")
def render_on_host(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    library = tmp_path_factory.mktemp("kernel") / "kernel.so"
    flags = [
        "-O2",
        "-shared",
        "-fPIC",
        "-ffp-contract=off",
        f"-I{ROOT}/src/triton_letterbox/render",
    ]
    subprocess.run(["c++", *flags, ROOT / "tests/kernel_on_host.cpp", "-o", library], check=True)
    return ctypes.CDLL(str(library)).render_one


@settings(max_examples=250)
@given(size=SIZES, orientation=ORIENTATIONS, chroma=CHROMAS, canvas=CANVASES)
@example(size=(1, 1), orientation=1, chroma=None, canvas=(640, 640))
@example(size=(32738, 23), orientation=7, chroma=(2, 2), canvas=(640, 640))
def test_on_the_host(render_on_host, size, orientation, chroma, canvas):
    memory, picture, expected = source(size, orientation, chroma, canvas)
    row = descriptors.describe(picture._replace(address=memory.ctypes.data))
    image, preview = np.zeros((3, *canvas[::-1]), np.uint8), np.zeros((*canvas[::-1], 3), np.uint8)
    render_on_host(row, bytes(range(256)) * 3, image.ctypes, preview.ctypes, *canvas, 0x727272)
    np.testing.assert_array_equal(image, expected)
    np.testing.assert_array_equal(preview, expected.transpose(1, 2, 0))


@pytest.mark.gpu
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
def test_on_the_gpu(sources, canvas, dtype):
    gpu = cuda.Gpu(None)
    renderer = GpuRenderer(Settings(width=canvas[0], height=canvas[1], dtype=dtype), gpu)
    memories, pictures, expected = zip(*(source(*s, canvas) for s in sources), strict=True)
    uploaded = [gpu.cupy.asarray(memory) for memory in memories]
    pictures = [p._replace(address=a.data.ptr) for p, a in zip(pictures, uploaded, strict=True)]
    canvases = renderer.allocate(len(pictures), images=True, preview=True)
    renderer.render(pictures, canvases)
    expected = np.array(expected)
    np.testing.assert_array_equal(
        canvases.images.get(), normalised(expected, canvases.images.dtype)
    )
    np.testing.assert_array_equal(canvases.preview.get(), expected.transpose(0, 2, 3, 1))
