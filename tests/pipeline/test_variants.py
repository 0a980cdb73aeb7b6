"""Unusual files give the same picture or error whichever decoders stand before the CPU's."""

import imagecodecs
import numpy as np
import pytest

from tests.decode.cpu import files
from tests.decode.cpu.files import GREY, RGB, tiff
from tests.formats import heif_files
from tests.formats.test_orientation_types import exif
from tests.formats.trailers import FILE_TRAILERS, TRAILERS
from tests.support import (
    PATHS,
    ROOT,
    assert_row,
    decoded,
    emulation,
    encode,
    faulty,
    jpeg,
    scene,
    upright,
)
from triton_letterbox import Letterbox
from triton_letterbox.decode.nvimgcodec import remote
from triton_letterbox.decode.nvimgcodec.service import up_to_end_marker

SMALL = {"width": 96, "height": 96, "dtype": "uint8"}
JPEGS = {
    "baseline": jpeg(),
    "restarts": jpeg(restart_marker_blocks=4),
    "grey": encode(scene(320, 200)[..., 0]),
    "progressive": jpeg(progressive=True),
}
AVIF = encode(RGB, "AVIF")
PNG = encode(RGB, "PNG")
# Name: the file, and its picture or its error's code.
VARIANTS = {
    "DNL": (files.with_dnl(jpeg()), decoded(jpeg())),
    "JPEG-LS": (bytes(imagecodecs.jpegls_encode(RGB)), RGB),
    "hierarchical": (jpeg().replace(b"\xff\xc0", b"\xff\xc5", 1), "unsupported"),
    "no IEND": (PNG[:-12], RGB),
    "CgBI": (files.cgbi(RGB), RGB),
    "idat": (heif_files.heif(heif_files.only_item(AVIF), brands=AVIF[8:24], idat=6), decoded(AVIF)),
    "signed bytes": (tiff((RGB // 2).astype("i1")), RGB // 2),
    "negative bytes": (tiff(RGB.astype("i1")), "unsupported"),
    "Lab": (tiff(RGB, "cielab"), decoded(tiff(RGB, "cielab"))),
    "high count": (tiff(RGB, counts=lambda counts: counts + 1000), RGB),
    "high counts of tiles": (tiff(RGB, tile=(16, 16), counts=lambda counts: counts + 9), RGB),
    "high count and cut": (tiff(RGB, counts=lambda counts: counts + 1000)[:-9], "truncated"),
    "TIFF bands": (tiff(RGB, "minisblack", extrasamples=[0, 0]), "unsupported"),
    "JPEG 2000 bands": (files.jp2(np.dstack([GREY] * 3), 17), "unsupported"),
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((None, "cpu"), id="cpu"),
        *(
            pytest.param((kind, path), marks=marks, id=f"{kind} {path}")
            for kind, marks in (("emulated", emulation.needs_compiler), ("real", pytest.mark.gpu))
            for path in ("cuda", "nvimgcodec")
        ),
    ],
)
def small(request):
    kind, path = request.param
    with pytest.MonkeyPatch.context() as patch, emulation.gpu(kind or "real", shared=True):
        if kind == "emulated":
            patch.setattr(remote, "SERVICE", faulty.NVIMGCODEC[kind])
            patch.syspath_prepend(ROOT)
        with Letterbox(**PATHS[path], **SMALL) as letterbox:
            yield letterbox


@pytest.mark.parametrize("kind", JPEGS)
def test_a_whole_scan_decodes_whatever_follows(small, kind):
    file = JPEGS[kind]
    batch = small([file[:-2] + trailer for trailer in TRAILERS.values()])
    for row in range(len(TRAILERS)):
        assert_row(batch, row, file)


@pytest.mark.parametrize("kind", JPEGS)
def test_a_cut_is_refused_whatever_follows(small, kind):
    file = JPEGS[kind]
    cuts = [file[: len(file) // 2] + trailer for trailer in TRAILERS.values()]
    cuts += [file[:-lost] + each for lost in (4, 40, 400) for each in FILE_TRAILERS.values()]
    assert {error and error.code for error in small(cuts).errors} <= {"truncated", "corrupt"}


def test_several_jpegs_in_one_file_give_the_first(small):
    first = jpeg()
    assert_row(small([first + jpeg(seed=1) + jpeg(seed=2)]), 0, first, tolerance=3)


def test_a_jpeg_is_turned_by_a_signed_orientation(small):
    batch = small([jpeg(exif=exif(order, 8, 6)) for order in "<>"])
    for row in range(2):
        assert_row(batch, row, upright(decoded(jpeg()), 6), tolerance=3)


def test_a_tiff_is_turned_by_a_signed_orientation(letterbox):
    batch = letterbox([tiff(RGB, extratags=[(274, 8, 1, 6)], byteorder=order) for order in "<>"])
    for row in range(2):
        assert_row(batch, row, upright(RGB, 6))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_decoded_or_refused_alike(small, name):
    file, expected = VARIANTS[name]
    batch = small([file])
    if isinstance(expected, str):
        assert batch.errors[0].code == expected
    else:
        assert_row(batch, 0, expected)


def test_nvimgcodec_gets_no_jpeg_whose_end_marker_is_anothers():
    file = jpeg()
    for own in file, file + jpeg(seed=1), file[:-2] + b"\xff\xfe\0\2\xff\xd9":
        assert up_to_end_marker(memoryview(own)) == own.removesuffix(jpeg(seed=1))
    for cut in 2, 500:
        for name in "JPEG", "random bytes and an end marker", "false markers":
            assert up_to_end_marker(memoryview(file[:-cut] + TRAILERS[name])).code == "truncated"
