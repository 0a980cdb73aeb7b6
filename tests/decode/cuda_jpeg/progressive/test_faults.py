"""Whatever is irregular is left to the CPU, and costs its neighbours nothing."""

import functools
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.decode.cuda_jpeg import checks
from tests.decode.cuda_jpeg.files import END, segment
from tests.decode.cuda_jpeg.progressive import encoder
from tests.decode.cuda_jpeg.progressive.encoder import SCRIPTS, Coefficients, Scan, pieces, written
from tests.decode.cuda_jpeg.progressive.files import encoded, markers, mutations
from tests.support import (
    ROOT,
    assert_row,
    decoded,
    emulation,
    mutate,
    noise,
    on_host,
    scene,
)
from triton_letterbox import Letterbox
from triton_letterbox.decode.cuda_jpeg.progressive import indexing

MUTATE = "tests.decode.cuda_jpeg.progressive.mutate"
COLOUR, GREY = Coefficients(scene(40, 30)), Coefficients(noise(16, 8), "11")
DC, AC = Scan((0,)), Scan((0,), 1, 63)
assert_refused = functools.partial(checks.assert_refused, mate=encoded(scene(50, 60)))


def with_last_scan(script, symbols, bits):
    """A grey file of two blocks. In its last scan, a symbol's code is its place, in 3 bits."""
    *before, last, _ = pieces(GREY, script)
    header = last[last.index(b"\xff\xda") :][:10]
    table = bytes([0x10 | header[6] & 15, 0, 0, len(symbols), *[0] * 13, *symbols])
    return b"".join([*before, segment(0xC4, table), header, encoder.stuffed(bits), END])


@pytest.mark.parametrize("restart", [0, 4])
def test_a_cut_is_truncated(alone, restart):
    file = encoded(scene(120, 80), restart=restart)
    alone([file] * 3)  # leaves the right answer in the decoder's memory
    scans = markers(file, [0xDA])
    cuts = [*range(scans[0], len(file) - 3, 41), *scans, len(file) - 3]
    files = [file[:cut] + ending for cut in cuts for ending in (b"", bytes(9))]
    files += (file[:cut] + END for cut in range(scans[-1] + 10, len(file) - 3, 41))
    assert_refused(alone, files, "truncated")


def test_a_wrong_restart_sequence_is_corrupt(alone):
    file = encoded(scene(120, 80), restart=4)
    a, b = markers(file, range(0xD0, 0xD8))[2:4]
    files = [file[: a + 1] + b"\xd0" + file[a + 2 :], file[:a] + file[b:], file[:b] + file[a:]]
    assert_refused(alone, files, "corrupt", "out of sequence")


def test_symbols_that_a_scan_cannot_have_are_corrupt(alone):
    first = [DC, Scan((0,), 1, 60), Scan((0,), 61, 63)]
    refinement = [DC, Scan((0,), 1, 62), Scan((0,), 63, 63, 0, 9), Scan((0,), 63, 63, 9, 8)]
    refinement += (Scan((0,), 63, 63, low + 1, low) for low in reversed(range(8)))
    picture = with_last_scan(first, [0x00, 0x21], "0011" + "000")
    assert_row(alone([picture]), 0, picture)
    files = [
        with_last_scan(first, [0x00], "111" + "0" * 40),  # no such code
        with_last_scan(first, [0x31], "0" * 40),  # a coefficient past the band
        with_last_scan(first, [0x20], "0" * 40),  # a run past the last block
        with_last_scan(refinement, [0x02], "0" * 40),  # a new coefficient of two bits
        with_last_scan(refinement, [0x11], "0" * 40),
        with_last_scan(refinement, [0x20], "0" * 40),
    ]
    assert_refused(alone, files, "corrupt", "invalid code")


def test_incomplete_and_irregular_scripts_are_left_to_the_cpu(alone):
    files = [written(COLOUR, SCRIPTS["libjpeg"][:count]) for count in range(1, 10)]
    scripts = [
        [AC, DC],
        [DC, Scan((0,), 1, 62)],
        [DC, AC, AC],
        [DC, Scan((0,), 1, 63, 1, 0)],
        [DC, Scan((0,), 1, 63, 0, 2), Scan((0,), 1, 63, 2, 0)],
        [Scan((0,), 0, 5), Scan((0,), 6, 63)],
        [Scan((0,), 0, 0, 0, 14), *(Scan((0,), 0, 0, n + 1, n) for n in range(13, -1, -1)), AC],
    ]
    files += (written(GREY, script) for script in scripts)
    files.append(written(COLOUR, [Scan((0, 2, 1)), *SCRIPTS["jpegli"][3:]]))
    assert_refused(alone, files, "unsupported", "incomplete or irregular")


