"""Test images, and the reference that results are compared with."""

import io
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import strategies as st
from PIL import Image

from triton_letterbox import formats
from triton_letterbox.core.errors import ImageError
from triton_letterbox.core.geometry import Geometry
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cpu import codecs
from triton_letterbox.decode.nvimgcodec import abi
from triton_letterbox.gpu import cuda

ROOT = Path(__file__).resolve().parents[2]
HAS_GPU = cuda.gpu_count() > 0
CORPUS = Path(os.environ.get("CORPUS", ROOT.parent / "shared" / "corpus"))
needs_corpus = pytest.mark.skipif(
    not (CORPUS / "manifest.json").exists(), reason="needs the image corpus in $CORPUS"
)
# For a test that measures the GPU's memory if there is a GPU, and otherwise runs beside others.
alone_on_a_gpu = pytest.mark.alone if HAS_GPU else lambda test: test

# The ways to decode, and the levels by which each may differ from OpenCV on a JPEG.
PATHS = {
    "cpu": {"device": "cpu"},
    "cuda": {"device": "cuda"},
    "nvimgcodec": {"device": "cuda", "decoders": "nvimgcodec,cpu"},
}
TOLERANCE = {"cpu": 0, "cuda": 0, "nvimgcodec": 3}

with_and_without_engines = pytest.mark.parametrize(
    "first",
    [abi.BACKEND_KIND_HW_GPU_ONLY, abi.BACKEND_KIND_GPU_ONLY],
    ids=["as it is", "without engines"],
)

SIZES = st.one_of(
    st.tuples(st.integers(1, 20), st.integers(1, 20)),
    st.tuples(st.integers(1, 1500), st.integers(1, 1500)),
    st.tuples(st.integers(1, 32738), st.integers(1, 23)),
    st.tuples(st.integers(1, 23), st.integers(1, 32738)),
)


def gpu_memory():
    """The first GPU's bytes, `used` and `free`, over all processes. It makes no CUDA context."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0))


def noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def scene(width, height, seed=0):
    """Smooth colour with some grain, and no symmetry."""
    smooth = cv2.resize(noise(7, 5, seed), (width, height), interpolation=cv2.INTER_CUBIC)
    return cv2.add(smooth, noise(width, height, seed) // 16)


def encode(pixels, format="JPEG", orientation=None, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def jpeg(width=320, height=200, seed=0, **options):
    return encode(scene(width, height, seed), **options)


def jpeg_for_the_cpu():
    """No GPU decoder takes 4:1:1."""
    sampling = cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411
    return cv2.imencode(".jpg", scene(320, 200), sampling)[1].tobytes()


def peek(file, max_pixels=10**8, max_bytes=10**8):
    return formats.peek(memoryview(file), max_pixels, max_bytes)


def decoded(file, background=None, canvas=None):
    """What the CPU codecs make of a file, in this process: pixels, or an error's code."""
    try:
        header = peek(file, 10**9, 10**9)
    except ImageError as error:
        return error.code
    settings = Settings(background=background)
    # Past the checks, since a picture may be wider than any canvas.
    vars(settings).update(zip(("width", "height"), canvas or header.upright_size, strict=True))
    placement = Geometry(settings).place(*header.upright_size)
    result = codecs.picture(memoryview(file)[: header.length], header, placement, settings)
    if isinstance(result, ImageError):
        return result.code
    assert result.pixels.flags.c_contiguous and result.pixels.dtype == np.uint8
    return result.pixels


def opencv_decode(file):
    return cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


def upright(pixels, orientation):
    """EXIF's definition of the eight orientations."""
    turns = {1: 0, 2: 0, 3: 2, 4: 2, 5: 1, 6: -1, 7: -1, 8: 1}[orientation]
    mirrored = pixels[:, ::-1] if orientation in (2, 4, 5, 7) else pixels
    return np.rot90(mirrored, turns)


