"""A `Letterbox` from any checkout, in a process of its own.

This module imports the package only when it is called, and uses only its public names.
"""

import functools
import hashlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.timing import steps_per_second

_open: dict[str, Any] = {}


def import_paths(checkout: Path) -> list[str]:
    return [str(checkout.resolve() / folder) for folder in ("src", "client")]


def _use(checkout: Path) -> None:
    assert "triton_letterbox" not in sys.modules
    sys.path[:0] = import_paths(checkout)


def new_process(checkout: Path) -> ProcessPoolExecutor:
    """Return a process in which the functions below run that checkout's code."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use, (checkout,))


def _free_gpu_bytes() -> int:
    import cupy

    return int(cupy.cuda.runtime.memGetInfo()[0])


def load(files: list[bytes], callers: int, on_gpu: bool) -> tuple[str, float]:
    """Open a `Letterbox` for this batch, and warm it up.

    Returns a digest of its results, and the MB of GPU memory that it has then taken.
    """
    from triton_letterbox import Letterbox

    if on_gpu and not _open:  # so that the context and the kernels are not counted
        with Letterbox(device="cuda") as first:
            first(files[:1])
    if _open:
        _open["letterbox"].close()
    if on_gpu:
        sys.modules["cupy"].get_default_memory_pool().free_all_blocks()
    free = _free_gpu_bytes() if on_gpu else 0
    letterbox = Letterbox(device="cuda" if on_gpu else "cpu")
    _open.update(letterbox=letterbox, files=files, callers=callers)
    rate(0.1)
    batch = letterbox(files)
    digest = hashlib.sha256(batch.images.get() if on_gpu else batch.images)
    for array in batch.shift, batch.scale, batch.source_size:
        digest.update(array.tobytes())
    return digest.hexdigest(), (free - _free_gpu_bytes()) / 1e6 if on_gpu else 0


def rate(window_s: float) -> float:
    """Return the images per second of the `Letterbox` that `load` opened."""
    step = functools.partial(_open["letterbox"], _open["files"])
    return len(_open["files"]) * steps_per_second(step, _open["callers"], [window_s], window_s / 5)
