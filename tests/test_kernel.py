"""The kernel equals OpenCV on the same decoded pixels: on a GPU, and compiled for the CPU."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support import ROOT, SIZES, noise, normalised, ultralytics, upright
from triton_letterbox import cuda, geometry
from triton_letterbox.pictures import DevicePicture
from triton_letterbox.render import descriptors
from triton_letterbox.render.gpu import GpuRenderer
from triton_letterbox.settings import Settings

CANVASES = st.sampled_from([(640, 640), (640, 384), (97, 211), (1, 1)])
ORIENTATIONS = st.integers(1, 8)


def picture_at(address, pixels, orientation, canvas):
    height, width = upright(pixels, orientation).shape[:2]
    at = geometry.place(width, height, *canvas)
    return DevicePicture(at, address, pixels.shape[1], pixels.shape[0], orientation)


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


@settings(max_examples=150)
@given(size=SIZES, orientation=ORIENTATIONS, canvas=CANVASES)
@example(size=(1, 1), orientation=1, canvas=(640, 640))
@example(size=(32738, 23), orientation=7, canvas=(640, 640))
def test_on_the_host(render_on_host, size, orientation, canvas):
    pixels = noise(*size)
    row = descriptors.describe(picture_at(pixels.ctypes.data, pixels, orientation, canvas))
    image, preview = np.zeros((3, *canvas[::-1]), np.uint8), np.zeros((*canvas[::-1], 3), np.uint8)
    render_on_host(row, bytes(range(256)) * 3, image.ctypes, preview.ctypes, *canvas, 0x727272)
    expected = ultralytics(upright(pixels, orientation), *canvas)[0]
    np.testing.assert_array_equal(image, expected)
    np.testing.assert_array_equal(preview, expected.transpose(1, 2, 0))


@pytest.mark.gpu
@given(
    sources=st.lists(st.tuples(SIZES, ORIENTATIONS), min_size=1, max_size=5),
    canvas=CANVASES,
    dtype=st.sampled_from(["fp32", "fp16", "uint8"]),
)
@example(
    sources=[
        ((1, 1), 1),
        ((32738, 23), 1),
        ((1280, 1280), 1),
        ((1920, 1080), 6),
        ((4032, 3024), 7),
    ],
    canvas=(640, 640),
    dtype="fp32",
)
def test_on_the_gpu(sources, canvas, dtype):
    gpu = cuda.Gpu(None)
    renderer = GpuRenderer(Settings(width=canvas[0], height=canvas[1], dtype=dtype), gpu)
    sources = [(noise(*size), orientation) for size, orientation in sources]
    uploaded = [gpu.cupy.asarray(pixels) for pixels, _ in sources]
    pictures = [
        picture_at(array.data.ptr, *source, canvas)
        for array, source in zip(uploaded, sources, strict=True)
    ]
    canvases = renderer.allocate(len(pictures), images=True, preview=True)
    renderer.render(pictures, canvases)
    expected = np.array([ultralytics(upright(*source), *canvas)[0] for source in sources])
    np.testing.assert_array_equal(
        canvases.images.get(), normalised(expected, canvases.images.dtype)
    )
    np.testing.assert_array_equal(canvases.preview.get(), expected.transpose(0, 2, 3, 1))