def ultralytics(pixels, width=640, height=640):
    """Ultralytics' arithmetic on OpenCV: bytes [3, H, W], and shift, scale and source size."""
    h, w = pixels.shape[:2]
    r = min(width / w, height / h)
    new_w, new_h = max(round(w * r), 1), max(round(h * r), 1)
    dw, dh = (width - new_w) / 2, (height - new_h) / 2
    top, bottom, left, right = round(dh - 0.1), round(dh + 0.1), round(dw - 0.1), round(dw + 0.1)
    resized = cv2.resize(
        np.ascontiguousarray(pixels), (new_w, new_h), interpolation=cv2.INTER_LINEAR
    )
    canvas = cv2.copyMakeBorder(
        resized, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(114, 114, 114)
    )
    return canvas.transpose(2, 0, 1), (left, top), (new_w / w, new_h / h), (w, h)


def normalised(canvas, dtype):
    return canvas if dtype == np.uint8 else (canvas.astype(np.float32) / 255).astype(dtype)


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def assert_row(batch, row, source, tolerance=0):
    """Row `row` is the reference letterbox of `source`: a file for OpenCV, or upright pixels."""
    assert batch.errors[row] is None
    pixels = opencv_decode(source) if isinstance(source, bytes) else source
    image = on_host(batch.images[row])
    canvas, shift, scale, size = ultralytics(pixels, image.shape[2], image.shape[1])
    if tolerance:
        levels = np.rint(image.astype(np.float32) * (1 if image.dtype == np.uint8 else 255))
        assert np.abs(levels - canvas).max() <= tolerance
        canvas = levels.astype(np.uint8)
    np.testing.assert_array_equal(image, normalised(canvas, image.dtype))
    assert tuple(batch.shift[row]) == shift
    assert tuple(batch.scale[row]) == tuple(np.float32(scale))
    assert tuple(batch.source_size[row]) == size


def assert_failed_row(batch, row, code):
    assert batch.errors[row].code == code, batch.errors[row]
    assert batch.errors[row].message
    image = on_host(batch.images[row])
    assert (image == normalised(np.uint8([114]), image.dtype)).all()
    assert batch.shift[row].tolist() == [0, 0]
    assert batch.scale[row].tolist() == [1, 1]
    assert batch.source_size[row].tolist() == [0, 0]


def half(file):
    return file[: len(file) // 2]


def bad_files():
    """Name: (file, its error code)."""
    png = bytearray(encode(scene(64, 48), "PNG"))
    png[len(png) // 2] ^= 4
    huge = bytearray(jpeg())
    size_at = huge.index(b"\xff\xc0") + 5
    huge[size_at : size_at + 4] = b"\xff\x00\xff\x00"
    return {
        "empty": (b"", "empty"),
        "zeros": (bytes(500), "empty"),
        "text": (b"BMW,3,series\n" * 9, "unknown_format"),
        "float TIFF": (encode(np.zeros((8, 8), np.float32), "TIFF"), "unsupported"),
        "half a JPEG": (half(jpeg()), "truncated"),
        "half a JPEG and zeros": (half(jpeg()) + bytes(50_000), "truncated"),
        "PNG with a flipped bit": (bytes(png), "corrupt"),
        "huge header": (bytes(huge), "too_large"),
    }


# Name: Pillow's format and options. All are lossless.
LOSSLESS = {
    "png": ("PNG", {}),
    "webp": ("WEBP", {"lossless": True}),
    "bmp": ("BMP", {}),
    "tiff": ("TIFF", {}),
    "tiff-lzw": ("TIFF", {"compression": "tiff_lzw"}),
    "bigtiff": ("TIFF", {"big_tiff": True}),
    "jp2": ("JPEG2000", {}),
    "j2k-tiled": ("JPEG2000", {"no_jp2": True, "tile_size": (32, 32)}),
}


def lossless(kind, pixels, **options):
    format, defaults = LOSSLESS[kind]
    return encode(pixels, format, **defaults, **options)
