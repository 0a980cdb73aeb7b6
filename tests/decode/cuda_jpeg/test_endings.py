"""Trailers, and scans without an end marker: what is uploaded, and that the CPU would agree."""

import io
import os
import sys

import numpy as np
import pytest
from PIL import Image

from tests.decode.cuda_jpeg.files import (
    END,
    END_OF_BLOCK,
    SAMPLINGS,
    bits,
    drawn,
    encoded,
    from_bits,
    taken_apart,
)
from tests.formats.trailers import FILE_TRAILERS, TRAILERS, junk
from tests.support import assert_row, decoded, jpeg, noise, peek, scene
from triton_letterbox import Letterbox
from triton_letterbox.core.settings import Settings
from triton_letterbox.decode.cuda_jpeg.trailers import needed_length
from triton_letterbox.gpu import upload
from triton_letterbox.pipeline.engine import Engine

PHOTO = encoded(scene(640, 480), "444", 95)
VIDEO = TRAILERS["MP4"] + junk(1_000_000)
PADDINGS = {"nothing": b"", "zeros": bytes(999), "a newline": b"\n", "half a marker": b"\xff"}
SETTINGS = {"device": "cuda", "width": 64, "height": 64}


def mpo(big_endian=False):
    """Two pictures of about the same length, with Pillow's little-endian index or its mirror."""
    first, second = (Image.fromarray(scene(640, 480, seed)) for seed in range(2))
    first.save(output := io.BytesIO(), "MPO", save_all=True, append_images=[second])
    file = bytearray(output.getvalue())
    if big_endian:
        start, tag = file.index(b"MPF\0II") + 4, file.index(b"\x02\xb0\x07\0")
        offset = start + int.from_bytes(file[tag + 8 : tag + 12], "little") + 24
        file[start : start + 2] = b"MM"
        for at, size in (tag, 2), (tag + 2, 2), (tag + 8, 4), (offset, 4):
            file[at : at + size] = file[at : at + size][::-1]
    return bytes(file)


@pytest.fixture
def uploaded(monkeypatch):
    """The length of each file that is uploaded."""
    lengths, send = [], upload.Uploader.send

    def recording(uploader, parts, *rest):
        lengths.extend(map(len, parts[1:]))
        send(uploader, parts, *rest)

    monkeypatch.setattr(upload.Uploader, "send", recording)
    return lengths


@pytest.fixture(scope="module")
def outcomes(gpu):
    """Gives the error's code or None, and the decoder, of each file when the CPU is behind."""
    engine = Engine(Settings.parse(SETTINGS | {"decoders": "cuda_jpeg,cpu"}), os.getpid())

    def process(files):
        plan = engine.plan([memoryview(file) for file in files])
        metadata = engine.process(plan, engine.allocate(len(files), True))
        codes = [error and error.code for error in metadata.errors]
        return list(zip(codes, metadata.decoders, strict=True))

    yield process
    engine.close()


@pytest.mark.parametrize("restart", [0, 1])
@pytest.mark.parametrize(
    "trailer",
    [junk(999), VIDEO, VIDEO + bytes(9), b"text " * 99_999, bytes(99_999) + b"x"],
    ids=["short", "video", "padded video", "text", "zeros"],
)
def test_a_trailer_is_not_uploaded(alone, uploaded, restart, trailer):
    file = encoded(scene(640, 480), "444", 95, restart)
    assert_row(alone([file + trailer]), 0, file)
    assert uploaded == [len(file)]


@pytest.mark.parametrize("trailer", [b"", VIDEO], ids=["MPO", "and a video"])
@pytest.mark.parametrize("big_endian", [False, True])
def test_a_second_picture_is_not_uploaded(alone, uploaded, big_endian, trailer):
    file = mpo(big_endian)
    first = file[: file.index(END) + 2]
    assert_row(alone([file + trailer]), 0, first)
    assert uploaded == [len(first) + 2]


