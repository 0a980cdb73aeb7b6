"""Decodes damaged files, to be run under a sanitizer: mutate emulated|real COUNT [SEED]."""

import sys

from tests.decode.cuda_jpeg.progressive.files import encoded, mutations
from tests.support import decoded, mutate, scene
from triton_letterbox.decode.cuda_jpeg.progressive import indexing


def from_the_cpu(file):
    pixels = decoded(file)
    assert not isinstance(pixels, str), f"the CPU finds it {pixels}"
    return pixels


def main(kind, count, seed=0):
    indexing._LEAST_SHARED_BYTES = 48 << 10  # so that threads share the second of these
    mates = [encoded(scene(50, 60)), encoded(scene(500, 400), "444", 98, restart=7)]
    mutate.decode_all(kind, mutations(count, seed), mates, from_the_cpu, decoders="cuda_jpeg")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
