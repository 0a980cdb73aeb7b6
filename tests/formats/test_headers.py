import io
import json
import struct

import numpy as np
import pytest
from PIL import Image

from tests.formats.header_files import FILES, PIXELS, code_of, tiff
from tests.support import CORPUS, encode, jpeg, needs_corpus, peek, scene
from triton_letterbox import formats
from triton_letterbox.formats.jpeg_scans import scans_of


@pytest.mark.parametrize("padding", [0, 1, 200_000])
@pytest.mark.parametrize("kind", FILES)
def test_size(kind, padding):
    header = peek(FILES[kind] + bytes(padding))
    assert (header.width, header.height, header.orientation) == (70, 45, 1)
    assert header.length >= len(FILES[kind])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation(format, orientation):
    header = peek(encode(PIXELS, format, orientation))
    assert header.orientation == (orientation if 1 <= orientation <= 8 else 1)
    assert header.upright_size == ((45, 70) if 5 <= orientation <= 8 else (70, 45))


def test_damaged_exif_does_not_cost_the_image():
    assert peek(encode(PIXELS, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f")).orientation == 1


def test_an_exif_thumbnail_gives_neither_the_size_nor_the_end():
    exif = b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0" + jpeg(16, 16)
    file = encode(PIXELS, exif=exif)
    assert peek(file).upright_size == (70, 45)
    assert code_of(file[: file.index(exif) + len(exif)]) == "truncated"


def test_a_jpeg_that_cuda_jpeg_cannot_check_is_not_for_nvimgcodec():
    file = bytearray(jpeg())
    struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, 8, 65501)
    assert (peek(file).scan, peek(file).ordinary) == (None, False)


@pytest.mark.parametrize("stray", [b"\xff", b"\xff\0", b"\xff\xd3", b"\xc0"])
@pytest.mark.parametrize("count", [*range(1021, 1026), *range(33789, 33794), 100_000])
def test_a_marker_is_found_after_stray_bytes(stray, count):
    start = FILES["jpeg-progressive"][:-2] + b"\xff\xfe\0\2"  # the search begins after this
    file = start + (b"x" + stray * count)[:count] + b"\xff\xd9"
    for trailer in b"more", b"more" * 300_000:
        assert scans_of(memoryview(file + trailer)).length == len(file)


def test_a_top_down_bmp():
    file = bytearray(FILES["bmp"])
    struct.pack_into("<i", file, 22, -45)
    assert peek(file).height == 45


@pytest.mark.parametrize("kind", [kind for kind in FILES if kind != "heic-cropped"])
def test_limits_are_inclusive_and_padding_does_not_count(kind):
    file = FILES[kind]
    assert peek(file + bytes(10**5), max_pixels=70 * 45, max_bytes=len(file)).width == 70
    assert code_of(file, max_pixels=70 * 45 - 1) == "too_large"
    assert code_of(file, max_bytes=len(file) // 2) == "too_large"


def test_max_pixels_applies_before_a_crop():
    assert peek(FILES["heic-cropped"], max_pixels=72 * 48).crop == (0, 0)
    assert code_of(FILES["heic-cropped"], max_pixels=72 * 48 - 1) == "too_large"


def test_a_jpeg_too_short_for_its_size_reaches_no_decoder():
    file = bytearray(FILES["jpeg"])
    struct.pack_into(">HH", file, file.index(b"\xff\xc0") + 5, 9000, 9000)
    assert code_of(file) == "truncated"


def with_luma_sampling(file, factors):
    at = file.index(b"\xff\xc0") + 11
    return file[:at] + bytes([factors]) + file[at + 1 :]


@pytest.mark.parametrize(
    ("file", "ordinary"),
    [
        pytest.param(FILES["jpeg"], True, id="baseline"),
        pytest.param(FILES["jpeg-progressive"], False, id="progressive"),
        pytest.param(FILES["jpeg"] + b"a video", True, id="bytes after the end"),
        pytest.param(FILES["jp2"], True, id="JPEG 2000"),
        pytest.param(FILES["tiff"], True, id="uncompressed TIFF"),
        pytest.param(encode(PIXELS, keep_rgb=True), False, id="RGB-coded"),
        pytest.param(jpeg(4, 40), False, id="narrow chroma"),
        pytest.param(with_luma_sampling(encode(PIXELS[..., 0]), 0x22), False, id="grey as 2 x 2"),
        pytest.param(FILES["tiff-lzw"], False, id="compressed TIFF"),
    ],
)
def test_only_plain_files_may_go_to_the_gpu(file, ordinary):
    assert peek(file).ordinary == ordinary


@needs_corpus
def test_every_corpus_file_gives_its_format_and_size():
    for entry in json.loads((CORPUS / "manifest.json").read_text()):
        file = (CORPUS / entry["file"]).read_bytes()
        header = peek(file + bytes(9))
        assert header.upright_size == (entry["width"], entry["height"]), entry["file"]
        assert header.format == formats.sniff(file[: formats.SIGNATURE_BYTES])
        assert header.format.replace(" ", "") == entry["format"].replace("MPO", "JPEG")


@pytest.mark.parametrize(
    ("format", "mode", "channels", "bits"),
    [
        ("JPEG", "L", 1, 8),
        ("JPEG", "CMYK", 4, 8),
        ("PNG", "1", 1, 1),
        ("PNG", "P", 1, 8),
        ("PNG", "LA", 2, 8),
        ("PNG", "I;16", 1, 16),
        ("WEBP", "RGB", 3, 8),
        ("WEBP", "RGBA", 4, 8),
        ("BMP", "1", 1, 1),
        ("BMP", "RGBA", 4, 8),
        ("TIFF", "CMYK", 4, 8),
        ("TIFF", "I;16", 1, 16),
        ("JPEG2000", "RGBA", 4, 8),
        ("JPEG2000", "I;16", 1, 16),
        ("GIF", "P", 1, 8),
        ("PPM", "1", 1, 1),
        ("PPM", "I;16", 1, 16),
        ("PPM", "RGB", 3, 8),
        ("AVIF", "RGB", 3, 8),
        ("AVIF", "RGBA", 4, 8),
    ],
)
def test_channels_and_bits(format, mode, channels, bits):
    image = Image.fromarray(PIXELS).convert("P") if mode == "P" else Image.new(mode, (70, 45))
    header = peek(encode(image, format))
    assert (header.channels, header.bits) == (channels, bits)


@pytest.mark.parametrize(
    ("file", "scratch"),
    [
        pytest.param(FILES["jpeg"], 0, id="baseline"),
        pytest.param(FILES["jpeg-progressive"], 5 * 3 * 6 * 128, id="progressive 4:2:0"),
        pytest.param(FILES["png"], 0, id="PNG"),
        pytest.param(tiff(70, 45, {278: 4}, pieces=12), 70 * 4, id="strips"),
        pytest.param(tiff(70, 45, {322: 256, 323: 128}), 256 * 128, id="a tile"),
        pytest.param(FILES["jp2"], 0, id="JPEG 2000"),
        pytest.param(FILES["j2k-tiled"], 5 * 13_300, id="JPEG 2000 tiles"),
        pytest.param(
            encode(scene(64, 32), "JPEG2000", codeblock_size=(4, 4)),
            16 * 8 * 3 * 600,
            id="JPEG 2000 small code-blocks",
        ),
    ],
)
def test_scratch(file, scratch):
    assert peek(file).scratch == scratch


@pytest.mark.parametrize("padding", [0, 1, 20_000])
@pytest.mark.parametrize("kind", [kind for kind in FILES if kind[:3] in ("gif", "avi", "hei")])
def test_a_gif_or_heif_cut_anywhere_is_truncated(kind, padding):
    file = FILES[kind]
    assert {code_of(file[:cut] + bytes(padding)) for cut in range(12, len(file))} == {"truncated"}


@pytest.mark.parametrize("screen", [(0, 0), (20, 60), (100, 10), (100, 60)])
def test_a_gif_grows_to_hold_its_first_frame_as_in_pillow(screen):
    file = bytearray(FILES["gif"])
    struct.pack_into("<HH", file, 6, *screen)
    struct.pack_into("<HH", file, file.index(b",\0\0\0\0F\0") + 1, 3, 2)
    size = max(screen[0], 73), max(screen[1], 47)
    assert peek(file).upright_size == Image.open(io.BytesIO(file)).size == size
    assert code_of(file, max_pixels=73 * 47 - 1) == "too_large"


def test_a_gif_ends_at_its_trailer_and_needs_a_frame():
    assert peek(FILES["gif"] + b"more").length == len(FILES["gif"])
    assert code_of(b"GIF89a\1\0\1\0\0\0\0;") == "corrupt"


@pytest.mark.parametrize(
    ("file", "channels", "bits"),
    [
        (b"P1 3 2 010110", 1, 1),
        (b"P1\n# 9 9\n3 2\n0 1 0 # 1\n1 1 0\n", 1, 1),
        (b"P2\r\n3 #c\r\n2\r\n15\r\n1 2 3#c\r\n4 5 15", 1, 4),
        (b"P3 3 2 1023\n" + b"7 " * 18, 3, 10),
        (b"P4 3 2\n\0\0", 1, 1),
        (b"P5 3 2 256\n" + bytes(12), 1, 9),
        (b"P6\n#" + b"c" * 99 + b"\n3\t2 255 " + b"\n" * 18, 3, 8),
    ],
)
def test_pnm(file, channels, bits):
    header = peek(file)
    assert (header.upright_size, header.channels, header.bits) == ((3, 2), channels, bits)
    assert header.length == len(file)
    assert {code_of(file[:cut]) for cut in range(3, len(file.rstrip()))} == {"truncated"}


@pytest.mark.parametrize("padding", [0, 9999])
def test_a_long_text_pnm_needs_every_sample(padding):
    samples = np.random.default_rng(0).integers(0, 256, 300 * 300)
    lines = [b"P2 300 300 255\n", *(b"%d " % sample for sample in samples)]
    assert peek(b"".join(lines) + bytes(padding)).width == 300
    assert code_of(b"".join(lines[:-1]) + bytes(padding)) == "truncated"


@pytest.mark.parametrize(
    "start",
    [
        b"P5 3 2 0\n",
        b"P5 3 2 65536\n",
        b"P5 3 0 255\n",
        b"P5 3 2 -1\n",
        b"P5 3 2 255#c\n",
        b"P5\r\n3 2\r\n255\r\n",
        b"P5 3 2 " + b"9" * 5000 + b"\n",
    ],
    ids=lambda start: repr(start[:20]),
)
def test_a_bad_pnm_header_is_corrupt(start):
    assert code_of(start + b"x" * 99) == "corrupt"


def test_a_tiff_tag_may_repeat_only_with_the_same_value():
    same, other = (
        tiff(16, 12, {60_000: width}).replace(struct.pack("<H", 60_000), struct.pack("<H", 256))
        for width in (16, 17)
    )
    assert peek(same).width == 16
    assert code_of(other) == "corrupt"


@pytest.mark.parametrize("tags", [{50706: 1}, {254: 1, 330: 8}], ids=["DNG", "NEF"])
def test_a_raw_file_does_not_give_its_thumbnail(tags):
    assert code_of(tiff(16, 12, tags)) == "unsupported"
