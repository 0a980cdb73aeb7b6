"""Bicubic, Lanczos, the float filter and `layout`, on the CPU and in the kernels."""

import io

import numpy as np
import PIL
import pytest
from PIL import Image

from tests.pipeline.test_presets import ON_A_GPU, running
from tests.support import encode, noise, on_host, upright
from triton_letterbox.core import colours
from triton_letterbox.core.settings import FILTERS, Settings

EVERYWHERE = ["cpu", *ON_A_GPU]
PILLOW = {"antialias": Image.BILINEAR, "bicubic": Image.BICUBIC, "lanczos": Image.LANCZOS}
# The canvas is 72 x 40. These shrink, enlarge, keep a side, need more taps than the kernel holds at
# a time, and lie on each side of the rule by which Pillow 13 orders its passes.
SIZES = [(1, 1), (9, 7), (72, 40), (72, 300), (500, 40), (1500, 90), (30, 900), (20, 41)]
SIZES += [(100, 95), (100, 96), (100, 97)]


def contrasty(width, height):
    """Black and white noise, whose filtered values overshoot at both ends."""
    return np.where(noise(width, height) > 127, 255, 0).astype(np.uint8)


def files_and_pictures():
    """JPEG files, which a GPU resizes, and PNG files, the larger of which the host resizes."""
    for index, size in enumerate(SIZES):
        for format in "JPEG", "PNG":
            file = encode(contrasty(*size), format)
            yield file, Image.open(io.BytesIO(file))
        turn = index % 8 + 1
        stored = contrasty(*(size[::-1] if turn > 4 else size))
        file = encode(stored, orientation=turn)
        yield file, Image.fromarray(upright(np.asarray(Image.open(io.BytesIO(file))), turn))


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("pass_order", ["across_first", "by_size"])
@pytest.mark.parametrize("filter", PILLOW)
def test_the_bytes_are_pillows(where, pass_order, filter):
    if pass_order == "by_size" and int(PIL.__version__.split(".")[0]) < 13:
        pytest.skip("needs Pillow 13")
    files, pictures = zip(*files_and_pictures(), strict=True)
    chosen = {"width": 72, "height": 40, "fit": "stretch", "dtype": "uint8", "layout": "nhwc"}
    with running(where, "cuda_jpeg,cpu", filter=filter, pass_order=pass_order, **chosen) as ours:
        images = on_host(ours(files).images)
    for image, picture in zip(images, pictures, strict=True):
        if pass_order == "across_first":
            picture = picture.resize((72, picture.height), PILLOW[filter])
        np.testing.assert_array_equal(image, picture.resize((72, 40), PILLOW[filter]))


def bilinear(pixels, width, height):
    """Interpolate between the centres of pixels, in float64."""
    for axis, count in enumerate((height, width)):
        size = pixels.shape[axis]
        centres = (np.arange(count) + 0.5) * size / count - 0.5
        weights = np.array([np.interp(centres, range(size), unit) for unit in np.eye(size)])
        pixels = np.moveaxis(np.tensordot(weights, pixels, (0, axis)), 0, axis)
    return pixels


def test_rfdetr_interpolates_without_rounding():
    pictures = [noise(9, 7), noise(301, 203), noise(301, 203)[..., 0]]
    with running("cpu", preset="rfdetr", width=72, height=40) as letterbox:
        images = letterbox([encode(pixels, "PNG") for pixels in pictures]).images
    for image, pixels in zip(images, pictures, strict=True):
        resized = bilinear(np.atleast_3d(pixels) / 255, 72, 40)
        expected = (resized - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        # Positions are float32. Rounding to bytes would move values by up to 9e-3.
        np.testing.assert_allclose(image, expected.transpose(2, 0, 1), rtol=0, atol=3e-4)


@pytest.mark.parametrize("where", ON_A_GPU)
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "uint8"])
def test_the_float_filter_gives_the_same_bits_on_both_devices(where, dtype):
    files = [b"", *(file for file, _ in files_and_pictures())]
    chosen = {"preset": "rfdetr", "width": 72, "height": 40, "fit": "contain", "dtype": dtype}
    chosen |= {"channel_order": "bgr", "fill": "1,20,200"}
    with running("cpu", **chosen) as cpu, running(where, "cuda_jpeg,cpu", **chosen) as gpu:
        np.testing.assert_array_equal(on_host(gpu(files).images), cpu(files).images)


@pytest.mark.parametrize("filter", FILTERS)
def test_a_frame_is_resized_like_its_file(filter):
    pixels = noise(301, 203)
    as_opencv_gives = np.ascontiguousarray(pixels[..., ::-1])
    with running("cpu", filter=filter, width=72, height=40) as letterbox:
        file, *frames = letterbox(
            [encode(pixels, "PNG"), pixels, as_opencv_gives[..., ::-1]]
        ).images
    np.testing.assert_array_equal(frames, [file, file])


@pytest.mark.parametrize("where", EVERYWHERE)
@pytest.mark.parametrize("stride", [None, 8])
def test_nhwc_is_the_same_tensor_transposed(where, stride):
    files = [encode(noise(200, 50)), b"", encode(noise(300, 90), "PNG")]
    chosen = {"preset": "rtmdet", "width": 72, "height": 40, "stride": stride}
    with running("cpu", **chosen) as planar:
        expected = planar(files).images
    with running(where, "cuda_jpeg,cpu", layout="nhwc", **chosen) as packed:
        images = on_host(packed(files).images)
    assert images.shape == (3, 24 if stride else 40, 72, 3) and images.flags.c_contiguous
    np.testing.assert_array_equal(images, expected.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(
        colours.picture(Settings(layout="nhwc", **chosen), images[0]),
        colours.picture(Settings(**chosen), expected[0]),
    )