def test_the_scans_of_an_index_are_limited(alone):
    def bands(count):
        return [DC, *(Scan((0,), k, k) for k in range(1, count)), Scan((0,), count, 63)]

    large = Coefficients(scene(1024, 512), "11")
    files = [written(GREY, bands(22)), written(large, bands(6))]
    batch = alone(files)
    for row, file in enumerate(files):
        assert_row(batch, row, file)
    files = [written(GREY, bands(63)), written(large, bands(9))]
    assert_refused(alone, files, "unsupported", "too many scans")
    *head, last, _ = pieces(GREY, [DC, AC])
    assert_refused(alone, [b"".join([*head, last * 500, END])], "too_large")


def test_stray_bytes_and_markers_are_left_to_the_cpu(alone):
    file = encoded(noise(40, 30), quality=100)
    at, stuffed = markers(file, [0xDA])[3], file.rindex(b"\xff\0")
    strays = [b"\1", b"\xff\xd0", segment(0xDC, b"\0\x1e"), segment(0xFE, b"") * 5000]
    files = [file[:at] + stray + file[at:] for stray in strays]
    files += file[:-2] + b"\1" + END, file[:-2] + b"\xff\xd0" + END
    assert_refused(
        alone, [*files, file[:stuffed] + b"\xff" + file[stuffed:]], "unsupported", "stray"
    )


def test_tables_that_libjpeg_refuses_are_left_to_it(alone):
    file = encoded(scene(40, 30))
    at = file.index(b"\xff\xda")
    tables = [
        (0xC4, b"\0\2" + bytes(15) + b"\0\1"),  # a code of all ones
        (0xC4, b"\0\1" + bytes(15) + b"\x10"),  # a DC value of 16 bits
        (0xC4, b"\4\1" + bytes(15) + b"\0"),
        (0xC4, b"\0\1\1" + bytes(14) + b"\0"),
        (0xDB, bytes(64)),
    ]
    files = [file[:at] + segment(*table) + file[at:] for table in tables]
    files += (file.replace(marker, b"\xff\xfe") for marker in (b"\xff\xdb", b"\xff\xc4"))
    assert_refused(alone, files, "unsupported", "tables")


@pytest.mark.parametrize(("k", "value", "quantiser"), [(0, 2047, 20), (1, 1, 65535), (9, 999, 30)])
def test_values_that_overflow_in_libjpeg_are_left_to_it(alone, k, value, quantiser):
    picture = Coefficients(scene(16, 8), "11", [quantiser])
    picture.blocks[0][0, 1, k] = value
    assert_refused(alone, [written(picture, [DC, AC])], "unsupported", "coefficients")


def test_a_sweep_of_damage_gets_the_cpus_answer(gpu):
    files = [*mutations(800, seed=1)]
    settings = {"width": 64, "height": 64, "dtype": "uint8", "max_pixels": 4_000_000}
    with Letterbox(device="cuda", **settings) as ours, Letterbox(device="cpu", **settings) as cpu:
        batch, expected = ours(files), cpu(files)
    assert [*map(str, batch.errors)] == [*map(str, expected.errors)]
    np.testing.assert_array_equal(on_host(batch.images), expected.images)


def test_threads_that_share_a_file_find_what_one_thread_does(alone, monkeypatch):
    files = [*mutations(200, seed=2)]
    whole = alone(files)
    monkeypatch.setattr(indexing, "_is_shared", lambda *_: True)
    shared = alone(files)
    assert [*map(str, shared.errors)] == [*map(str, whole.errors)]
    np.testing.assert_array_equal(on_host(shared.images), on_host(whole.images))


def test_without_its_end_marker_it_takes_only_what_the_cpu_does(alone):
    files = [encoded(scene(9 + n % 9, 9, n), quality=50 + n % 50)[:-2] for n in range(300)]
    batch = alone(files)
    for row, file in enumerate(files):
        assert (batch.errors[row] is None) == (file[-1] not in b"\0\n")
        if not batch.errors[row]:
            assert_row(batch, row, decoded(file))


def test_another_file_that_happens_to_complete_a_cut_scan_is_not_taken_for_it(alone):
    def unended(tail):  # each half of a byte is one coefficient
        bits = "".join(f"{byte:08b}" for byte in tail.rjust(63, b"A"))
        return with_last_scan([DC, AC], [0x01] * 7, bits)[:-2]

    whole, cut = unended(b"GIF79aAA"), unended(b"GIF89aAA")
    assert_row(alone([whole]), 0, decoded(whole))
    assert decoded(cut) == "truncated"
    assert_refused(alone, [cut], "truncated")


@emulation.needs_compiler
def test_a_sweep_on_a_processor_without_pdep():
    script = f"""
from triton_letterbox.decode.cuda_jpeg.progressive import bits
from {MUTATE} import main, mutate
assert not bits.HAS_FAST_PDEP
mutate.SANITIZED = ("-O2",)
main("emulated", 400)
"""
    generic = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=generic, check=True)


@emulation.needs_compiler
def test_mutations_under_address_sanitizer():
    mutate.under_address_sanitizer(MUTATE, 400)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tool", "count"),
    [("memcheck", 300), ("initcheck", 100), ("synccheck", 100), ("racecheck", 40)],
)
def test_mutations_under_compute_sanitizer(tool, count):
    mutate.under_compute_sanitizer(MUTATE, tool, count)
