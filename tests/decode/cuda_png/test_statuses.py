"""A stream that does not check out is never a picture, and costs nothing else."""

import zlib

import numpy as np
import pytest

from benchmarks import deflate
from benchmarks.deflate import EVEN_LENGTHS, FIXED_LENGTHS, coded, header, number
from benchmarks.slow_pngs import SLOW_PNGS
from tests.decode.cuda_png.files import filtered, fixed, mutations, wrapped
from tests.support import assert_failed_row, assert_row, emulation, encode, mutate, on_host, scene
from triton_letterbox import Letterbox
from triton_letterbox.formats.png import GREY, PALETTE

MUTATE = "tests.decode.cuda_png.mutate"
SMALL = {"width": 64, "height": 64, "dtype": "uint8", "max_pixels": 4_000_000}
GOOD = encode(scene(30, 20), "PNG")
RAW = filtered(scene(200, 150), 8, 4)
STREAM = zlib.compress(RAW)


def of_stream(stream, **options):
    return wrapped(stream, 200, 150, **options)


def of_bits(*parts):
    """A black pixel, if the bits decode to four zeros."""
    return wrapped(deflate.zlib_stream(deflate.packed(parts), bytes(4)), 1, 1)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def far_copy():
    """Its header promises that no copy is from over 256 bytes back."""
    stream = zlib.compress(filtered(np.tile(scene(200, 1), (150, 1, 1)), 8, 0))
    return of_stream(b"\x08\x1d" + stream[2:])


FIXED = header(FIXED_LENGTHS)
OVERFULL, INCOMPLETE = [8] * 257, [8] * 254 + [0, 9, 9]
# Name: the file, its error without the CPU, and a part of the message.
BAD = {
    "a chunk's data": (flipped(of_stream(STREAM, cuts=[9, 50_000]), 500), "corrupt", "chunk"),
    "a chunk's checksum": (flipped(of_stream(STREAM), -13), "corrupt", "chunk"),
    "an empty chunk's checksum": (flipped(of_stream(STREAM, cuts=[0]), 42), "corrupt", "chunk"),
    "Adler-32": (of_stream(flipped(STREAM, -1)), "corrupt", "fails its checksum"),
    "zlib's check bits": (of_stream(flipped(STREAM, 1)), "corrupt", "does not decode"),
    "a preset dictionary": (of_stream(b"\x78\x20" + STREAM[2:]), "corrupt", "does not decode"),
    "a window of 64 KiB": (of_stream(b"\x88\x1c" + STREAM[2:]), "corrupt", "does not decode"),
    "no data": (of_stream(b""), "corrupt", "does not decode"),
    "only zlib's header": (of_stream(STREAM[:2]), "corrupt", "too soon"),
    "half a stream": (of_stream(STREAM[:30_000]), "corrupt", "too soon"),
    "half a stream without IEND": (of_stream(STREAM[:30_000])[:-12], "truncated", "pixels"),
    "half a stored block": (of_stream(zlib.compress(RAW, 0)[:9000]), "corrupt", "too soon"),
    "a stored length": (of_stream(flipped(zlib.compress(RAW, 0), 3)), "corrupt", "does not decode"),
    "no Adler-32": (of_stream(STREAM[:-4]), "corrupt", "too soon"),
    "a byte too few": (of_stream(zlib.compress(RAW[:-1])), "corrupt", "too soon"),
    "a byte too many": (of_stream(zlib.compress(RAW + b"\0")), "unsupported", "more data"),
    "a bomb": (of_stream(zlib.compress(bytes(10**8))), "unsupported", "more data"),
    "a byte after the stream": (of_stream(STREAM + b"\0"), "unsupported", "more data"),
    "a filter": (of_stream(zlib.compress(RAW[:-601] + b"\5" * 601)), "corrupt", "filter"),
    "a reserved block type": (of_bits(number(7, 3)), "corrupt", "does not decode"),
    "a reserved length": (of_bits(FIXED, fixed(0, 286, 256)), "corrupt", "does not decode"),
    "a reserved distance": (
        of_bits(FIXED, fixed(0, 257), number(31, 5), fixed(256)),
        "corrupt",
        "does not decode",
    ),
    "a copy from before the start": (
        of_bits(FIXED, fixed(0, 257), number(16, 5), fixed(256)),
        "corrupt",
        "too far",
    ),
    "a copy from beyond the window": (far_copy(), "corrupt", "too far"),
    "too many codes": (of_bits(header(OVERFULL), number(0, 40)), "corrupt", "does not decode"),
    "too few codes": (
        of_bits(header(INCOMPLETE), coded([0, 0, 0, 0, 256], INCOMPLETE)),
        "corrupt",
        "does not decode",
    ),
    "no last block": (
        of_bits(header(EVEN_LENGTHS, is_final=False), coded([0, 0, 0, 0, 256], EVEN_LENGTHS)),
        "corrupt",
        "",
    ),
    "a colour beyond the palette": (
        wrapped(zlib.compress(b"\0\0\2"), 2, 1, PALETTE, PLTE=b"abcdef"),
        "unsupported",
        "palette",
    ),
}
# Files whose chunks alone keep them from the GPU.
PIXEL = zlib.compress(bytes(2))
ODD = {
    "no palette": wrapped(PIXEL, 1, 1, PALETTE),
    "an empty palette": wrapped(PIXEL, 1, 1, PALETTE, PLTE=b""),
    "a part of a colour": wrapped(PIXEL, 1, 1, PALETTE, PLTE=b"abcd"),
    "a long palette": wrapped(PIXEL, 1, 1, PALETTE, PLTE=b"abc" * 257),
    "a damaged palette": flipped(wrapped(PIXEL, 1, 1, PALETTE, PLTE=b"abc"), 42),
    "transparency first": wrapped(PIXEL, 1, 1, PALETTE, tRNS=b"\0", PLTE=b"abc"),
    "long transparency": wrapped(PIXEL, 1, 1, PALETTE, PLTE=b"abc", tRNS=b"\0\0"),
    "a short key": wrapped(PIXEL, 1, 1, GREY, tRNS=b"\0"),
    "a palette for grey": wrapped(PIXEL, 1, 1, GREY, PLTE=b"abc"),
    "a depth of 3": wrapped(PIXEL, 1, 1, GREY, 3),
    "a late palette": deflate.png(1, 1, [(b"IDAT", PIXEL), (b"PLTE", b"abc")], b"\x08\x03"),
    "two palettes": deflate.png(1, 1, [*[(b"PLTE", b"abc")] * 2, (b"IDAT", PIXEL)], b"\x08\x03"),
    "text among the pixels": deflate.png(
        1, 1, [(b"IDAT", PIXEL[:4]), (b"tEXt", b"a\0b"), (b"IDAT", PIXEL[4:])], b"\x08\0"
    ),
    "no pixels": deflate.png(1, 1, [], b"\x08\0"),
}


