"""Every kind of PNG gives OpenCV's bytes, and damage is seen."""

import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.decode.cpu.files import (
    GREY,
    RGB,
    assert_close,
    cgbi,
    deepened,
    png,
    png_chunk,
    png_of,
    refusal,
)
from tests.formats.trailers import TRAILERS
from tests.support import decoded, encode, noise, opencv_decode, scene, upright
from triton_letterbox.formats.png import chunks

CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}


@pytest.mark.parametrize("interlaced", [False, True])
@pytest.mark.parametrize(("kind", "bits"), [(k, bits) for k in DEPTHS for bits in DEPTHS[k]])
def test_every_kind(kind, bits, interlaced):
    samples = np.random.default_rng(0).integers(0, 1 << bits, (19, 37, CHANNELS[kind]))
    palette = {"PLTE": noise(1 << bits, 1).tobytes()} if kind == 3 else {}
    file = png(samples, bits, kind, interlaced, gAMA=(35_000).to_bytes(4, "big"), **palette)
    assert_close(decoded(file), opencv_decode(file))


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (700, 900), (150_000, 3)])
@pytest.mark.parametrize("kind", [0, 2, 6])
def test_any_mix_of_filters(kind, size):
    width, height = size
    random = np.random.default_rng(1)
    rows = random.integers(0, 256, (height, 1 + width * CHANNELS[kind]), np.uint8)
    rows[:, 0] = random.integers(0, 5, height)
    rows[height // 5 : height * 2 // 3, 0] = 1
    file = png_of(width, height, 8, kind, zlib.compress(rows.tobytes(), 1))
    assert_close(decoded(file), opencv_decode(file))


def test_the_usual_writers():
    pixels = scene(640, 480)
    assert_close(decoded(cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()), pixels)
    assert_close(decoded(encode(pixels, "PNG")), pixels)


@pytest.mark.parametrize("bits", [8, 16])
def test_damage_behind_good_checksums(bits):
    row = b"\0" + bytes(range(3 * bits))
    whole = zlib.compress(row * 20)
    streams = {
        "no data": b"",
        "too few rows": zlib.compress(row * 19),
        "a short row": zlib.compress((row * 20)[:-1]),
        "an unknown filter": zlib.compress(row * 19 + b"\5" + row[1:]),
        "half a stream": whole[: len(whole) // 2],
        "no stream": b"\x78\x9c" + b"\xff" * 50,
    }
    for name, stream in streams.items():
        assert decoded(png_of(8, 20, bits, 2, stream)) == "corrupt", name
    spare_row = png_of(8, 20, bits, 2, zlib.compress(row * 21))
    assert_close(decoded(spare_row), decoded(png_of(8, 20, bits, 2, whole)))


def test_a_flipped_bit_in_any_chunk_that_matters_is_seen():
    for file in encode(noise(9, 9), "PNG"), png(noise(9, 9) & 1, 8, 2, tRNS=bytes(6)):
        for at in range(12, len(file) - 12):
            damaged = bytearray(file)
            damaged[at] ^= 1
            if b"tRNS" not in damaged and b"tRNS" in file:  # now a chunk of no meaning
                continue
            assert isinstance(decoded(damaged, (1, 2, 3)), str), at


KINDS = {
    "RGB": png(RGB, 8, 2),
    "interlaced": png(RGB, 8, 2, interlaced=True),
    "palette": png(GREY, 8, 3, PLTE=noise(256, 1).tobytes()),
    "16-bit": png(deepened(RGB, 16), 16, 2),
    "many chunks": cv2.imencode(".png", scene(150, 100))[1].tobytes(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_all_the_pixels_decode_without_iend_whatever_follows(kind):
    file, expected = KINDS[kind], opencv_decode(KINDS[kind])
    for lost in range(1, 13):
        for trailer in b"", bytes(99), *TRAILERS.values():
            assert_close(decoded(file[:-lost] + trailer), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_lost_pixels_are_refused_whatever_follows(kind):
    file = KINDS[kind]
    ends = [end for name, _, end in chunks(memoryview(file)) if name != b"IEND"][:-1]
    for cut in *range(40, len(file) - 16, len(file) // 9), *ends, len(file) - 17:
        assert decoded(file[:cut]) == decoded(file[:cut] + bytes(len(file))) == "truncated"
        for name, trailer in TRAILERS.items():
            assert str(decoded(file[:cut] + trailer)) in ("truncated", "corrupt"), (cut, name)


def test_an_orientation_after_the_pixels_is_kept_without_iend_and_refused_if_cut():
    exif = Image.Exif()
    exif[274] = 6
    file = KINDS["RGB"][:-12] + png_chunk(b"eXIf", exif.tobytes()[6:])
    assert_close(decoded(file), upright(RGB, 6))
    assert decoded(file[:-12]) == decoded(file[:-12] + bytes(99)) == "truncated"


@pytest.mark.parametrize("interlaced", [False, True])
def test_apples_cgbi(interlaced):
    assert_close(decoded(cgbi(RGB, interlaced)), RGB)
    halved = np.dstack([RGB // 2, np.full_like(GREY, 128)])  # premultiplied by its alpha
    file = cgbi(halved, interlaced)
    assert_close(decoded(file), RGB // 2)
    assert_close(decoded(file[:-12], (255, 255, 255)), RGB // 2 + 127)
    assert {decoded(file[:cut] + bytes(9999)) for cut in range(9, len(file) - 16, 99)} == {
        "truncated"
    }


def test_a_cgbi_that_is_damaged_or_of_another_kind_is_named():
    start = cgbi(RGB)[:24]
    too_many_rows = zlib.compress(bytes(10**7))[2:-4]
    for kind, stream, code in (0, b"x", "unsupported"), (2, too_many_rows, "corrupt"):
        error = refusal(start + png_of(8, 8, 8, kind, stream)[8:])
        assert (error.code, "CgBI" in error.message) == (code, True)
