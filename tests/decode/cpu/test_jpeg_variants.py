"""JPEG-LS, DNL and the other valid kinds of JPEG are decoded or named, and never called corrupt."""

import imagecodecs
import numpy as np
import pytest

from benchmarks import crafted
from tests.decode.cpu import files
from tests.decode.cpu.files import GREY, RGB, as_rgb, assert_close, deepened, refusal, with_dnl
from tests.formats.header_files import code_of
from tests.formats.trailers import TRAILERS
from tests.support import decoded, jpeg, peek


def jpeg_ls(samples, **options):
    return bytes(imagecodecs.jpegls_encode(samples, **options))


def test_jpeg_ls():
    for samples, shown in (RGB, RGB), (GREY, as_rgb(GREY)), (deepened(RGB, 16), RGB):
        file = jpeg_ls(samples)
        without_spiff = file[file.index(b"\xff\xd8\xff\xf7") :]
        for each in file, without_spiff, file + bytes(9), file + jpeg():
            assert_close(decoded(each), shown)
    assert_close(decoded(jpeg_ls(RGB, level=2)), RGB, 2)


def test_jpeg_ls_with_a_scan_for_each_component():
    greys = [jpeg_ls(RGB[..., channel].copy()) for channel in range(3)]
    file = b"\xff\xd8\xff\xf7\0\x11\x08\0\x2b\0\x3d\3\1\x11\0\2\x11\0\3\x11\0"
    for number, grey in enumerate(greys, start=1):
        scan = grey[grey.index(b"\xff\xda") : -2]
        file += scan[:5] + bytes([number]) + scan[6:]
    assert_close(decoded(file + b"\xff\xd9"), RGB)


def test_a_cut_jpeg_ls_is_refused_whatever_follows():
    file = jpeg_ls(RGB)
    for cut in *range(90, len(file), 397), len(file) - 3:
        assert decoded(file[:cut]) == decoded(file[:cut] + bytes(9999)) == "truncated"
        for name, trailer in TRAILERS.items():
            assert str(decoded(file[:cut] + trailer)) in ("truncated", "corrupt"), name


@pytest.mark.parametrize(
    "file",
    [jpeg(), jpeg(restart_marker_rows=1), jpeg(progressive=True), files.in_three_scans(RGB)],
    ids=["baseline", "restarts", "progressive", "three scans"],
)
def test_the_height_may_come_after_the_first_scan(file):
    late = with_dnl(file)
    for each in late, late[:-2], late + b"more", late[:-2] + TRAILERS["MP4"]:
        assert_close(decoded(each), decoded(file))
        assert (peek(each).scan, peek(each).ordinary) == (None, False)
    at = late.index(b"\xff\xdc\0\4")
    assert decoded(late[: at - 50] + late[at:]) == "truncated"
    assert decoded(late[:at] + late[at + 6 :]) == "corrupt"
    assert code_of(late, max_pixels=1000) == "too_large"


def with_frame(marker):
    return jpeg().replace(b"\xff\xc0", bytes([0xFF, marker]), 1)


def with_hierarchy():
    file = jpeg()
    at = file.index(b"\xff\xc0")
    return file[:at] + b"\xff\xde" + file[at + 2 : at + 19] + file[at:]


@pytest.mark.parametrize(
    ("file", "name"),
    [
        (with_frame(0xCB), "lossless JPEG with arithmetic coding"),
        *((with_frame(marker), "hierarchical") for marker in (0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF)),
        (with_hierarchy(), "hierarchical"),
        (with_frame(0xF9), "JPEG-LS"),
        (jpeg_ls(files.RGBA), "JPEG-LS of 4 components"),
        (jpeg_ls(RGB).replace(b"\3\1\x11", b"\3\1\x22", 1), "JPEG-LS with subsampling"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_kind_that_is_not_read_is_named(file, name):
    error = refusal(file)
    assert (error.code, name in error.message) == ("unsupported", True)


def test_a_small_file_of_many_scans_decodes():
    assert_close(decoded(crafted.many_scans(100, 499)), np.full((100, 100, 3), 128))
