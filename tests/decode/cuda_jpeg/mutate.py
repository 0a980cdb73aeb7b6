"""Decodes damaged files, to be run under a sanitizer: mutate emulated|real COUNT [SEED]."""

import collections
import sys
from unittest import mock

from tests.decode.cuda_jpeg.files import drawn, encoded, mutations
from tests.support import assert_row, emulation, jpeg, on_host
from triton_letterbox import Letterbox
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace

SANITIZED = ("-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
SETTINGS = {"decoders": "cuda_jpeg", "width": 64, "height": 64, "max_pixels": 4_000_000}


def allocate_apart(workspace, sizes):
    """Each array in a new buffer without spare room, so that a sanitizer sees any step outside."""
    workspace.buffer.reserve(TABLE_BYTES)
    workspace.arrays = [workspace.buffer._cuda.Memory(size) for size in sizes]
    return [array.ptr for array in workspace.arrays]


def decode(files):
    with Letterbox(device="cuda", dtype="uint8", **SETTINGS) as letterbox:
        return letterbox(files)


def main(kind, count, seed=0):
    outcomes = collections.Counter()
    # Too flat to fall into step, so that recovery runs too.
    mates = [jpeg(50, 60), encoded(drawn("black", 2000, 2000), "444", optimise=True)]
    with emulation.gpu(kind, SANITIZED), mock.patch.object(Workspace, "allocate", allocate_apart):
        unharmed = on_host(decode(mates).images)
        for index, file in enumerate(mutations(count, seed)):
            batch = decode([file])
            (error,) = batch.errors
            outcomes[error.code if error else "picture"] += 1
            if not error:
                assert_row(batch, 0, file if file.endswith(b"\xff\xd9") else file + b"\xff\xd9")
            mate = int(index % 100 == 99)
            mixed = decode([mates[0], file, mates[mate]])
            assert str(mixed.errors[1]) == str(error)
            images = on_host(mixed.images)
            assert (images[::2] == unharmed[[0, mate]]).all()
            assert (images[1] == on_host(batch.images[0])).all()
    print(dict(outcomes))
    assert outcomes["picture"]
    assert outcomes["truncated"] + outcomes["corrupt"]


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
