"""Decodes damaged files, to be run under a sanitizer: mutate emulated|real COUNT [SEED]."""

import itertools
import sys

from benchmarks.slow_pngs import SLOW_PNGS
from tests.decode.cuda_png.files import mutations
from tests.support import decoded, encode, scene
from tests.support.mutate import decode_all

BACKGROUND = 10, 200, 90

if __name__ == "__main__":
    mates = [encode(scene(20, 30), "PNG"), encode(scene(150, 300), "PNG")]
    slow = (build((40, 30)) for build in SLOW_PNGS.values())
    files = itertools.chain(mutations(*map(int, sys.argv[2:])), slow)
    settings = {"decoders": "cuda_png", "background": BACKGROUND}
    decode_all(sys.argv[1], files, mates, lambda file: decoded(file, BACKGROUND), **settings)
