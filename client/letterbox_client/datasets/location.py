"""Where a file is, and how to tell that it has changed."""

import os
import stat
from pathlib import Path
from typing import NamedTuple

from letterbox_client.datasets.remote import RemoteFile

Location = Path | RemoteFile


class Stamp(NamedTuple):
    """A file's size in bytes, and its modification time or its store's name for its version."""

    size: int
    version: str


def stamp_from(status: os.stat_result) -> Stamp | None:
    """Return the stamp of a local file, or None if it is a pipe or the like."""
    return Stamp(status.st_size, str(status.st_mtime_ns)) if stat.S_ISREG(status.st_mode) else None


def stamp_of(file: Location) -> Stamp | None:
    """Return the stamp that a file's records would have now, without reading it.

    It is None for a pipe, an unreadable file, or one whose server tells no version.
    """
    try:
        return stamp_from(file.stat()) if os.access(file, os.R_OK) else None
    except OSError:
        return None


def size_of(file: Location) -> int:
    """Return a file's size in bytes, or 0 if it is not known."""
    return stamp.size if (stamp := stamp_of(file)) else 0
