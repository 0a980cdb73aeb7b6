"""Data sets and helpers for the tests of whole jobs."""

import random
from pathlib import Path

import numpy as np

from tests.client.datasets.writers import tar_bytes
from tests.support import encode, half
from triton_letterbox import cli


def pictures(count, seed=0):
    """Return files with a bright patch each, of which every eleventh is bad."""
    chance, files = random.Random(seed), []
    for number in range(count):
        pixels = np.zeros((chance.randint(40, 60), chance.randint(40, 60), 3), np.uint8)
        top, left = chance.randrange(20), chance.randrange(20)
        pixels[top : top + 16, left : left + 18, chance.randrange(3)] = 255
        file = encode(pixels, chance.choice(["JPEG", "PNG"]))
        files.append(half(file) if number % 11 == 7 else file)
    return files


def tar_of(files):
    return tar_bytes([(f"{number:04}.jpg", file) for number, file in enumerate(files)])


def write_set(folder, loose, in_each_shard):
    """Write image files that lie before, between and behind two tars, and return their count."""
    (folder := Path(folder)).mkdir()
    for number, file in enumerate(pictures(loose)):
        (folder / f"{'ace'[number % 3]}{number:04}.jpg").write_bytes(file)
    for name in "bd":
        (folder / f"{name}.tar").write_bytes(tar_of(pictures(in_each_shard, seed=name)))
    return loose + 2 * in_each_shard


def contents(folder, pattern="*"):
    """Return the bytes of every file in a folder, hidden ones too, by relative path."""
    paths = (path for path in Path(folder).rglob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def results(folder):
    """Return the `contents` without what is kept for resuming."""
    return {name: data for name, data in contents(folder).items() if not name.startswith(".resume")}


def run(*words):
    """Call `run` in this process, and return its status. It raises where the command gives 2."""
    options = cli._options(["run", *map(str, words)])
    return options.main(options)
