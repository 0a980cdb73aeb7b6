"""The whole path, from a file to Ultralytics' tensor, on each device."""

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from tests.support import (
    LOSSLESS,
    PATHS,
    SIZES,
    TOLERANCE,
    assert_row,
    encode,
    jpeg,
    lossless,
    noise,
    scene,
    upright,
)
from triton_letterbox import Letterbox


@given(
    size=SIZES,
    quality=st.integers(1, 100),
    subsampling=st.integers(0, 3),
    progressive=st.booleans(),
)
@example(size=(1, 1), quality=90, subsampling=2, progressive=False)
@example(size=(4, 9), quality=90, subsampling=2, progressive=False)
@example(size=(32738, 23), quality=90, subsampling=2, progressive=False)
@example(size=(1280, 1280), quality=90, subsampling=0, progressive=False)
def test_any_size(letterbox, path, size, quality, subsampling, progressive):
    pixels = noise(*size)
    options = {
        cv2.IMWRITE_JPEG_QUALITY: quality,
        cv2.IMWRITE_JPEG_SAMPLING_FACTOR: (0x111111, 0x211111, 0x221111, 0x121111)[subsampling],
        cv2.IMWRITE_JPEG_PROGRESSIVE: int(progressive),
    }
    files = [
        cv2.imencode(".jpg", pixels, sum(options.items(), ()))[1].tobytes(),
        encode(pixels, "BMP"),
    ]
    batch = letterbox(files)
    assert_row(batch, 0, files[0], TOLERANCE[path])
    assert_row(batch, 1, pixels)


@pytest.mark.parametrize(("dtype", "name"), [("fp32", "f4"), ("fp16", "f2"), ("uint8", "u1")])
def test_canvas_and_dtype(path, dtype, name):
    files = [jpeg(), encode(noise(50, 90), "PNG")]
    with Letterbox(**PATHS[path], width=333, height=127, dtype=dtype) as letterbox:
        batch = letterbox(files)
    assert batch.images.shape == (2, 3, 127, 333)
    assert batch.images.dtype == np.dtype(name)
    assert_row(batch, 0, files[0], TOLERANCE[path])
    assert_row(batch, 1, files[1])


@pytest.mark.parametrize("kind", LOSSLESS)
def test_formats(letterbox, kind):
    pixels = scene(101, 67)
    grey = np.ascontiguousarray(pixels[..., 1])
    file = lossless(kind, pixels)
    batch = letterbox([file, file + bytes(5000), lossless(kind, grey)])
    assert_row(batch, 0, pixels)
    assert_row(batch, 1, pixels)
    assert_row(batch, 2, np.dstack([grey] * 3))


@pytest.mark.parametrize("kind", ["png", "webp", "tiff", "tiff-lzw"])
def test_orientation_of_lossless_files(letterbox, kind):
    pixels = scene(901, 677)
    batch = letterbox([lossless(kind, pixels, orientation=n) for n in range(1, 9)])
    for row in range(8):
        assert_row(batch, row, upright(pixels, row + 1))


def test_orientation_of_jpeg(letterbox, path):
    files = [jpeg(901, 677, orientation=n) for n in range(1, 9)]
    batch = letterbox(files)
    for row, file in enumerate(files):
        assert_row(batch, row, file, TOLERANCE[path])


@pytest.mark.parametrize("kind", ["png", "tiff", "tiff-lzw", "jp2"])
def test_deep_grey_is_scaled_and_not_clipped(letterbox, kind):
    grey = scene(40, 30)[..., 0]
    batch = letterbox([lossless(kind, Image.fromarray(grey.astype(np.uint16) * 257))])
    assert_row(batch, 0, np.dstack([grey] * 3))


@pytest.mark.parametrize("kind", ["png", "tiff", "jp2"])
def test_alpha_is_dropped(letterbox, kind):
    rgba = np.dstack([scene(40, 30), noise(40, 30)[..., 0]])
    assert_row(letterbox([lossless(kind, rgba)]), 0, rgba[..., :3])


def test_a_batch_in_several_passes_keeps_its_order(path):
    sizes = [(500, 400), (900, 700), *[(30 + n, 20) for n in range(70)], (500, 500)]
    files = [encode(scene(*size), "PNG" if n % 9 == 4 else "JPEG") for n, size in enumerate(sizes)]
    with Letterbox(**PATHS[path]) as letterbox:
        batch = letterbox(files)
    for row, file in enumerate(files):
        assert_row(batch, row, file, TOLERANCE[path])


@pytest.mark.parametrize("suffix", [".jp2", ".png", ".tiff"])
def test_16_bit_colour_keeps_its_white(letterbox, suffix):
    pixels = scene(80, 64)
    pixels[:20] = 255
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == ".jp2" else []
    file = cv2.imencode(suffix, pixels[..., ::-1].astype(np.uint16) * 257, options)[1].tobytes()
    assert_row(letterbox([file]), 0, pixels)
