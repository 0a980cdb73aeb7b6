"""Keeping an instance's file in /dev/shm from outliving a server that is killed."""

import contextlib
import os
from pathlib import Path


def unlink_own_region() -> None:
    """Remove the name of this instance's shared memory region from /dev/shm.

    Triton would remove it only in an orderly exit. The server and this process both have the region
    open by now, and neither looks for its name again.
    """
    with contextlib.suppress(OSError, IndexError):
        # The arguments of Triton's stub are the model's file, the region's name, and more.
        name = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[2].lstrip("/")
        region = Path("/dev/shm", name)
        if f" {region}\n" in Path("/proc/self/maps").read_text(errors="replace"):
            region.unlink()
