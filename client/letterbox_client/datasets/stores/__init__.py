"""Asking object stores and web servers for files, through fsspec."""

import functools
import os
import threading

import fsspec

from letterbox_client.datasets.remote import RemoteFile, StorageError, redacted
from letterbox_client.datasets.stores.s3 import S3
from letterbox_client.datasets.stores.store import Store, cause_of
from letterbox_client.datasets.stores.web import Web

_KINDS = {"http": Web, "https": Web, "s3": S3, "s3a": S3}
_locks: dict[int, threading.Lock] = {}  # by process, since a fork copies a lock that is held


@functools.lru_cache(maxsize=64)
def _store(scheme: str, rest: str, process: int) -> Store:
    """Connect to a store. A connection does not survive a fork, so each `process` has its own."""
    url = f"{scheme}://{rest}"
    try:
        # The instance is ours alone, because we change its caching and its retries.
        system, _ = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    except ImportError as error:
        what = " ".join(str(error).split())
        raise ValueError(f"{scheme}:// needs a package that is missing. {what}") from None
    except Exception as error:
        raise StorageError(f"cannot use {redacted(url)}: {cause_of(error)}") from None
    return _KINDS.get(scheme, Store)(system)


def store_of(file: RemoteFile) -> Store:
    """Return the store that holds a file. Raises ValueError if its package is missing."""
    scheme, _, rest = file.address.partition("://")
    is_chained, process = file.tail.startswith("::"), os.getpid()
    with _locks.setdefault(process, threading.Lock()):
        return _store(scheme.lower(), file.tail if is_chained else rest.partition("/")[0], process)
