"""Our calls into libwebp give what Pillow and OpenCV give, on good files and on damaged ones."""

import struct

import numpy as np
import pytest
from PIL import Image

from tests.support import decoded, encode, noise, opencv_decode, peek, scene
from triton_letterbox.core.errors import ImageError
from triton_letterbox.decode.cpu.codecs import libwebp, webp

RGB = scene(67, 45)
RGBA = np.dstack([RGB, noise(67, 45, 1)[..., 0] // 128 * 200])


def animation(pixels, **options):
    return encode(
        pixels, "WEBP", save_all=True, append_images=[Image.fromarray(~pixels)], **options
    )


def on_a_larger_canvas(file):
    """The first frame then starts at (6, 4), and leaves a border all round."""
    file = bytearray(file)
    file[24:30] = (99).to_bytes(3, "little") + (79).to_bytes(3, "little")
    struct.pack_into("<HxH", file, file.index(b"ANMF") + 8, 3, 2)
    return bytes(file)


STILLS = {
    "lossy": encode(RGB, "WEBP"),
    "lossy, extended": encode(RGB, "WEBP", orientation=1, icc_profile=b"odd"),
    "lossy with alpha": encode(RGBA, "WEBP"),
    "lossless": encode(RGB, "WEBP", lossless=True),
    "lossless with alpha": encode(RGBA, "WEBP", lossless=True, exact=True, orientation=1),
}
KINDS = STILLS | {
    "animated": animation(RGB),
    "animated with alpha": animation(RGBA, lossless=True),
    "a small first frame": on_a_larger_canvas(animation(RGB)),
    "a small first frame with alpha": on_a_larger_canvas(animation(RGBA)),
}


def by_pillow(file, background):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(libwebp, "is_available", lambda: False)
        return decoded(file, background, (64, 64))


def mutations(file, count):
    """Changed bytes, most of them among the first chunks, and cuts that zeros or junk fill up."""
    random = np.random.default_rng(len(file))
    for number in range(count):
        changed = bytearray(file)
        at = int(random.integers(4, 100 if number % 2 else len(file)))
        if number % 7 == 0:
            changed[at:] = random.bytes(len(file) - at) if number % 3 else bytes(len(file) - at)
        elif number % 7 == 1:
            changed[4:] = struct.pack("<I", max(at - 8, 0)) + changed[8:at]
        else:
            changed[at] ^= 1 << int(random.integers(8))
        yield bytes(changed)


def test_libwebp_can_be_called():
    assert libwebp.is_available()


@pytest.mark.parametrize("kind", STILLS)
def test_a_still_equals_opencv(kind):
    np.testing.assert_array_equal(decoded(STILLS[kind]), opencv_decode(STILLS[kind]))


@pytest.mark.parametrize("background", [None, (9, 99, 199)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_equals_pillow(kind, background):
    pixels = decoded(KINDS[kind], background, (64, 64))
    assert isinstance(pixels, np.ndarray)
    np.testing.assert_array_equal(pixels, by_pillow(KINDS[kind], background))


@pytest.mark.parametrize("kind", KINDS)
def test_mutations_get_the_answer_that_pillow_gives(kind):
    answers = set()
    for number, file in enumerate(mutations(KINDS[kind], 300)):
        try:
            header = peek(file, max_pixels=10**6)
        except ImageError:
            continue
        background = (9, 99, 199) if number % 4 < 2 else None
        expected = by_pillow(file, background)
        np.testing.assert_array_equal(decoded(file, background, (64, 64)), expected)
        answers.add(expected if isinstance(expected, str) else "a picture")
        try:
            planes = webp.planes(memoryview(file)[: header.length], header, False, 10**7)
        except (ValueError, ImageError):
            assert expected == "corrupt"
        else:
            assert not (planes and isinstance(expected, str))
    assert answers == {"a picture", "corrupt"}
