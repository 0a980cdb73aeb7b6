"""An instance's region of /dev/shm, through which its requests and responses pass.

Triton enlarges a region whenever something does not fit, and never shrinks it.
"""

import contextlib
import functools
import os
from pathlib import Path

import psutil

from triton_letterbox.core.settings import MB

FOLDER = Path("/dev/shm")
SPARE_BYTES = 2 * MB  # of a region, for Triton's own messages and its steps of growth
CANNOT_GROW = "Failed to increase the shared memory pool"  # how Triton's error begins


def unlink_own_region() -> None:
    """Remove the name of this instance's shared memory region from /dev/shm.

    Triton would remove it only in an orderly exit. The server and this process both have the region
    open by now, and neither looks for its name again.
    """
    with contextlib.suppress(OSError, IndexError):
        # The arguments of Triton's stub are the model's file, the region's name, and more.
        name = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[2].lstrip("/")
        region = FOLDER / name
        if f" {region}\n" in Path("/proc/self/maps").read_text(errors="replace"):
            region.unlink()


@functools.cache
def _neighbours() -> int:
    """Count the instances of the server's Python models, which have all loaded by now."""
    return len(psutil.Process(os.getppid()).children())


def has_room_for(size: int) -> bool:
    """Return whether this region can grow by `size` bytes, even if all the others do so too."""
    folder = os.statvfs(FOLDER)
    is_unlimited = not folder.f_blocks
    free = folder.f_bavail * folder.f_frsize
    return is_unlimited or free >= _neighbours() * (size + SPARE_BYTES)
