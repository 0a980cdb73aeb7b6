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


def local_stamp(status: os.stat_result) -> Stamp | None:
    """Return the stamp of a local file, or None if it is a pipe or the like."""
    return Stamp(status.st_size, str(status.st_mtime_ns)) if stat.S_ISREG(status.st_mode) else None


def remote_stamp(size: int | None, version: str | None) -> Stamp | None:
    """Return the stamp of a remote file, or None if its store tells too little."""
    return None if size is None or version is None else Stamp(size, version)


def stamp_of(file: Location) -> Stamp | None:
    """Return the stamp that a file's records would have, without reading it.

    It is None for a pipe, an unreadable file, or one whose server tells no version. A store is not
    asked again about a file whose version it told when the file was found.
    """
    if isinstance(file, RemoteFile):
        found = file if file.version else file.found()
        return remote_stamp(found.size, found.version) if found else None
    try:
        return local_stamp(file.stat()) if os.access(file, os.R_OK) else None
    except OSError:
        return None


def size_of(file: Location) -> int:
    """Return a file's size in bytes, or 0 if it is not known."""
    if isinstance(file, RemoteFile) and file.size is not None:
        return file.size
    return stamp.size if (stamp := stamp_of(file)) else 0
