"""Not one byte differs from OpenCV's."""

import itertools
import json
import struct

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks.patterns import PATTERNS
from tests.decode.cuda_jpeg.checks import assert_all_exact
from tests.decode.cuda_jpeg.files import (
    END,
    END_OF_BLOCK,
    SAMPLINGS,
    bits,
    drawn,
    encoded,
    from_bits,
    put_together,
    restarts,
    segment,
    taken_apart,
)
from tests.support import CORPUS, assert_row, encode, jpeg, needs_corpus, noise, scene
from triton_letterbox.decode.cuda_jpeg import kernels, layout

SIDES = st.integers(1, 18) | st.integers(1, 500)


@settings(max_examples=400)
@given(
    size=st.tuples(SIDES, SIDES),
    picture=st.sampled_from(["scene", *PATTERNS]),
    sampling=st.sampled_from(list(SAMPLINGS)),
    quality=st.integers(1, 100),
    restart=st.just(0) | st.integers(1, 9) | st.integers(1, 3000),
    optimise=st.booleans(),
)
@example(size=(1, 1), picture="noise", sampling="420", quality=1, restart=1, optimise=True)
@example(size=(16384, 9), picture="scene", sampling="422", quality=100, restart=0, optimise=False)
@example(size=(3, 16384), picture="noise", sampling="420", quality=50, restart=2, optimise=False)
def test_a_sweep(alone, at_full_size, size, picture, sampling, quality, restart, optimise):
    file = encoded(drawn(picture, *size, quality), sampling, quality, restart, optimise)
    assert_row(at_full_size(file, *size), 0, file)
    assert_row(alone([file]), 0, file)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_small_size_and_every_quality(alone, sampling):
    sizes = itertools.product(range(1, 11), repeat=2)
    files = [encoded(noise(*size, n), sampling, n) for n, size in enumerate(sizes, start=1)]
    assert_all_exact(alone, files)


@pytest.mark.parametrize("subsampling", range(3))
def test_orientations(alone, subsampling):
    assert_all_exact(
        alone, [jpeg(77, 51, orientation=n, subsampling=subsampling) for n in range(1, 9)]
    )


@needs_corpus
def test_the_corpus(alone, at_full_size):
    accepted = 0
    for entry in json.loads((CORPUS / "manifest.json").read_text()):
        file = (CORPUS / entry["file"]).read_bytes()
        batch = alone([file])
        if batch.errors[0]:
            assert batch.errors[0].code == "unsupported"
            assert not entry["file"].startswith("photos/")
        else:
            assert_row(batch, 0, file)
            assert_row(at_full_size(file, entry["width"], entry["height"]), 0, file)
            accepted += 1
    assert accepted >= 39


@pytest.mark.parametrize("optimise", [False, True])
@pytest.mark.parametrize("name", PATTERNS)
def test_hard_pictures(at_full_size, name, optimise):
    for sampling, quality in (("420", 90), ("444", 100)):
        size = (4000, 1500) if name in ("black", "flat") else (1280, 400)
        file = encoded(drawn(name, *size, quality), sampling, quality, optimise=optimise)
        assert_row(at_full_size(file, *size), 0, file)


def test_streams_that_do_not_fall_into_step_beside_those_that_do(alone, monkeypatch):
    launched = []
    launch = kernels.Kernels.launch
    monkeypatch.setattr(kernels.Kernels, "launch", lambda *a: launched.append(a[1]) or launch(*a))
    black = encoded(drawn("black", 4000, 3000), optimise=True)
    grain = encoded(noise(1000, 300), quality=100, optimise=True)
    assert_all_exact(alone, [jpeg(), black, jpeg(900, 700), grain])
    assert launched == [kernels.DECODE, kernels.RECOVER]


@pytest.mark.parametrize("factors", ["121212", "212121", "221212", "222121", "22", "41"])
def test_other_factors_for_the_same_samplings(alone, factors):
    random = np.random.default_rng(0)
    values = random.integers(1, 40, (400, 3)) * random.choice([-1, 1], (400, 3))
    stream = "".join(
        bits(a) + bits(b, 0) + bits(c, 2) + END_OF_BLOCK for a, b, c in values.tolist()
    )
    assert_all_exact(alone, [from_bits(stream, 45, 37, bytes.fromhex(factors), quantiser=3)])


