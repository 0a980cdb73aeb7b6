"""TIFF with signed or Lab samples, with many bands, or with wrong byte counts."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.decode.cpu import files
from tests.decode.cpu.files import (
    ALPHA,
    GREY,
    RGB,
    as_rgb,
    assert_close,
    deepened,
    refusal,
    tiff,
    with_tag,
)
from tests.formats.header_files import error_of
from tests.formats.trailers import TRAILERS
from tests.support import decoded, encode, peek

LAYOUTS = {
    "plain": {},
    "big-endian": {"byteorder": ">"},
    "strips": {"rowsperstrip": 8},
    "planes": {"planar": True},
    "tiles": {"tile": (16, 32)},
    "BigTIFF": {"bigtiff": True, "byteorder": ">", "tile": (16, 16), "planar": True},
    "LZW": {"compression": "lzw", "predictor": True},
    "deflate tiles": {"compression": "zlib", "tile": (16, 32), "byteorder": ">"},
    "PackBits strips": {"compression": "packbits", "rowsperstrip": 8},
    "Zstandard planes": {"compression": "zstd", "planar": True},
    "LZMA": {"compression": "lzma"},
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def of_depth(samples, bits):
    return samples if bits == 8 else deepened(samples, bits)


@each_layout
@pytest.mark.parametrize("bits", [8, 16, 32])
def test_signed_samples_keep_their_top_8_bits_unless_one_is_negative(bits, layout):
    samples = of_depth(RGB // 2, bits).astype(f"i{bits // 8}")
    grey = tiff(samples[..., 1], "minisblack", **layout | {"planar": False})
    assert_close(decoded(grey), as_rgb(GREY // 2))
    assert_close(decoded(tiff(samples, **layout)), RGB // 2)
    assert not peek(tiff(samples, **layout)).ordinary
    samples[-1, -1, -1] = -3
    error = refusal(tiff(samples, **layout))
    assert (error.code, "negative" in error.message) == ("unsupported", True)


def test_float_samples_among_others_are_refused():
    file = with_tag(tiff(RGB.astype("i4")), "SampleFormat", lambda _: np.array([1, 1, 3]))
    assert error_of(file).code == "unsupported"


# The colours of a patch each, and their L, a and b under D50.
PATCHES = np.uint8([[(255, 255, 255), (0, 0, 0), (119, 119, 119), (200, 60, 50), (60, 90, 200)]])
LAB = np.array([[(100, 0, 0), (0, 0, 0), (50, 0, 0), (47.3, 55.6, 39.3), (41, 18.4, -61.9)]])


@each_layout
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("photometric", ["cielab", "icclab"])
def test_lab(photometric, bits, layout):
    steps = 1 << bits - 8
    offset = 128 * steps * (photometric == "icclab")
    values = LAB * (((1 << bits) - 1) / 100, steps, steps) + (0, offset, offset)
    samples = np.rint(values).astype(int).astype(f"u{bits // 8}")
    assert_close(decoded(tiff(samples, photometric, **layout)), PATCHES, 8)  # as LittleCMS rounds


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "jpeg"])
def test_lab_has_pillows_colours(compression):
    file = encode(Image.fromarray(RGB).convert("LAB"), "TIFF", compression=compression)
    assert_close(decoded(file), np.asarray(Image.open(io.BytesIO(file)).convert("RGB")))


def test_lab_with_alpha():
    white = np.uint8([[(255, 0, 0, 255), (255, 0, 0, 0)]])
    file = tiff(white, "cielab", extrasamples=[2])
    assert_close(decoded(file, (1, 2, 3)), np.uint8([[(255, 255, 255), (1, 2, 3)]]), 1)


def test_other_lab_is_named():
    error = refusal(tiff(RGB, "itulab"))
    assert (error.code, "Lab" in error.message) == ("unsupported", True)


@each_layout
@pytest.mark.parametrize("bands", [3, 4, 7])
@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_bands_are_not_taken_for_grey(dtype, bands, layout):
    samples = np.dstack([GREY // 2] * bands).astype(dtype)
    with_alpha = np.dstack([samples, ALPHA // 2]).astype(dtype)
    for file in (
        tiff(samples, "minisblack", extrasamples=[0] * (bands - 1), **layout),
        tiff(with_alpha, "miniswhite", extrasamples=[0] * (bands - 1) + [2], **layout),
    ):
        error = error_of(file)
        assert (error.code, f"{bands} bands" in error.message) == ("unsupported", True)


@each_layout
def test_grey_with_alpha_and_rgb_with_extra_samples_decode(layout):
    for extra in 2, 0:  # alpha, and unspecified
        file = tiff(files.GREY_ALPHA, "minisblack", extrasamples=[extra], **layout)
        assert_close(decoded(file), as_rgb(GREY))
    assert_close(decoded(tiff(np.dstack([RGB, RGB]), extrasamples=[0, 0, 0], **layout)), RGB)


WRONG_COUNTS = {
    "one too high": lambda counts: counts + 1,
    "1,000 too high": lambda counts: counts + 1000,
    "the highest there is": lambda counts: counts * 0 + 0xFFFFFFFF,
    "zero": lambda counts: counts * 0,
}


@each_layout
@pytest.mark.parametrize("wrong", WRONG_COUNTS)
def test_wrong_byte_counts_do_not_cost_a_whole_picture(wrong, layout):
    file = tiff(RGB, **layout, counts=WRONG_COUNTS[wrong])
    for padding in 0, 9, 5000:
        assert_close(decoded(file + bytes(padding)), RGB)
        assert not peek(file + bytes(padding)).ordinary


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "packbits"])
@pytest.mark.parametrize("wrong", WRONG_COUNTS)
def test_wrong_byte_counts_in_libtiffs_layout(wrong, compression):
    file = encode(RGB, "TIFF", compression=compression)
    assert_close(decoded(with_tag(file, "StripByteCounts", WRONG_COUNTS[wrong])), RGB)


@each_layout
@pytest.mark.parametrize("wrong", [None, *WRONG_COUNTS])
def test_lost_pixels_are_refused_whatever_the_byte_counts(wrong, layout):
    file = tiff(RGB, **layout, counts=WRONG_COUNTS.get(wrong))
    for lost in range(40, len(file) // 2, 397):
        # Bytes that make up for all that was lost pass for uncompressed pixels.
        endings = [b"", bytes(lost // 2), *(each[: lost // 2] for each in TRAILERS.values())]
        results = [decoded(file[:-lost] + ending) for ending in endings]
        assert {str(result)[:20] for result in results} <= {"truncated", "corrupt"}, lost
