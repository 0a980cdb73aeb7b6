"""Real files, with the right answers from their manifest."""

import json

import cv2
import numpy as np
import pytest

from tests.support import CORPUS, TOLERANCE, assert_row, decoded, needs_corpus, on_host

pytestmark = needs_corpus

MANIFEST = CORPUS / "manifest.json"
ENTRIES = {e["file"]: e for e in json.loads(MANIFEST.read_text())} if MANIFEST.exists() else {}


def test_photographs_match_ultralytics(letterbox, path):
    files = [photo.read_bytes() for photo in sorted(CORPUS.glob("photos/*.jpg"))]
    batch = letterbox(files)
    assert len(batch) >= 17
    for row, file in enumerate(files):
        assert_row(batch, row, file, TOLERANCE[path])


@pytest.mark.parametrize("name", ENTRIES)
def test_each_file_is_right(letterbox, path, name):
    entry, file = ENTRIES[name], (CORPUS / name).read_bytes()
    pixels = decoded(file)
    assert pixels.shape == (entry["height"], entry["width"], 3)
    thumbnail = cv2.resize(pixels.astype(np.float32), (4, 4), interpolation=cv2.INTER_AREA)
    assert np.abs(thumbnail.ravel() - entry["thumb"]).max() <= 4

    batch = letterbox([file, file + bytes(999)])
    by_nvimgcodec = entry["format"] == "JPEG2000" and path != "cpu"
    assert_row(batch, 0, pixels, TOLERANCE["nvimgcodec" if by_nvimgcodec else path])
    assert batch.errors[1] is None
    images = on_host(batch.images)
    np.testing.assert_array_equal(images[0], images[1])


@pytest.mark.parametrize("name", [name for name in ENTRIES if ENTRIES[name]["format"] == "JPEG"])
def test_half_of_each_jpeg_is_truncated(letterbox, name):
    file = (CORPUS / name).read_bytes()
    if "gainmap" in name or name.endswith(".mpo"):  # half might hold the whole first picture
        file = file[: file.rindex(b"\xff\xd8\xff")]
    cut = file[: len(file) // 2]
    errors = letterbox([cut, cut + bytes(len(file))]).errors
    assert [error and error.code for error in errors] == ["truncated"] * 2


# Elsewhere, zeros can be valid data.
SHOWS_A_CUT_BEFORE_ZEROS = {"JPEG", "PNG", "GIF", "JPEG2000", "AVIF", "HEIC"}


@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's remarks on damaged tags
@pytest.mark.parametrize("name", ENTRIES)
def test_a_cut_file_is_truncated_unless_its_picture_is_whole(name):
    file, format = (CORPUS / name).read_bytes(), ENTRIES[name]["format"]
    count = 4 if len(file) > 100_000 else 24
    cuts = {*np.linspace(32, len(file) - 24, count, dtype=int), len(file) - 3, len(file) - 1}
    right = decoded(file, canvas=(256, 256))
    if "arithmetic" in name:  # less its last byte, such a stream is that of another picture
        cuts.remove(len(file) - 3)
    for cut in sorted(cuts):
        endings = [b""]
        # One zero can complete the last blocks of a JPEG.
        if format in SHOWS_A_CUT_BEFORE_ZEROS and (format != "JPEG" or cut != len(file) - 3):
            endings.append(bytes(len(file)))
        for ending in endings:
            result = decoded(file[:cut] + ending, canvas=(256, 256))
            assert np.array_equal(result, "truncated" if isinstance(result, str) else right), cut