def test_any_assignment_and_order_of_tables(alone):
    segments, data = taken_apart(encoded(scene(90, 70), optimise=True))
    huffman = [bytes([p[0] ^ 3]) + p[1:] for marker, p in segments if marker == 0xC4]
    quantisers = [
        bytes([p[0] ^ 0x13]) + struct.pack(">64H", *p[1:]) for m, p in segments if m == 0xDB
    ]
    frame, scan = (bytearray(dict(segments)[marker]) for marker in (0xC0, 0xDA))
    frame[8::3], scan[2:7:2] = b"\3\2\1", b"\x33\x22\x22"
    replaced = [(0xDB, b"\3" + b"\7" * 64), (0xC4, b"\x13\1" + bytes(16))]
    tables = [(0xC4, b"".join(huffman)), (0xDB, b"".join(quantisers) + b"\1" + b"\x09" * 64)]
    assert_all_exact(alone, [put_together([*replaced, (0xC1, frame), *tables, (0xDA, scan)], data)])


def test_motion_jpeg_without_huffman_tables(alone):
    segments, data = taken_apart(jpeg(90, 70, restart_marker_rows=1))
    assert_all_exact(alone, [put_together([s for s in segments if s[0] != 0xC4], data)])


def test_fill_bytes_and_stray_bytes(alone):
    file = encoded(scene(90, 70), restart=3)
    at = restarts(file)[2]
    files = [
        file[:at] + b"\xff" * 40_000 + file[at:],
        file[:at] + b"\0\x12\x34" * 50 + file[at:],
        file[:-2] + b"\xff\xff" + END,
        file[:-2] + b"\xff\xd5" + END,
        file[:-2] + bytes(50_000) + END,
        file.replace(b"\xff\xc4", b"\xff\xff\xff\xc4").replace(b"\xff\xdb", b"\1\2\xff\xdb"),
    ]
    assert_all_exact(alone, files)


def test_whatever_follows_the_picture(alone):
    file = jpeg(90, 70)
    endings = [b"", b"\xff", bytes(99), END + b"\n", END + bytes(40_000), END + jpeg(900, 700)]
    batch = alone([file[:-2] + ending for ending in endings])
    for row in range(len(endings)):
        assert_row(batch, row, file)


def test_markers_and_stuffing_on_every_side_of_a_span_boundary(alone):
    file = encoded(noise(40, 40), "444", 100, restart=1)
    first = restarts(file)[0]
    near = layout.SPAN_BYTES - (first - len(file) + len(taken_apart(file)[1]))
    stuffed = file.index(b"\xff\0", first) - first
    fills = [
        near - back + step for back in (0, stuffed, len(file) - first) for step in range(-3, 3)
    ]
    assert_all_exact(alone, [file[:first] + b"\xff" * fill + file[first:] for fill in fills])


@pytest.mark.parametrize("sampling", ["444", "420"])
def test_rgb_or_ycbcr_as_libjpeg_decides(alone, sampling):
    (jfif, *rest), data = taken_apart(encoded(scene(41, 33), sampling))
    files = []
    for has_jfif, transform, ids in itertools.product((0, 1), (None, 0, 1, 2), (b"\1\2\3", b"RGB")):
        named = {0xC0: bytearray(dict(rest)[0xC0]), 0xDA: bytearray(dict(rest)[0xDA])}
        named[0xC0][6::3] = named[0xDA][1:7:2] = ids
        file = put_together([jfif] * has_jfif + [(m, named.get(m, p)) for m, p in rest], data)
        adobe = (
            b"" if transform is None else segment(0xEE, b"Adobe\0d\0\0\0\0" + bytes([transform]))
        )
        files.append(file[:2] + adobe + file[2:])
    assert_all_exact(alone, [*files, encode(scene(41, 33), keep_rgb=True)])


def test_the_longest_codes_and_runs(alone):
    last_place = bits(0, 15) * 3 + bits(-1023, 14)
    blocks = [bits(2047) + last_place, bits(-2047) + bits(0, 15) * 4, bits(-900) + bits(1, 0) * 63]
    assert_all_exact(alone, [from_bits("".join(blocks), width=24)])
