"""Cuts and damage in the kinds of JPEG that the strict decoder cannot simply read."""

import re

import pytest
from PIL import Image

from tests.decode.cpu.files import GREY, RGB, assert_close, deepened, jpeg_of_depth
from tests.support import CORPUS, decoded, encode, jpeg, needs_corpus, opencv_decode

END = b"\xff\xd9"


def with_stray_bytes(file, before=b"\xff\xdb"):
    return file.replace(before, bytes(range(1, 21)) + before, 1)


def as_12_bit(file):
    """Still a valid file, of a paler picture."""
    return re.sub(rb"(\xff\xc2\0.)\x08", b"\\1\x0c", file, count=1, flags=re.S)


RESTARTS = jpeg(96, 64, restart_marker_blocks=3)
FILES = {
    "12-bit": jpeg_of_depth(deepened(RGB, 12), 12),
    "12-bit grey": jpeg_of_depth(deepened(GREY, 12), 12),
    "12-bit progressive": as_12_bit(jpeg(96, 64, progressive=True)),
    "lossless": jpeg_of_depth(RGB, 8, lossless=True),
    "lossless 16-bit grey": jpeg_of_depth(deepened(GREY, 16), 16, lossless=True),
    "CMYK": encode(Image.fromarray(RGB).convert("CMYK")),
    "stray bytes in the header": with_stray_bytes(RESTARTS),
    "stray bytes in the scan": with_stray_bytes(RESTARTS, b"\xff\xd0"),
    "stray bytes in a progressive scan": with_stray_bytes(
        jpeg(96, 64, progressive=True, restart_marker_blocks=9), b"\xff\xd0"
    ),
}


@pytest.mark.parametrize("ending", [b"", bytes(999), END], ids=["bare", "zeros", "end marker"])
@pytest.mark.parametrize("kind", FILES)
def test_a_cut_is_truncated(kind, ending):
    file = FILES[kind]
    first = file.rindex(b"\xff\xda") + 16 if ending == END else 2  # whole scans may be left out
    restarts = [marker.start() for marker in re.finditer(rb"\xff[\xd0-\xd7]", file)]
    cuts = [cut for cut in (*range(2, len(file) - 6, len(file) // 90), *restarts) if cut > first]
    results = {cut: decoded(file[:cut] + ending) for cut in cuts}
    assert {cut: str(code)[:20] for cut, code in results.items()} == dict.fromkeys(
        cuts, "truncated"
    )


@pytest.mark.parametrize("kind", FILES)
def test_a_whole_file_decodes_however_it_ends(kind):
    file = FILES[kind]
    endings = [file + b"more", file + bytes(9), file + jpeg()]
    endings += [file[:-2], file[:-1], file[:-2] + bytes(9)]
    for ending in endings:
        assert_close(decoded(ending), decoded(file))


@pytest.mark.parametrize("kind", [kind for kind in FILES if "stray" in kind])
def test_stray_bytes_change_nothing(kind):
    assert_close(decoded(FILES[kind]), opencv_decode(FILES[kind]))


@pytest.mark.parametrize("kind", ["stray bytes in the header", "stray bytes in the scan"])
def test_damage_after_stray_bytes_is_seen(kind):
    file = FILES[kind]
    at = file.index(b"\xff\xd4")
    assert decoded(file[: at - 12] + file[at:]) == "truncated"
    assert decoded(file.replace(b"\xff\xd4", b"\xff\xd6")) == "corrupt"


def test_an_invalid_code_is_seen_in_12_bits_and_after_stray_bytes():
    for file in FILES["12-bit progressive"], with_stray_bytes(jpeg(96, 64, progressive=True)):
        at = file.rindex(b"\xff\xda") + 40
        assert decoded(file[:at] + b"\xff\0" * 8 + file[at:]) == "corrupt"


def test_a_padding_zero_seldom_passes_for_the_lost_end_of_a_scan():
    files = [jpeg(24, 16, seed) for seed in range(200)]
    results = [decoded(file[:-3] + bytes(9)) for file in files]
    assert sum(not isinstance(result, str) for result in results) < 10


@pytest.mark.parametrize("kind", ["lossless", pytest.param("arithmetic", marks=needs_corpus)])
def test_a_lost_end_marker_is_told_from_lost_data(kind):
    file = FILES.get(kind) or (CORPUS / "formats/jpeg_arithmetic.jpg").read_bytes()
    for whole in file[:-2], file[:-1], file[:-2] + bytes(9):
        assert_close(decoded(whole), decoded(file))
    for cut in range(len(file) // 5, len(file) - 8, len(file) // 60):
        assert decoded(file[:cut]) == decoded(file[:cut] + bytes(len(file))) == "truncated"