def test_a_wrong_index_changes_nothing(alone):
    file = mpo()
    start, second = file.index(b"MPF\0") + 4, peek(file).next_picture
    field = (second - start).to_bytes(4, "little")
    offsets = [0, 50, second // 2, second - start - 2, len(file) - start - 1, 2**32 - 1]
    batch = alone([file.replace(field, each.to_bytes(4, "little"), 1) for each in offsets])
    for row in range(len(offsets)):
        assert_row(batch, row, file[:second])


def test_any_bytes_are_cut_only_after_a_marker():
    random = np.random.default_rng(0)
    pieces = [b"\xff", b"\xff\0", b"\xff\xd3", b"\0", b"x", END, junk(99)]
    for _ in range(300):
        runs = (pieces[random.integers(7)] * random.choice([1, 50, 9000]) for _ in range(5))
        data = b"".join(runs)
        scan = int(random.integers(len(data) + 1))
        length = needed_length(np.frombuffer(data, np.uint8), scan)
        if length != len(data):
            assert scan + 2 <= length < len(data)
            assert data[length - 2] == 0xFF
            assert data[length - 1] not in (0, 0xFF, *range(0xD0, 0xD8))


def test_it_works_without_numba(gpu, monkeypatch, caplog):
    for module in "gpu.copying", "decode.cuda_jpeg.trailers":
        monkeypatch.setitem(sys.modules, f"triton_letterbox.{module}", None)
    with Letterbox(**SETTINGS, decoders="cuda_jpeg") as letterbox:
        assert_row(letterbox([PHOTO + VIDEO]), 0, PHOTO)
    assert "Numba does not load" in caplog.text


@pytest.mark.parametrize("file", [PHOTO, jpeg(), encoded(scene(99, 70), restart=3)], ids=len)
def test_a_whole_scan_stays_on_the_gpu(alone, outcomes, file):
    files = [file[:-2] + each for each in (*PADDINGS.values(), *FILE_TRAILERS.values(), VIDEO)]
    assert outcomes(files) == [(None, "cuda_jpeg")] * len(files)
    batch = alone(files)
    for row in range(len(files)):
        assert_row(batch, row, file)


def test_a_last_block_without_a_closing_code_needs_an_exact_end(outcomes):
    scan = from_bits(bits(5) + bits(1, 0) * 62 + bits(9, 0))[:-2]
    assert outcomes([scan, scan + b"\n"]) == [(None, "cuda_jpeg"), (None, "cpu")]


def test_another_file_cannot_supply_the_last_blocks(outcomes):
    # At one of these widths, the other file completes the picture exactly, far from its signature.
    flat = (bits(0) + END_OF_BLOCK) * 4
    _, coded = taken_apart(from_bits("".join(bits(n % 3) + END_OF_BLOCK for n in range(30))))
    other = b"%PDF-1.4" + coded.removesuffix(END)
    files = [from_bits(flat, width=8 * blocks)[:-2] + other for blocks in range(10, 50)]
    disguised = [file.replace(b"%PDF", b"%PDG") for file in files]
    assert (None, "cuda_jpeg") in outcomes(disguised)
    assert {code for code, _ in outcomes(files)} == {"truncated"}


def test_a_cut_in_the_scan_header_is_truncated(alone):
    file = jpeg(7, 7)
    cut = file[: file.index(b"\xff\xda") + 6]
    assert alone([cut + TRAILERS["text"]]).errors[0].code == "truncated"
    flat = encoded(drawn("black", 5, 11), optimise=True)
    assert decoded(flat[: flat.index(b"\xff\xda") + 11] + b"i@Z") == "truncated"


def test_a_sweep_of_cuts_and_trailers_gets_the_cpus_answers(outcomes):
    random, files = np.random.default_rng(0), []
    trailers = [*TRAILERS.values(), *list(PADDINGS.values()) * 4, b"\r\n", b"a", b"GIF89a"]
    for seed in range(100):
        width, height = map(int, random.integers(20, 90, 2))
        pictures = scene(width, height, seed), noise(width, height), drawn("black", width, height)
        file = encoded(
            pictures[seed % 3],
            random.choice(list(SAMPLINGS)),
            int(random.choice([5, 75, 100])),
            int(random.choice([0, 0, 5])),
            random.integers(2),
        )
        for lost in 0, 2, 2, 3, 4, 6:
            files.append(file[: len(file) - lost] + trailers[random.integers(len(trailers))])
    expected = [result if isinstance(result, str) else None for result in map(decoded, files)]
    assert [code for code, _ in outcomes(files)] == expected


@pytest.mark.parametrize("trailer", [b"", b"more", VIDEO], ids=len)
def test_a_file_that_no_decoder_takes_is_still_told_from_a_cut_one(alone, trailer):
    Image.new("CMYK", (64, 64)).save(output := io.BytesIO(), "JPEG")
    file = output.getvalue()
    errors = alone([file + trailer, file[:-9] + trailer]).errors
    assert [error.code for error in errors] == ["unsupported", "truncated"]