def assert_same_as_the_cpu(files, **settings):
    with (
        Letterbox(device="cuda", **SMALL, **settings) as on_gpu,
        Letterbox(device="cpu", **SMALL, **settings) as on_cpu,
    ):
        ours, expected = on_gpu(files), on_cpu(files)
    assert [*map(repr, ours.errors)] == [*map(repr, expected.errors)]
    np.testing.assert_array_equal(on_host(ours.images), expected.images)
    return ours


def test_the_bits_that_the_bad_files_are_made_from_can_be_good(alone):
    good = of_bits(FIXED, fixed(0, 257), number(0, 5), fixed(256))
    assert alone([good, of_stream(STREAM)]).errors == [None, None]


@pytest.mark.parametrize("name", BAD)
def test_each_fault_is_found(gpu, name):
    file, code, reason = BAD[name]
    with Letterbox(device="cuda", decoders="cuda_png", **SMALL) as letterbox:
        batch = letterbox([GOOD, file, GOOD])
    assert_failed_row(batch, 1, code)
    assert reason in batch.errors[1].message
    assert_row(batch, 0, GOOD)
    assert_row(batch, 2, GOOD)


def test_files_with_odd_chunks_are_left_to_the_cpu(alone):
    assert {error and error.code for error in alone([*ODD.values()]).errors} == {"unsupported"}


@pytest.mark.parametrize("background", [None, (1, 2, 3)])
def test_bad_and_odd_files_get_the_cpus_answer(gpu, background):
    files = [file for file, _, _ in BAD.values()] + [*ODD.values()]
    assert_same_as_the_cpu(files, background=background)


def test_mutations_get_the_cpus_answer(gpu):
    batch = assert_same_as_the_cpu([*mutations(400, seed=1)])
    assert 20 < batch.errors.count(None) < 300


@pytest.mark.parametrize("name", SLOW_PNGS)
def test_the_work_on_a_stream_built_to_be_slow_is_bounded(gpu, name):
    file = SLOW_PNGS[name]((640, 400))
    assert assert_same_as_the_cpu([GOOD, file]).errors == [None, None]
    with Letterbox(device="cuda", decoders="cuda_png", **SMALL) as letterbox:
        (error,) = letterbox([file]).errors
    if name in ("longest copy chains", "never in step"):
        assert error is None
    else:
        assert "in parallel" in error.message


@emulation.needs_compiler
def test_mutations_under_address_sanitizer():
    mutate.under_address_sanitizer(MUTATE, 400)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tool", "count"),
    [("memcheck", 150), ("initcheck", 60), ("synccheck", 60), ("racecheck", 12)],
)
def test_mutations_under_compute_sanitizer(tool, count):
    mutate.under_compute_sanitizer(MUTATE, tool, count)
