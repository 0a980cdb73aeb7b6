"""Decoding damaged files under a sanitizer.

Each GPU decoder has a module that is run as `python -m MODULE emulated|real COUNT [SEED]`, and that
calls `decode_all`. Its tests start that module through the other two functions here.
"""

import collections
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support import ROOT, assert_row, emulation, on_host
from triton_letterbox import Letterbox
from triton_letterbox.gpu.workspace import TABLE_BYTES, Workspace

SANITIZED = ("-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
SETTINGS = {"device": "cuda", "dtype": "uint8", "width": 64, "height": 64, "max_pixels": 4_000_000}


def allocate_apart(workspace, sizes):
    """Each array in a new buffer without spare room, so that a sanitizer sees any step outside."""
    workspace.buffer.reserve(TABLE_BYTES)
    workspace.arrays = [workspace.buffer._cuda.Memory(size) for size in sizes]
    return [array.ptr for array in workspace.arrays]


def decode_all(kind, files, mates, reference, **settings):
    """Decode each file alone, and then between two good `mates`, which it must not change.

    The second mate is used only now and then, so it may be slow. `reference(file)` gives what
    `assert_row` compares a picture with.
    """
    outcomes = collections.Counter()
    with (
        emulation.gpu(kind, SANITIZED),
        mock.patch.object(Workspace, "allocate", allocate_apart),
        Letterbox(**SETTINGS, **settings) as letterbox,
    ):
        unharmed = on_host(letterbox(mates).images)
        for index, file in enumerate(files):
            batch = letterbox([file])
            (error,) = batch.errors
            outcomes[error.code if error else "picture"] += 1
            if not error:
                assert_row(batch, 0, reference(file))
            mate = int(index % 100 == 99)
            mixed = letterbox([mates[0], file, mates[mate]])
            assert str(mixed.errors[1]) == str(error)
            images = on_host(mixed.images)
            assert (images[::2] == unharmed[[0, mate]]).all()
            assert (images[1] == on_host(batch.images[0])).all()
    print(dict(outcomes))
    assert outcomes["picture"]
    assert outcomes["truncated"] + outcomes["corrupt"]


def under_address_sanitizer(module, count):
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not Path(libraries[0]).is_absolute():
        pytest.skip("needs GCC's libasan")
    sanitized = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", module, "emulated", str(count)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | sanitized, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-5000:]


def under_compute_sanitizer(module, tool, count):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
    command += [sys.executable, "-m", module, "real", str(count)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[:5000] + done.stderr[-2000:]
