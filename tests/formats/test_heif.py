import io
import itertools

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.formats.header_files import FILES, PIXELS, code_of
from tests.formats.heif_files import (
    av1,
    box,
    clap,
    full_box,
    grid,
    heif,
    hevc,
    imir,
    irot,
    ispe,
    tiled,
)
from tests.formats.trailers import FILE_TRAILERS
from tests.support import encode, peek, scene, upright
from triton_letterbox import formats

AVIF = b"avif\0\0\0\0avifmif1"
FRAME = av1(FILES["avif"], ispe(70, 45))
ALPHA = full_box(b"auxC", b"urn:mpeg:hevc:2015:auxid:1\0")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_as_libavif_writes_and_reads_it(orientation):
    file = encode(PIXELS, "AVIF", orientation)
    assert peek(file).orientation == orientation
    assert peek(file).upright_size == ImageOps.exif_transpose(Image.open(io.BytesIO(file))).size


@pytest.mark.parametrize("order", list(itertools.permutations(["clap", "irot", "imir"])), ids=str)
@pytest.mark.parametrize(("turns", "axis"), list(itertools.product(range(4), range(2))))
def test_transforms_apply_in_the_order_given(order, turns, axis):
    boxes = {"clap": clap(20, 10, 3, -5), "irot": irot(turns), "imir": imir(axis)}
    stored = shown = scene(64, 48)
    for name in order:
        top, left = (shown.shape[0] - 10) // 2 - 5, (shown.shape[1] - 20) // 2 + 3
        shown = {
            "clap": shown[top : top + 10, left : left + 20],
            "irot": np.rot90(shown, turns),
            "imir": np.flip(shown, axis),
        }[name]
    header = peek(heif(hevc(64, 48, *(boxes[name] for name in order))))
    left, top = header.crop
    part = stored[top : top + header.height, left : left + header.width]
    np.testing.assert_array_equal(upright(part, header.orientation), shown)


@pytest.mark.parametrize(
    ("brands", "announced"),
    [
        (b"mif1\0\0\0\0mif1miafavif", "AVIF"),
        (b"msf1\0\0\0\0iso8avis", "AVIF"),
        (b"mif1\0\0\0\0mif1heic", "HEIC"),
        (b"mif1\0\0\0\0mif1", "HEIC"),
        (b"heix\0\0\0\0mif1avif", "HEIC"),
    ],
)
def test_brands_announce_a_format_and_the_codec_decides(brands, announced):
    assert formats.sniff(heif(FRAME, brands=brands)) == announced
    assert peek(heif(FRAME, brands=brands)).format == "AVIF"
    assert peek(heif(hevc(64, 64), brands=brands)).format == "HEIC"


def test_the_primary_item_need_not_be_the_first():
    assert peek(heif(hevc(16, 16), hevc(64, 32, irot(1)), primary=2)).upright_size == (32, 64)


def test_a_sequence_needs_no_item():
    header = peek(FILES["sequence"].replace(b"meta", b"free", 1))
    assert (header.upright_size, header.channels) == ((70, 45), 4)


@pytest.mark.parametrize("padding", [0, 20_000])
def test_a_sequence_cut_in_its_first_picture_is_truncated(padding):
    file = FILES["sequence"]
    cuts = range(12, file.index(b"mdat") + 200)
    assert {code_of(file[:cut] + bytes(padding)) for cut in cuts} == {"truncated"}


def test_alpha_is_needed_and_a_depth_map_is_not():
    depth = full_box(b"auxC", b"urn:mpeg:hevc:2015:auxid:2\0")
    with_alpha, with_depth = (
        heif(hevc(64, 64), hevc(64, 64, role), references=[(b"auxl", 2, [1])])
        for role in (ALPHA, depth)
    )
    assert peek(with_alpha).channels == 4
    assert code_of(with_alpha[:-9] + bytes(9)) == "truncated"
    assert peek(with_depth[:-9] + bytes(9)).channels == 3


def test_scratch_is_what_lies_beyond_the_picture_and_one_tile():
    assert peek(FILES["heic"]).scratch == 3 * (72 * 48 - 70 * 45)
    assert peek(FILES["heic-grid"]).scratch == 3 * (96 * 64 - 70 * 45 + 32 * 32)


@pytest.mark.parametrize("tail", [b"\n", b"some bytes after the file", box(b"sefd", b"x")])
def test_bytes_after_the_file_are_ignored(tail):
    assert peek(FILES["heic"] + tail).width == 70


@pytest.mark.parametrize("kind", ["avif", "avif-alpha", "heic", "heic-grid", "heic-idat"])
def test_another_file_does_not_pass_for_the_end_of_the_picture(kind):
    for trailer in FILE_TRAILERS.values():
        assert peek(FILES[kind] + trailer).width == 70
        assert {code_of(FILES[kind][:-lost] + trailer) for lost in (1, 9, 30)} == {"truncated"}


def test_a_200_megapixel_grid_is_within_the_limits():
    file = tiled(16320, 12240, 32, 24, hevc(512, 512))
    assert peek(file, max_pixels=250_000_000).upright_size == (16320, 12240)


WIDE_AVIF = encode(np.zeros((512, 2048), np.uint8), "AVIF", speed=10)


@pytest.mark.parametrize(
    ("file", "code"),
    [
        pytest.param(tiled(64, 64, 1, 1, hevc(9000, 9000)), "too_large", id="huge tile"),
        pytest.param(tiled(64, 64, 20, 20, hevc(512, 512)), "too_large", id="spare tiles"),
        pytest.param(heif(hevc(999, 999, clap(9, 9))), "too_large", id="small crop"),
        pytest.param(heif(hevc(64, 64, coded=(9000, 9000))), "too_large", id="huge HEVC frame"),
        pytest.param(heif(av1(WIDE_AVIF, ispe(8, 8)), brands=AVIF), "too_large", id="huge AV1"),
        pytest.param(
            heif(hevc(64, 64), hevc(9000, 9000, ALPHA), references=[(b"auxl", 2, [1])]),
            "too_large",
            id="huge alpha",
        ),
        pytest.param(tiled(70, 45, 2, 2, hevc(32, 32)), "corrupt", id="tiles leave a gap"),
        pytest.param(heif(grid(9, 9, 1, 1), references=[(b"dimg", 1, [7])]), "corrupt", id="lost"),
        pytest.param(
            heif(grid(9, 9, 1, 1), references=[(b"dimg", 1, [1])]), "unsupported", id="own tile"
        ),
        pytest.param(heif(hevc(64, 64, clap(32, 32, 17))), "corrupt", id="crop outside"),
        pytest.param(heif(hevc(64, 64), primary=2), "corrupt", id="no primary item"),
        pytest.param(heif((b"vvc1", [ispe(9, 9)], b"x")), "unsupported", id="VVC"),
        pytest.param(heif((*hevc(9, 9)[:2], b"\0\0\1\0\x28\1")), "corrupt", id="long unit"),
        pytest.param(heif((*FRAME[:2], bytes(99)), hevc(9, 9)), "corrupt", id="zeroed frame"),
    ],
)
def test_refusals(file, code):
    assert code_of(file, max_pixels=500_000) == code
