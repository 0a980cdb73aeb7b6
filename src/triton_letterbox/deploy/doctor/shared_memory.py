"""Checks of /dev/shm, through which Triton hands every batch to a Python model."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from triton_letterbox.core.settings import MB
from triton_letterbox.deploy import processes
from triton_letterbox.deploy.doctor.finding import Finding, fail, ok, warn
from triton_letterbox.deploy.server import REGION_PREFIX
from triton_letterbox.triton.regions import FOLDER

_LEAST_BYTES = 512 * MB  # at the defaults, two instances' outputs and files of 3 MB
_REGIONS = (f"{REGION_PREFIX}*", "triton_letterbox_*")  # the first release's `serve` had the second


def _stale_regions() -> list[Path]:
    """Return Triton's files in /dev/shm that no visible server uses.

    A region that is in use is named in the command line of its instance.
    """
    regions = [path for pattern in _REGIONS for path in FOLDER.glob(pattern)]
    in_use = set()
    for server in processes.servers():
        with contextlib.suppress(psutil.Error):
            in_use |= {word.lstrip("/") for child in server.children() for word in child.cmdline()}
    return sorted(path for path in regions if path.name not in in_use)


def check() -> Iterator[Finding]:
    """Yield findings on the free space in /dev/shm, and on files that crashed servers left."""
    fix = "give Docker --shm-size=2g, or a pod a memory-backed /dev/shm; `plan` gives the size"
    try:
        free = shutil.disk_usage(FOLDER).free
    except OSError as error:
        yield fail(f"{FOLDER} cannot be used ({error.strerror})", fix)
        return
    fact = f"{FOLDER} has {free // MB:,} MB free"
    yield ok(fact) if free >= _LEAST_BYTES else fail(f"{fact}, too little for full batches", fix)
    if stale := _stale_regions():
        yield warn(
            f"{len(stale)} of Triton's files in {FOLDER} belong to no server that is seen from "
            f"here, such as {stale[0].name}",
            "if no other user or container has them, delete them: a crashed server left them",
        )
