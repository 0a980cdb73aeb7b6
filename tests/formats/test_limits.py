"""What a file may cost before it is decoded. `python -m benchmarks.limits` gives the times."""

import re
import struct
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from benchmarks import crafted
from tests import fuzz_headers
from tests.decode.cpu.files import in_three_scans
from tests.formats.header_files import FILES, code_of, error_of, inspected, tiff
from tests.formats.heif_files import heif, hevc
from tests.support import encode, noise, peek

HUGE = {format: crafted.huge(format) for format in crafted.FORMATS}
HUGE["HEIC"] = heif(hevc(16000, 16000))


def with_peak(call, file):
    call(file)  # whatever the first call imports or compiles is not the file's cost
    tracemalloc.start()
    try:
        return call(file), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("format", HUGE)
def test_a_huge_header_is_refused_with_nothing_allocated(format):
    error, peak = with_peak(error_of, HUGE[format] + b"x" * 10**6)
    assert error.code == "too_large"
    assert "16000 x 16000" in error.message
    assert peak < 30_000


@pytest.mark.parametrize("name", crafted.MANY_PARTS)
def test_many_parts_take_little_memory_and_too_many_are_refused(name):
    make, count = crafted.MANY_PARTS[name]
    header, peak = with_peak(inspected, make(count // 10))
    assert peak < 100_000
    assert inspected(make(count)).upright_size == header.upright_size
    error = error_of(make(2 * count))
    assert (error.code, "has more than" in error.message) == ("too_large", True)


@pytest.mark.parametrize("part", [b"\xff\xe1\0\0", b"\xff\xfe\0\2x", b"\xff\xdd\0\4\0\0"])
@pytest.mark.parametrize("landmark", [b"\xff\xdb", b"\xff\xd9"])
def test_a_flood_of_jpeg_segments_is_refused_before_and_after_the_scans(part, landmark):
    file = FILES["jpeg-progressive"].replace(landmark, part * 20_000 + landmark, 1)
    assert code_of(file) == "too_large"


@pytest.mark.parametrize("process", [0xC2, 0xCA], ids=["Huffman", "arithmetic"])
@pytest.mark.parametrize("ending", [b"\xff\xd9", b""], ids=["ended", "not ended"])
def test_scans_times_pixels_are_limited(process, ending):
    def file(side, scans):
        return crafted.many_scans(side, scans, process)[:-2] + ending

    error = error_of(file(15_811, 499), max_pixels=250_000_000)
    assert error.code == "too_large"
    assert "scans times pixels is 6,000,000,000" in error.message
    assert inspected(file(15_811, 23), max_pixels=250_000_000).width == 15_811
    assert inspected(file(3000, 499), max_pixels=3000 * 3000).width == 3000


def test_repeated_sequential_scans_count_too():
    file = bytearray(in_three_scans(noise(16, 16)))
    struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, 15_000, 15_000)
    scan = file[file.rindex(b"\xff\xda") : -2] + b"x" * 20_000
    assert code_of(file[:-2] + scan * 30 + b"\xff\xd9", max_pixels=250_000_000) == "too_large"


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_libjpegs_progressive_scripts_pass_at_the_largest_size(mode):
    file = bytearray(encode(Image.new(mode, (8, 8)), progressive=True))
    struct.pack_into(">HH", file, file.index(b"\xff\xc2") + 5, 15_811, 15_811)
    assert inspected(file[:-2] + b"x" * 10**6 + b"\xff\xd9", max_pixels=250_000_000).width == 15_811


def test_the_limit_on_data_parts_grows_with_the_file():
    file = FILES["gif"][:-2] + (b"\xff" + b"x" * 255) * 150_000 + b"\0;"
    assert peek(file).length == len(file)


def test_a_long_animation_is_within_the_limits():
    frames = [Image.fromarray(noise(4, 4, seed)) for seed in range(2)]
    file = encode(frames[0], "GIF", save_all=True, append_images=frames[1:], duration=20)
    frame = file[file.rindex(b"!\xf9\4") : -1]
    assert peek(file[:-1] + frame * 10_000 + b";").width == 4


def jpeg_2000_with(components):
    file = encode(np.zeros((9, 9), np.uint8), "JPEG2000", no_jp2=True)
    size, count = struct.pack(">H", 38 + 3 * components), struct.pack(">H", components)
    return file[:4] + size + file[6:40] + count + b"\7\1\1" * components + file[45:]


def tiff_with_overlapping_tags():
    file = tiff(9, 9, dict.fromkeys(range(60_000, 60_100), 0), piece_bytes=4000)
    return file.replace(struct.pack("<HII", 4, 1, 0), struct.pack("<HII", 4, 1000, 8))


HIDDEN = {
    "a huge TIFF tile": tiff(16, 16, {322: 8192, 323: 8192}),
    "wide tiles on a thin TIFF": tiff(1, 16_000, {322: 65_536, 323: 16}, pieces=1000),
    "TIFF samples": tiff(16, 16, {277: 60_000}),
    "TIFF strips": tiff(1, 200_000, {278: 1}, pieces=200_000),
    "TIFF strips that overlap": tiff(1, 1000, {278: 1}, pieces=1000, piece_bytes=100_000),
    "TIFF tags that overlap": tiff_with_overlapping_tags(),
    "a repeated TIFF tag": re.sub(
        b"(?s).\xeb\4\0", b"\1\xeb\4\0", tiff(9, 9, dict.fromkeys(range(0xEB00, 0xEB80), 0))
    ),
    "JPEG 2000 components": jpeg_2000_with(16_000),
    "a PNM comment": b"P5 #" + b"c" * 10**6 + b"\n1 1 255 x",
    "PNM comments between samples": b"P2 1 1 255\n" + b"#\n" * 20_000 + b"1\n",
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_cost_that_hides_behind_a_small_size_is_refused(name):
    code, peak = with_peak(code_of, HIDDEN[name])
    assert code == "too_large"
    assert peak < 100_000


def test_a_seeded_share_of_the_fuzz():
    outcomes = fuzz_headers.run(count=10_000, seed=1).outcomes
    codes = {"empty", "unknown_format", "unsupported", "corrupt", "truncated", "too_large"}
    assert outcomes.keys() >= codes | {"AVIF", "HEIC", "GIF", "PNM", "JPEG", "unwrapped"}
