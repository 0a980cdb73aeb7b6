"""A stream that does not check out is never a picture, and costs nothing else."""

import numpy as np
import pytest

from tests.decode.cuda_jpeg.checks import assert_refused
from tests.decode.cuda_jpeg.files import (
    END,
    END_OF_BLOCK,
    bits,
    drawn,
    encoded,
    from_bits,
    put_together,
    restarts,
    taken_apart,
)
from tests.support import assert_row, emulation, mutate, scene

KINDS = {
    "plain": encoded(scene(320, 200)),
    "several spans": encoded(scene(640, 480), "444", 95, optimise=True),
    "restarts": encoded(scene(320, 200), restart=4),
    "black": encoded(drawn("black", 2000, 1500)),
}
MUTATE = "tests.decode.cuda_jpeg.mutate"


@pytest.mark.parametrize("ending", [b"", END, bytes(100_000), END + bytes(99)], ids=len)
@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_is_truncated(alone, kind, ending):
    file = KINDS[kind]
    alone([file] * 3)  # leaves the right answer in the decoder's memory
    cuts = np.linspace(len(file) - len(taken_apart(file)[1]), len(file) - 6, 9, dtype=int)
    assert_refused(alone, [file[:cut] + ending for cut in cuts], "truncated")


def test_padding_cannot_stand_in_for_the_last_byte(alone):
    file = from_bits(bits(5) + bits(1, 0) * 62 + bits(9, 0))
    assert_row(alone([file]), 0, file)
    assert_refused(alone, [file[:-3] + bytes(9), file[:-3] + b"UUUU"], "truncated")


def test_a_wrong_restart_sequence_is_corrupt(alone):
    file = KINDS["restarts"]
    a, b = restarts(file)[5:7]
    files = [
        file[: a + 1] + b"\xd0" + file[a + 2 :],
        file[:a] + file[a + 2 :],
        file[:a] + file[b:],
        file[:b] + file[a:],
    ]
    assert_refused(alone, files, "corrupt", "out of sequence")


def test_a_short_interval_is_corrupt(alone):
    file = encoded(drawn("black", 320, 200), restart=4)
    start, marks = len(file) - len(taken_apart(file)[1]), restarts(file)
    holes = [(start, marks[0]), (marks[3] + 2, marks[4]), (marks[4] - 4, marks[4])]
    assert_refused(alone, [file[:a] + file[b:] for a, b in holes], "corrupt", "too few blocks")


def test_an_invalid_code_is_corrupt(alone):
    block = bits(1) + END_OF_BLOCK
    streams = ["1" * 16, bits(1) + "1" * 16, bits(1) + bits(0, 15) * 3 + bits(1, 15)]
    files = [from_bits(block + stream + block * 9, width=24) for stream in streams]
    assert_refused(alone, files, "corrupt", "invalid code")


def test_values_that_overflow_in_libjpeg_are_left_to_it(alone):
    files = [
        from_bits(bits(2047) + END_OF_BLOCK, quantiser=20),
        from_bits(bits(0) + bits(1, 0) + END_OF_BLOCK, quantiser=65535),
        from_bits(bits(0) + bits(1000, 0) * 63, quantiser=9),
    ]
    assert_refused(alone, files, "unsupported", "coefficients")


def test_tables_that_libjpeg_refuses_are_left_to_it(alone):
    segments, data = taken_apart(KINDS["plain"])
    tables = [
        (0xC4, b"\0\2" + bytes(15) + b"\0\1"),  # a code of all ones
        (0xC4, b"\0\1" + bytes(15) + b"\x10"),  # a DC value of 16 bits
        (0xC4, b"\4\1" + bytes(15) + b"\0"),
        (0xC4, b"\0\1\1" + bytes(14) + b"\0"),
        (0xDB, bytes(64)),
    ]
    files = [put_together([*segments[:-1], table, segments[-1]], data) for table in tables]
    files.append(put_together([s for s in segments if s[0] != 0xDB], data))
    assert_refused(alone, files, "unsupported", "tables")


def test_the_work_on_a_stream_that_never_falls_into_step_is_bounded(alone):
    # Every symbol is the same, so nothing shows where a block or an MCU starts.
    stream = bits(3) + END_OF_BLOCK + (bits(0) + bits(-1, 0) * 63) * (480 * 320 - 1)
    file = from_bits(stream, 16 * 240, 16 * 80, b"\x22\x12\x12")
    assert_refused(alone, [file], "unsupported", "in parallel")


@emulation.needs_compiler
def test_mutations_under_address_sanitizer():
    mutate.under_address_sanitizer(MUTATE, 600)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tool", "count"),
    [("memcheck", 300), ("initcheck", 100), ("synccheck", 100), ("racecheck", 12)],
)
def test_mutations_under_compute_sanitizer(tool, count):
    mutate.under_compute_sanitizer(MUTATE, tool, count)
