"""`host_bytes` bounds the memory that decoding takes."""

import struct
import subprocess
import sys

import pytest

from tests.decode.cpu import peak
from tests.support import CORPUS, encode, needs_corpus, scene

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# At least one kind of each format. `python -m tests.decode.cpu.peak` has the rest.
KINDS = [
    *("JPEG odd", "JPEG progressive", "JPEG 12-bit", "PNG 16-bit RGBA", "WebP", "BMP", "GIF"),
    *("PNM 16-bit", "TIFF YCbCr", "JPEG 2000 grey", "AVIF"),
]


@pytest.mark.parametrize("kind", KINDS)
def test_the_bound_holds_and_is_not_far_off(kind):
    used, bound = peak.measure(peak.KINDS[kind](scene(2000, 1500)), with_background=True)
    assert used <= bound <= 2.5 * used


@pytest.mark.parametrize("preset", ["rtdetr", "imagenet", "dali"])
@pytest.mark.parametrize(("size", "orientation"), [((4000, 3000), 6), ((9, 32738), 1)])
def test_the_bound_holds_for_antialiasing(preset, size, orientation):
    file = encode(scene(*size), orientation=orientation)
    used, bound = peak.measure(file, False, preset=preset, width=224, height=224)
    assert used <= bound


@needs_corpus
def test_a_phones_heic():
    file = (CORPUS / "formats/heic_iphone_rotated.heic").read_bytes()
    used, bound = peak.measure(file, with_background=False)
    assert used <= bound <= 3 * used


def test_a_turned_200_megapixel_jpeg_needs_under_900_mib():
    """With a restart marker after each row of blocks, rows can be repeated without encoding."""
    strip = encode(scene(16320, 16 * 9), orientation=7, restart_marker_rows=1, quality=95)
    start, end = strip.index(b"\xff\xda") + 14, strip.rindex(b"\xff\xd7") + 2
    rows = strip[start:end] * 96
    file = bytearray(strip[:start] + rows[: rows.rindex(b"\xff\xd4")] + b"\xff\xd9")
    struct.pack_into(">H", file, file.index(b"\xff\xc0") + 5, 12240)
    used, bound = peak.measure(file, with_background=False)
    assert 3 * 16320 * 12240 < used <= bound < 900 << 20


def test_libraries_are_loaded_only_when_a_file_needs_them():
    script = """
import sys
import triton_letterbox.decode.cpu.needs
import triton_letterbox.decode.cpu.codecs
print({"PIL", "imagecodecs", "pi_heif", "simplejpeg", "tifffile"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
