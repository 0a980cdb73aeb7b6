"""A bad image costs only its own row."""

import base64
import re
import struct
import zlib

import cv2
import numpy as np
import pytest

from tests.support import (
    LOSSLESS,
    PATHS,
    TOLERANCE,
    assert_failed_row,
    assert_row,
    bad_files,
    decoded,
    encode,
    half,
    jpeg,
    lossless,
    on_host,
    scene,
)
from triton_letterbox import Letterbox

BAD = bad_files()
MATES = [jpeg(seed=1), jpeg(200, 300, seed=2)]
JPEGS = {
    "baseline": jpeg(),
    "optimised 4:4:4": jpeg(optimize=True, subsampling=0),
    "restarts": jpeg(restart_marker_blocks=4),
    "progressive": jpeg(progressive=True),
    "grey": encode(scene(320, 200)[..., 0]),
}


@pytest.fixture(scope="module")
def small(path):
    with Letterbox(**PATHS[path], width=96, height=96, max_pixels=4_000_000) as letterbox:
        yield letterbox


def codes(batch):
    return [error and error.code for error in batch.errors]


@pytest.mark.parametrize("name", BAD)
def test_batch_mates_and_the_next_call_are_unchanged(letterbox, name):
    file, code = BAD[name]
    alone = on_host(letterbox(MATES).images)
    batch = letterbox([MATES[0], file, MATES[1]])
    assert_failed_row(batch, 1, code)
    np.testing.assert_array_equal(on_host(batch.images)[::2], alone)
    np.testing.assert_array_equal(on_host(letterbox(MATES).images), alone)


@pytest.mark.parametrize("padding", [0, 1, 100_000])
@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_cut_anywhere_is_truncated(small, kind, padding):
    file = JPEGS[kind]
    markers = [match.start() for match in re.finditer(rb"\xff[\xc0-\xd8\xda]", file)]
    cuts = {*range(2, len(file) - 8, 97), *(at + n for at in markers[1:] for n in range(4))}
    batch = small([file[:cut] + bytes(padding) for cut in sorted(cuts)])
    assert set(codes(batch)) == {"truncated"}


@pytest.mark.parametrize("kind", JPEGS)
def test_a_whole_jpeg_decodes_however_it_ends(letterbox, path, kind):
    file = JPEGS[kind]
    endings = [file[:-2], file[:-1], file[:-2] + bytes(99), file + b"\n", file + half(jpeg(seed=5))]
    batch = letterbox(endings)
    for row in range(len(endings)):
        assert_row(batch, row, file, TOLERANCE[path])


def test_a_scan_that_ends_in_a_zero_byte_is_not_taken_for_padding(small):
    files = (jpeg(24, 16, seed, quality=100) for seed in range(20_000))
    file = next(file for file in files if file[-3] == 0)
    batch = small([file[:-2], file[:-2] + bytes(9)])
    assert_row(batch, 0, file)
    assert_row(batch, 1, file)


@pytest.mark.parametrize("stray", [b"", b"\x01\x02"])
@pytest.mark.parametrize("kind", JPEGS)
def test_the_cpu_sees_a_cut_behind_an_end_marker(kind, stray):
    file = JPEGS[kind].replace(b"\xff\xdb", stray + b"\xff\xdb", 1)
    with Letterbox(device="cpu") as letterbox:
        batch = letterbox([file, half(file) + b"\xff\xd9"])
    assert_row(batch, 0, JPEGS[kind])
    assert codes(batch) == [None, "truncated"]


