"""A JPEG without its end marker decodes whatever follows it, unless it has lost data too."""

import re

import numpy as np
import pytest
from PIL import Image

from tests.decode.cpu import files
from tests.decode.cpu.files import assert_close, deepened, refusal
from tests.formats.trailers import FILE_TRAILERS, TRAILERS, junk
from tests.support import CORPUS, decoded, encode, jpeg, needs_corpus, scene
from triton_letterbox.decode.cpu.codecs import jpeg_unended

KINDS = {
    "baseline": encode,
    "optimised": lambda rgb: encode(rgb, optimize=True, subsampling=0),
    "progressive": lambda rgb: encode(rgb, progressive=True, quality=100),
    "restarts": lambda rgb: encode(rgb, restart_marker_blocks=4),
    "grey": lambda rgb: encode(rgb[..., 0].copy()),
    "CMYK": lambda rgb: encode(Image.fromarray(rgb).convert("CMYK")),
    "three scans": files.in_three_scans,
    "12-bit": lambda rgb: files.jpeg_of_depth(deepened(rgb, 12), 12),
    "lossless": lambda rgb: files.jpeg_of_depth(rgb, 8, lossless=True),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def is_refused(file):
    return str(decoded(file)) in ("truncated", "corrupt")


@each_kind
@pytest.mark.parametrize("seed", range(3))
def test_a_whole_scan_decodes_whatever_follows(make, seed):
    file = make(scene(97 + seed, 65, seed))
    for trailer in *TRAILERS.values(), b"\r\n", *(junk(999, 9 * seed + n) for n in range(5)):
        assert_close(decoded(file[:-2] + trailer), decoded(file))


@pytest.mark.parametrize("rows", range(16, 80, 8))
def test_a_progressive_scan_may_end_in_a_run_of_flat_blocks(rows):
    pixels = scene(64, 96)
    pixels[-rows:] = 200
    file = encode(pixels, progressive=True)
    assert_close(decoded(file[:-2] + TRAILERS["random bytes"]), decoded(file))


@each_kind
def test_a_cut_of_any_size_is_refused_before_another_file(make):
    file = make(scene(96, 64))
    start = file.index(b"\xff\xda")
    for cut in *range(start, len(file) - 2, len(file) // 20), *range(len(file) - 9, len(file) - 2):
        for name, trailer in FILE_TRAILERS.items():
            assert is_refused(file[:cut] + trailer), (cut, name)


@each_kind
def test_a_cut_is_refused_before_junk(make):
    """Junk that is as long as what was lost may happen to be a valid end for the scan."""
    file = make(scene(320, 240))
    for cut in np.linspace(file.index(b"\xff\xda"), len(file) - 3000, 6, dtype=int):
        for name, trailer in (TRAILERS | {"other junk": junk(9999, cut)}).items():
            assert is_refused(file[:cut] + trailer), (cut, name)


@each_kind
@pytest.mark.parametrize("name", ["text", "one byte repeated", "zeros and then junk"])
def test_a_small_cut_is_refused_before_junk_that_has_a_pattern(make, name):
    file = make(scene(96, 64))
    for lost in range(40, 400, 37):
        assert is_refused(file[:-lost] + TRAILERS[name]), lost


def test_random_bytes_seldom_pass_for_a_small_cut():
    file = jpeg(96, 64)
    assert sum(not is_refused(file[:-100] + junk(2000, seed)) for seed in range(200)) < 40


def test_a_file_that_is_cut_between_its_scans_is_refused_whatever_follows():
    file = jpeg(96, 64, progressive=True)
    for marker in list(re.finditer(rb"\xff[\xc4\xda]", file))[3:]:
        for name, trailer in TRAILERS.items():
            if name != "a marker at once":  # that is how an encoder may end a file early
                assert is_refused(file[: marker.start()] + trailer), (marker, name)


def test_a_cut_in_the_header_does_not_give_the_next_picture():
    file = jpeg(96, 64)
    table = file.index(b"\xff\xdb")
    for cut in range(table + 4, table + 45):
        assert "second JPEG" in refusal(file[:cut] + jpeg(96, 64, seed=1)).message


def test_stray_bytes_may_follow_a_thumbnail():
    exif = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + jpeg(16, 16)
    file = jpeg(exif=exif)
    assert_close(decoded(file.replace(exif, exif + b"stray")), decoded(file))


@needs_corpus
def test_arithmetic_coding_needs_a_known_file_after_it():
    file = (CORPUS / "formats/jpeg_arithmetic.jpg").read_bytes()
    for name, trailer in TRAILERS.items():
        assert is_refused(file[:-40] + trailer), name
        if name in FILE_TRAILERS:
            assert_close(decoded(file[:-2] + trailer), decoded(file))


def test_the_search_for_the_last_block_counts_as_work(monkeypatch):
    file = jpeg(100, 100, progressive=True)[:-2]
    monkeypatch.setattr(jpeg_unended, "MAX_SCANNED_PIXELS", 100 * 100 * 10)
    assert decoded(file + TRAILERS["MP4"]).shape == (100, 100, 3)
    assert decoded(file + TRAILERS["text"]) == "too_large"
