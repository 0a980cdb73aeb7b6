"""Not one byte of a progressive JPEG differs from OpenCV's."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from benchmarks.patterns import PATTERNS
from tests.decode.cuda_jpeg.checks import assert_all_exact
from tests.decode.cuda_jpeg.files import END, SAMPLINGS, drawn, segment
from tests.decode.cuda_jpeg.progressive import encoder
from tests.decode.cuda_jpeg.progressive.encoder import SCRIPTS, Coefficients, Scan, pieces, written
from tests.decode.cuda_jpeg.progressive.files import encoded, markers, with_a_random_script
from tests.support import CORPUS, assert_row, encode, jpeg, needs_corpus, noise, scene

SIDES = st.integers(1, 18) | st.integers(1, 200)


@settings(max_examples=300)
@given(
    size=st.tuples(SIDES, SIDES),
    picture=st.sampled_from(["scene", *PATTERNS]),
    sampling=st.sampled_from(list(SAMPLINGS)),
    quality=st.integers(1, 100),
    restart=st.just(0) | st.integers(1, 9) | st.integers(1, 3000),
)
@example(size=(1, 1), picture="noise", sampling="420", quality=1, restart=1)
@example(size=(16384, 9), picture="scene", sampling="422", quality=100, restart=0)
@example(size=(3, 16384), picture="noise", sampling="420", quality=50, restart=2)
@example(size=(1000, 700), picture="scene", sampling="420", quality=95, restart=1)
@example(size=(1000, 700), picture="scene", sampling="444", quality=95, restart=1)
@example(size=(1000, 700), picture="noise", sampling="grey", quality=100, restart=0)
@example(size=(4000, 1500), picture="black", sampling="420", quality=90, restart=0)
def test_a_sweep(at_full_size, size, picture, sampling, quality, restart):
    file = encoded(drawn(picture, *size, quality), sampling, quality, restart)
    assert_row(at_full_size(file, *size), 0, file)


def test_a_sweep_of_random_scripts(alone):
    random = np.random.default_rng(0)
    assert_all_exact(alone, [with_a_random_script(random) for _ in range(250)])


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_small_size_and_every_quality(alone, sampling):
    sizes = itertools.product([*range(1, 6), 8, 9, 16, 17, 25], repeat=2)
    files = [encoded(noise(*size, n), sampling, n) for n, size in enumerate(sizes, start=1)]
    assert_all_exact(alone, files)


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_scripts_of_known_encoders(alone, script):
    files = []
    for seed, factors in enumerate(each for each in encoder.FACTORS if len(each) == 6):
        scans = [scan._replace(interval=(n + seed) % 3) for n, scan in enumerate(SCRIPTS[script])]
        picture = Coefficients(scene(53, 37, seed), factors)
        files += written(picture, scans, seed), written(picture, SCRIPTS[script], seed, True)
    assert_all_exact(alone, files)


def test_orientations_and_rgb(alone):
    files = [jpeg(77, 51, orientation=n, subsampling=n % 3, progressive=True) for n in range(1, 9)]
    assert_all_exact(alone, [*files, jpeg(41, 33, keep_rgb=True, progressive=True)])


@needs_corpus
def test_the_photographs(at_full_size):
    for number, path in enumerate(sorted(CORPUS.glob("photos/*.jpg"))):
        with Image.open(path) as photo:
            file = encode(photo, progressive=True, quality=99 - number, subsampling=number % 3)
        assert_row(at_full_size(file, *photo.size), 0, file)


def test_quantisers_are_those_of_a_components_first_scan(alone):
    picture = Coefficients(scene(40, 30))
    header, y, chroma, *rest = pieces(picture, SCRIPTS["mozjpeg"])
    before, after = (b"".join(encoder.quantiser_segment(n, q) for n in range(3)) for q in (9, 2))
    file = b"".join([header, y, before, chroma, after, *rest])
    picture.quantisers = 3, 9, 9
    assert_all_exact(alone, [file], written(picture, SCRIPTS["mozjpeg"]))
    assert_all_exact(alone, [file])


def test_the_longest_steps_and_the_largest_values(alone):
    picture = Coefficients(noise(8 * 64, 8), "11", [1])
    (blocks,) = picture.blocks[0]
    blocks[:] = 0
    for k in range(1, 64):  # up to 15 zeros and 62 correction bits lie before a new coefficient
        blocks[k, 1:k], blocks[k, max(k - k % 16, 1) : k], blocks[k, k:] = -2 - k % 2, 0, 1
    blocks[0, :2], blocks[1, 0] = (-2047, 1023), 2047
    script = [Scan((0,)), Scan((0,), 1, 63, 0, 1), Scan((0,), 1, 63, 1, 0)]
    assert_all_exact(alone, [written(picture, script, seed) for seed in range(30)])


def test_fill_bytes_and_comments(alone):
    file = encoded(scene(90, 70), restart=3)
    files = [file[:at] + b"\xff" * 1000 + file[at:] for at in markers(file)[1::9]]
    files += (file[:at] + segment(0xFE, END) + file[at:] for at in markers(file, [0xDA]))
    assert_all_exact(alone, [*files, file[:-2] + b"\xff\xff" + END], file)


def test_whatever_follows_the_picture(alone):
    file = jpeg(90, 70, progressive=True)
    trailers = [b"\n", bytes(40_000), file, b"\xff\xda" * 999, noise(99, 99).tobytes()]
    endings = [b"", b"\xff", *(END + trailer for trailer in trailers)]
    assert_all_exact(alone, [file[:-2] + ending for ending in endings], file)
