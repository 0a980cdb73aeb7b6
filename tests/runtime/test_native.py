"""Compiled functions check their bounds, and their cache is never stale or in the way."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from triton_letterbox.decode.cuda_jpeg.progressive import bits
from triton_letterbox.runtime.native import array_of, native

# Changes are followed in modules whose names start as the package's does.
HELPER = """
from triton_letterbox.runtime.native import native
import triton_letterbox_constants as constants
@native()
def helper(number):
    return number * {factor} + constants.OFFSET
"""
ENTRY = """
import numba
from triton_letterbox.runtime.native import native
from triton_letterbox_helper import helper
@native(numba.int64)
def entry(number):
    return helper(number)
"""
RUN = "from triton_letterbox_entry import entry; print(entry(10), len(entry.stats.cache_hits))"


def write(folder, factor=2, offset=1):
    sources = {"constants": f"OFFSET = {offset}", "helper": HELPER.format(factor=factor)}
    for name, source in {**sources, "entry": ENTRY}.items():
        path = folder / f"triton_letterbox_{name}.py"
        if not path.exists() or path.read_text() != source:
            path.write_text(source)


def run(folder, **variables):
    """The function's result, and whether it came from the cache."""
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-B", "-c", RUN]
    output = subprocess.check_output(command, cwd=folder, env=inherited | variables)
    return tuple(map(int, output.split()))


def test_a_change_in_another_file_is_noticed(tmp_path):
    write(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        assert [result for result, _ in pool.map(run, [tmp_path] * 2)] == [21, 21]
    assert run(tmp_path) == (21, True)
    write(tmp_path, factor=3)
    assert run(tmp_path) == (31, False)
    write(tmp_path, factor=3, offset=5)
    assert run(tmp_path) == (35, False)


def test_it_starts_with_a_damaged_cache_or_with_no_place_for_one(tmp_path):
    write(tmp_path)
    run(tmp_path)
    for path in (cache := tmp_path / "__pycache__").iterdir():
        path.write_bytes(path.read_bytes()[:40])
    assert run(tmp_path) == (21, False)
    cache.rename(tmp_path / "old")
    cache.touch()  # not even root can make a folder in a file
    assert run(tmp_path, HOME=str(cache), XDG_CACHE_HOME=str(cache)) == (21, False)


def test_every_access_is_checked():
    @native(array_of(np.uint8), array_of(np.int64, readonly=True))
    def access(data, places):
        bits.store_word(data, places[0], bits.load_word(data, places[1]))
        return data[places[2]]

    data = np.arange(16, dtype=np.uint8)
    assert access(data, np.array([0, 8, 7])) == 15
    for places in [9, 0, 0], [-1, 0, 0], [0, 9, 0], [0, -1, 0], [0, 0, 16], [0, 0]:
        with pytest.raises(IndexError):
            access(data, np.array(places))
    with pytest.raises(IndexError):
        access(data[:7], np.array([0, 0, 0]))
