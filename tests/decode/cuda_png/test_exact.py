"""Every byte equals OpenCV's, whatever wrote the file."""

import zlib

import numpy as np
import pytest

from benchmarks import deflate
from benchmarks.deflate import FIXED_LENGTHS, coded, header, number
from benchmarks.patterns import PATTERNS
from tests.decode.cuda_png.conftest import EXACT
from tests.decode.cuda_png.files import (
    COMPRESSORS,
    FLUSHES,
    KINDS,
    STRATEGIES,
    WRITERS,
    drawn,
    filtered,
    fixed,
    random_file,
    wrapped,
)
from tests.support import (
    CORPUS,
    assert_row,
    decoded,
    encode,
    needs_corpus,
    noise,
    on_host,
    opencv_decode,
    peek,
    scene,
    upright,
)
from triton_letterbox import Letterbox
from triton_letterbox.formats.png import GREY


def assert_exact(letterbox, files, reference=opencv_decode):
    """The canvas must be large enough to show every picture as it is."""
    batch = letterbox(files)
    assert batch.errors == [None] * len(files)
    for file, image, (left, top) in zip(files, on_host(batch.images), batch.shift, strict=True):
        expected, left, top = reference(file), int(left), int(top)
        shown = image[:, top : top + expected.shape[0], left : left + expected.shape[1]]
        np.testing.assert_array_equal(shown.transpose(1, 2, 0), expected)


def assert_exact_at_any_size(files, width, height):
    with Letterbox(decoders="cuda_png", **EXACT | {"width": width, "height": height}) as letterbox:
        assert_exact(letterbox, files)


@pytest.mark.parametrize(("colour", "bits"), KINDS)
def test_a_sweep_of_each_colour_type_and_depth(alone, colour, bits):
    random = np.random.default_rng([colour, bits])
    assert_exact(alone, [random_file(random, kind=(colour, bits)) for _ in range(20)])


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_a_sweep_of_each_compressor(alone, compressor):
    random = np.random.default_rng([*compressor.encode()])
    longest = 60 if compressor == "zopfli" else 200
    assert_exact(alone, [random_file(random, longest, compressor) for _ in range(30)])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_sweep_of_levels_and_strategies(alone, strategy):
    pixels = np.vstack([drawn(name, 300, 50) for name in ("scene", *PATTERNS)])
    raw, streams = filtered(pixels, 8, np.arange(300) % 5), []
    for level in range(10):
        packer = zlib.compressobj(level, strategy=strategy)
        streams.append(packer.compress(raw) + packer.flush())
    assert_exact(alone, [wrapped(stream, 300, 300) for stream in streams])


@pytest.mark.parametrize("mode", FLUSHES)
@pytest.mark.parametrize("name", ["scene", "flat", "noise"])
def test_a_flush_after_every_row(alone, name, mode):
    raw = filtered(drawn(name, 100, 320), 8, 4)
    assert_exact(alone, [wrapped(deflate.flushed(raw, 301, mode), 100, 320)])


@pytest.mark.parametrize("writer", WRITERS)
def test_a_sweep_of_each_encoder(gpu, writer):
    files = [WRITERS[writer](drawn(name, 700, 530)) for name in ("scene", *PATTERNS)]
    assert_exact_at_any_size(files, 700, 530)


@pytest.mark.parametrize(
    ("width", "height"),
    [(1, 1), (1, 5000), (9000, 1), (17, 256), (16, 257), (4090, 514), (4100, 258), (4130, 300)],
)
def test_any_size_with_every_filter(gpu, width, height):
    samples = noise(width, height)[..., :1]
    filters = np.random.default_rng(0).integers(5, size=height)
    filters[::256] = 4  # these rows take the row above from memory
    stream = zlib.compress(filtered(samples, 8, filters), 0)
    assert_exact_at_any_size([wrapped(stream, width, height, GREY)], width, height)


def test_a_sweep_of_transparency_gives_the_cpus_pixels(gpu):
    random, colour = np.random.default_rng(5), (10, 200, 90)
    files = [random_file(random, 60, kind=kind) for kind in KINDS for _ in range(12)]
    with Letterbox(decoders="cuda_png", background=colour, **EXACT) as letterbox:
        assert_exact(letterbox, files, lambda file: decoded(file, colour))
    changed = [(decoded(file, colour) != decoded(file)).any() for file in files]
    assert all(np.reshape(changed, (len(KINDS), -1)).any(axis=1))


def test_copies_from_every_distance_and_across_tiles(alone):
    random, files, size = np.random.default_rng(1), [], 300 * 901
    for distance in 1, 2, 3, 7, 8, 9, 257, 259, 8191, 8192, 8193, 32_767, 32_768:
        raw = np.resize(random.integers(5, size=distance, dtype=np.uint8), size)
        copies = (size - distance) // 258
        extra_bits = max((distance - 1).bit_length() - 2, 0)
        symbol = 2 * extra_bits + (distance - 1 >> extra_bits)
        copy = [fixed(285), number(symbol, 5)[::-1], number(distance - 1, extra_bits)]
        literals = fixed(*raw[: size - 258 * copies])
        blocks = deflate.packed([header(FIXED_LENGTHS), literals, *copy * copies, fixed(256)])
        files.append(wrapped(deflate.zlib_stream(blocks, raw.tobytes()), 300, 300))
    assert_exact(alone, files)


def test_a_stored_block_that_holds_another_stream_is_not_read_as_one(alone):
    inner = deflate.flushed(filtered(scene(80, 80), 8, 1), 5000, zlib.Z_FULL_FLUSH)
    pixels = np.resize(np.frombuffer(inner, np.uint8), (100, 320, 3))
    assert_exact(alone, [wrapped(zlib.compress(filtered(pixels, 8, 0), 0), 320, 100)])


def test_chunks_of_one_byte_and_of_none(alone):
    stream = zlib.compress(filtered(scene(40, 30), 8, 3))
    cuts = [range(len(stream)), [0, 0, 1, 7, 7, 7, len(stream)]]
    assert_exact(alone, [wrapped(stream, 40, 30, cuts=each) for each in cuts])


def test_a_dynamic_block_with_one_code_or_with_one_distance(alone):
    only_end, copies = [0] * 256 + [1], [2] + [0] * 255 + [2, 1]
    blocks = [
        header(only_end, is_final=False),
        coded([256], only_end),
        header(copies, distances=[1]),
        coded([0, 257], copies),
        number(0, 1),
        coded([256], copies),
    ]
    assert_exact(alone, [wrapped(deflate.zlib_stream(deflate.packed(blocks), bytes(4)), 1, 1)])


def test_orientation_a_missing_end_and_what_follows_the_file(alone):
    pixels = scene(50, 30)
    for turn in range(1, 9):
        file = encode(pixels, "PNG", turn)
        files = [file, file[:-12], file + b"more", file[:-12] + bytes(99)]
        assert_exact(alone, files, lambda _, turn=turn: upright(pixels, turn))


@needs_corpus
def test_the_corpus(gpu):
    files = [path.read_bytes() for path in sorted(CORPUS.rglob("*.*png"))]
    good = [file for file in files if not isinstance(decoded(file), str)]
    usual = [file for file in good if not peek(file).png.oddity]
    assert len(usual) > 5
    with Letterbox(device="cuda", decoders="cuda_png", dtype="uint8") as letterbox:
        batch = letterbox(usual)
    for row, file in enumerate(usual):
        assert_row(batch, row, decoded(file))
