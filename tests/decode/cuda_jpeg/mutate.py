"""Decodes damaged files, to be run under a sanitizer: mutate emulated|real COUNT [SEED]."""

import sys

from tests.decode.cuda_jpeg.files import END, drawn, encoded, mutations
from tests.support import jpeg
from tests.support.mutate import decode_all


def ended(file):
    return file if file.endswith(END) else file + END


if __name__ == "__main__":
    # The second is too flat to fall into step, so that recovery runs too.
    mates = [jpeg(50, 60), encoded(drawn("black", 2000, 2000), "444", optimise=True)]
    files = mutations(*map(int, sys.argv[2:]))
    decode_all(sys.argv[1], files, mates, ended, decoders="cuda_jpeg")
