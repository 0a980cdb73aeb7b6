"""Alpha is dropped, or laid over `background`, in the same way in every format."""

import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from tests.decode.cpu import files
from tests.decode.cpu.files import (
    ALPHA,
    GREY,
    GREY_ALPHA,
    HEIC_RGBA,
    RGB,
    RGBA,
    as_rgb,
    assert_close,
    cdef,
    deepened,
    jp2,
    png,
    tiff,
)
from tests.support import PATHS, TOLERANCE, assert_row, decoded, encode, jpeg, noise
from triton_letterbox import Letterbox

BACKGROUND = (250, 10, 130)
PALETTE = noise(256, 1)[0]
OPACITIES = noise(256, 1, 3)[0, :, 0]


def over(colour, alpha, premultiplied=False):
    opacity = alpha[..., None] / 255
    front = colour if premultiplied else colour * opacity
    return np.rint(front + np.array(BACKGROUND) * (1 - opacity)).astype(np.uint8)


def times_alpha(rgba):
    return np.dstack([rgba[..., :3].astype(int) * rgba[..., 3:] // 255, rgba[..., 3]]).astype("u1")


def bmp_with_alpha(rgba):
    height, width = rgba.shape[:2]
    masks = (0xFF, 0xFF00, 0xFF0000, 0xFF000000)
    header = struct.pack("<IiiHHI20x4I52x", 108, width, -height, 1, 32, 3, *masks)
    return struct.pack("<2sI4xI", b"BM", 122 + rgba.size, 122) + header + rgba.tobytes()


def gif_with_key(key):
    image = Image.fromarray(GREY)
    image.putpalette(PALETTE.tobytes())
    return encode(image, "GIF", transparency=key, optimize=False)


def keyed(samples, bits, kind, colour):
    """A PNG whose first pixel's colour is transparent, and what it holds."""
    key = np.atleast_3d(samples)[0, 0]
    alpha = (np.atleast_3d(samples) != key).any(axis=2) * 255
    return png(samples, bits, kind, tRNS=key.astype(">u2").tobytes()), colour, alpha


GREYS = as_rgb(GREY)
DEEP, DEEP_GREY = deepened(RGBA, 16), deepened(GREY_ALPHA, 16)
KEY = int(GREY[0, 0])
ALPHA_FIRST = cdef((0, 1, 0), (1, 0, 1), (2, 0, 2), (3, 0, 3))
# Name: the file, its colour and its alpha.
STRAIGHT = {
    "PNG": (encode(RGBA, "PNG"), RGB, ALPHA),
    "PNG interlaced": (png(RGBA, 8, 6, interlaced=True), RGB, ALPHA),
    "PNG 16-bit": (png(DEEP, 16, 6), RGB, ALPHA),
    "PNG grey": (png(GREY_ALPHA, 8, 4), GREYS, ALPHA),
    "PNG 16-bit grey": (png(DEEP_GREY, 16, 4), GREYS, ALPHA),
    "PNG palette": (
        png(GREY, 8, 3, PLTE=PALETTE.tobytes(), tRNS=OPACITIES.tobytes()),
        PALETTE[GREY],
        OPACITIES[GREY],
    ),
    "PNG key": keyed(RGB & 0xC0, 8, 2, RGB & 0xC0),
    "PNG 16-bit key": keyed(deepened(RGB & 0xC0, 16), 16, 2, RGB & 0xC0),
    "PNG grey key": keyed(GREY, 8, 0, GREYS),
    "PNG 2-bit key": keyed(GREY >> 6, 2, 0, (GREYS >> 6) * 85),
    "PNG 16-bit grey key": keyed(deepened(GREY, 16), 16, 0, GREYS),
    "GIF": (gif_with_key(KEY), PALETTE[GREY], (GREY != KEY) * 255),
    "WebP": (encode(RGBA, "WEBP", lossless=True, exact=True), RGB, ALPHA),
    "BMP": (bmp_with_alpha(RGBA), RGB, ALPHA),
    "TIFF": (tiff(RGBA, extrasamples=[2]), RGB, ALPHA),
    "TIFF 16-bit": (tiff(DEEP, extrasamples=[2], compression="lzw", planar=True), RGB, ALPHA),
    "TIFF 16-bit grey": (tiff(DEEP_GREY, "minisblack", extrasamples=[2]), GREYS, ALPHA),
    "TIFF second extra": (tiff(np.dstack([RGB, GREY, ALPHA]), extrasamples=[0, 2]), RGB, ALPHA),
    "JPEG 2000": (encode(RGBA, "JPEG2000"), RGB, ALPHA),
    "JPEG 2000 grey": (encode(GREY_ALPHA, "JPEG2000"), GREYS, ALPHA),
    "JPEG 2000 12-bit": (files.jpeg2000(deepened(RGBA, 12), 12, "j2k"), RGB, ALPHA),
    "JPEG 2000 alpha first": (jp2(np.dstack([ALPHA, RGB]), cdef=ALPHA_FIRST), RGB, ALPHA),
    "AVIF": (bytes(imagecodecs.avif_encode(RGBA, 100, speed=10)), RGB, ALPHA),
    "HEIC": (files.heic("rgba"), HEIC_RGBA[..., :3], HEIC_RGBA[..., 3]),
    "HEIC grey": (files.heic("grey-alpha"), as_rgb(HEIC_RGBA[..., 0]), HEIC_RGBA[..., 3]),
    "HEIC 10-bit": (files.heic("rgba-10-bit"), HEIC_RGBA[..., :3], HEIC_RGBA[..., 3]),
}
COLOURS = (0, 0, 1), (1, 0, 2), (2, 0, 3)
PREMULTIPLIED = {
    "TIFF": (tiff(times_alpha(RGBA), extrasamples=[1]), times_alpha(RGBA)),
    "JPEG 2000": (jp2(times_alpha(RGBA), cdef=cdef(*COLOURS, (3, 2, 0))), times_alpha(RGBA)),
    "HEIC": (files.heic("premultiplied"), times_alpha(HEIC_RGBA)),
}
OPAQUE = {
    "TIFF with an unspecified sample": tiff(RGBA, extrasamples=[0]),
    "JPEG 2000 with an unspecified one": jp2(RGBA, cdef=cdef(*COLOURS, (3, 65535, 65535))),
    "BMP with an unused byte": encode(RGBA, "BMP"),
    "16-bit PNG": png(deepened(RGB, 16), 16, 2),
    **{name: encode(RGB, name) for name in ("JPEG", "PNG", "GIF", "WEBP", "AVIF", "PPM")},
}


@pytest.mark.parametrize("kind", STRAIGHT)
def test_straight_alpha(kind):
    file, colour, alpha = STRAIGHT[kind]
    assert_close(decoded(file), colour)
    assert_close(decoded(file, BACKGROUND), over(colour, alpha))


@pytest.mark.parametrize("kind", PREMULTIPLIED)
def test_premultiplied_alpha(kind):
    file, stored = PREMULTIPLIED[kind]
    assert_close(decoded(file), stored[..., :3])
    assert_close(decoded(file, BACKGROUND), over(stored[..., :3], stored[..., 3], True))


def test_premultiplied_avif():
    file = encode(HEIC_RGBA, "AVIF", alpha_premultiplied=True, quality=100, subsampling="4:4:4")
    assert_close(decoded(file, BACKGROUND), over(HEIC_RGBA[..., :3], HEIC_RGBA[..., 3]), 3)


@pytest.mark.parametrize("kind", OPAQUE)
def test_opaque_pictures_are_unchanged(kind):
    assert_close(decoded(OPAQUE[kind], BACKGROUND), decoded(OPAQUE[kind]))


def test_the_setting_applies_before_the_resize(path):
    with Letterbox(**PATHS[path], background=BACKGROUND) as letterbox:
        batch = letterbox(
            [STRAIGHT["PNG"][0], STRAIGHT["TIFF"][0], STRAIGHT["JPEG 2000"][0], jpeg()]
        )
    for row in range(3):
        assert_row(batch, row, over(RGB, ALPHA))
    assert_row(batch, 3, jpeg(), TOLERANCE[path])