@pytest.mark.parametrize("kind", LOSSLESS)
def test_other_formats_cut_short(small, kind):
    file = lossless(kind, scene(90, 70))
    cuts = [file[:cut] for cut in range(40, len(file) - 20, len(file) // 23)]
    if kind in ("png", "jp2", "j2k-tiled"):
        cuts += [cut + bytes(len(file)) for cut in cuts]
    assert set(codes(small(cuts))) == {"truncated"}


def test_a_png_with_too_few_rows_is_corrupt(small):
    file = bytearray(encode(scene(30, 20), "PNG"))
    struct.pack_into(">I", file, 20, 40)
    struct.pack_into(">I", file, 29, zlib.crc32(file[12:29]))
    assert codes(small([file])) == ["corrupt"]


def test_damage_in_a_compressed_tiff_is_corrupt(small):
    file = bytearray(lossless("tiff-lzw", scene(90, 70)))
    file[5000:5100] = b"\xff" * 100
    assert codes(small([file])) == ["corrupt"]


def with_tiff_tags(file, values):
    file = bytearray(file)
    (start,) = struct.unpack_from("<I", file, 4)
    for at in range(start + 2, start + 2 + 12 * file[start], 12):
        if (tag := struct.unpack_from("<H", file, at)[0]) in values:
            struct.pack_into("<I", file, at + 8, values[tag])
    return file


@pytest.mark.parametrize("tags", [{257: 140}, {257: 140, 278: 140}, {256: 91}, {278: 0}])
def test_a_tiff_whose_strips_do_not_cover_it_is_corrupt(small, tags):
    file = with_tiff_tags(lossless("tiff", scene(90, 70)), tags)
    assert codes(small([file + b"x" * 50_000])) == ["corrupt"]


@pytest.mark.parametrize(
    ("offset", "value"),
    [(24, 0), (28, 0), (32, 1), (12, 700), (43, 0)],
    ids=["tile width", "tile height", "tile offset", "height", "sampling"],
)
def test_a_jpeg_2000_with_an_impossible_layout_is_corrupt(small, offset, value):
    file = bytearray(lossless("j2k-tiled", scene(90, 70)))
    struct.pack_into(">B" if offset > 40 else ">I", file, offset, value)
    assert codes(small([file])) == ["corrupt"]


def test_kinds_that_would_come_out_wrong_are_refused(small):
    files = [
        cv2.imencode(".tiff", np.full((9, 9), -1, np.int8))[1].tobytes(),
        encode(scene(9, 9), "JPEG2000", signed=True),
        encode(np.zeros((1, 1_000_001), np.uint8), "PNG"),
    ]
    assert codes(small(files)) == ["unsupported"] * len(files)


def test_float_samples_are_refused_and_not_clipped(small):
    assert codes(small([encode(np.full((9, 9), 0.5, np.float32), "TIFF")])) == ["unsupported"]


def test_limits(device):
    file = jpeg(100, 100)
    with Letterbox(device=device, max_pixels=100 * 100, max_bytes=len(file)) as letterbox:
        batch = letterbox([file, encode(np.zeros((101, 100), np.uint8), "PNG"), file + b"x"])
    assert codes(batch) == [None, "too_large", "too_large"]
    assert "max_pixels is 10,000" in batch.errors[1].message
    assert "max_bytes" in batch.errors[2].message


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's remarks on damaged tags
@pytest.mark.parametrize("kind", [*JPEGS, *LOSSLESS])
def test_random_damage_never_reaches_the_batch_mates(small, kind):
    file = JPEGS.get(kind) or lossless(kind, scene(90, 70))
    random = np.random.default_rng(7)
    alone = on_host(small(MATES).images)
    for _ in range(60):
        damaged = np.frombuffer(file, np.uint8).copy()
        reach = random.choice([200, 700, len(file)])
        damaged[random.integers(0, reach, 2)] = random.integers(0, 256, 2)
        batch = small([MATES[0], damaged, MATES[1]])
        np.testing.assert_array_equal(on_host(batch.images)[::2], alone)


def test_a_file_sent_as_text_is_unwrapped(letterbox, path):
    file, png = jpeg(), encode(scene(40, 30), "PNG")
    text = base64.b64encode(file)
    uri = b"data:image/png;base64," + base64.b64encode(png)
    batch = letterbox([text + bytes(7), uri, half(text), b"/etc/hostname", b"%PDF-1.7\n" * 9])
    assert_row(batch, 0, file, TOLERANCE[path])
    assert_row(batch, 1, png)
    assert codes(batch)[2:] == ["truncated", "unknown_format", "unknown_format"]
    assert "path" in batch.errors[3].message
    assert "PDF" in batch.errors[4].message


def test_a_padding_zero_that_could_end_a_scan_is_judged_alike_on_every_device(small):
    files = [jpeg(24, 16, seed)[:-3] + bytes(9) for seed in range(100)]
    on_the_cpu = [decoded(file) for file in files]
    assert codes(small(files)) == [code if isinstance(code, str) else None for code in on_the_cpu]
