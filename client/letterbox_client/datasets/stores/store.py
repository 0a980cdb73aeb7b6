"""Any of fsspec's file systems, and the retrying of its calls."""

import errno
import itertools
import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from fsspec.asyn import sync

from letterbox_client.datasets.record import printable
from letterbox_client.datasets.remote import Refused, RemoteFile, StorageError, redacted

log = logging.getLogger(__name__)

Result = TypeVar("Result")

STALL_S = 30.0
# A store that has never answered is more likely a mistake in the URL than an outage.
_PATIENCE_AT_FIRST_S, _PATIENCE_S = 4.0, 60.0
_FIRST_WAIT_S, _LONGEST_WAIT_S = 0.1, 8.0
_ATTEMPTS_IN_SILENCE = 6  # which take about two seconds
_BLOCK = 8 << 20
_VERSIONS = ("generation", "ETag", "etag", "blob_id", "CRC", "mtime", "modify", "created")
_OF_CREDENTIALS = re.compile("Credential|Authentication|Refresh|Profile|Token")


class Body(NamedTuple):
    """A store's answer to a request for a file, from byte `start` on. `size` is the whole's."""

    start: int
    size: int | None
    version: str | None
    read: Callable[[], bytes]
    close: Callable[[], object] = lambda: None


class Status(Exception):
    """A web server's answer that is not the file."""

    def __init__(self, code: int, reason: str | None) -> None:
        super().__init__(f"HTTP status {code} {reason or ''}".strip())
        self.code = code


def changed(file: RemoteFile) -> StorageError:
    """Return the error for a file of which two versions were met."""
    return StorageError(f"cannot read {file}: it changed while it was being read")


def cause_of(error: BaseException) -> str:
    """Return what went wrong, on one line and without secrets."""
    silent = "it timed out" if "Timeout" in type(error).__name__ else type(error).__name__
    return redacted(" ".join(str(error).split())) or silent


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error of ours, of gcsfs or of botocore, if there is one."""
    while error:
        # aiohttp's errors have a `code` too, which is 400 for a response that was cut.
        if isinstance(error, Status) or type(error).__name__ == "HttpError":
            return getattr(error, "code", None)
        if isinstance(response := getattr(error, "response", None), dict):
            is_timeout = response.get("Error", {}).get("Code") == "RequestTimeout"
            return 408 if is_timeout else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        error = error.__cause__
    return None


def _lasting(file: RemoteFile, error: Exception) -> OSError | None:
    """Return what to raise for an error that trying again cannot cure, and None for any other."""
    status, message = _status(error), f"cannot read {file}: {cause_of(error)}"
    if isinstance(error, FileNotFoundError):
        if error.filename or "NoSuchBucket" in str(error.__cause__):  # as for a file of credentials
            return StorageError(message)
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if status in (408, 429) or (status and status >= 500):
        return None
    if status in (401, 403) or str(error).startswith("Forbidden"):  # as gcsfs has it
        return Refused(message)
    is_mistake = isinstance(error, ValueError | TypeError | ImportError | PermissionError)
    if status or is_mistake or _OF_CREDENTIALS.search(type(error).__name__):
        return StorageError(message)
    return None


class Store:
    """A file system that is read in blocks. Its subclasses stream a file in one request."""

    def __init__(self, system: Any) -> None:
        self._system, self._lock = system, threading.Lock()
        self._has_answered = False
        if system.async_impl:
            system.dircache.use_listings_cache = False

    def retrying(
        self, file: RemoteFile, call: Callable[..., Result], *arguments: Any, is_known: bool = False
    ) -> Result:
        """Return `call(*arguments)`, trying again with growing waits after a passing error.

        `is_known` says that `file` was found before, if only by another process. Raises
        FileNotFoundError if the store says so, and StorageError for any other lasting error.
        """
        attempts, wait_s, first_failure = itertools.count(1), _FIRST_WAIT_S, None
        while True:
            try:
                result = call(*arguments)
            except StorageError:
                raise
            except Exception as error:  # Each file system raises classes of its own.
                # The original is not chained, since it can hold the URL with its secrets.
                if lasting := _lasting(file, error):
                    raise lasting from None
                self._has_answered |= is_known or _status(error) is not None
                first_failure = first_failure or time.monotonic()
                patience_s = _PATIENCE_S if self._has_answered else _PATIENCE_AT_FIRST_S
                if (count := next(attempts)) > 1 and time.monotonic() > first_failure + patience_s:
                    what = f"cannot read {file}, after {count} attempts: {cause_of(error)}"
                    raise StorageError(what) from None
                if count == _ATTEMPTS_IN_SILENCE and self._has_answered:
                    log.warning("%s", printable(f"trying {file} again: {cause_of(error)}"))
            else:
                self._has_answered = True
                return result
            time.sleep(wait_s * random.uniform(0.5, 1))  # Jobs must not all come back at once.
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)

    def _wait(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Run a coroutine function in fsspec's event loop, and give up if it stalls."""
        return sync(self._system.loop, call, *arguments, **{"timeout": STALL_S, **options})

    def _path(self, file: RemoteFile) -> str:
        """Return the file system's own name for a file, which omits a wrapper such as a cache."""
        return str(self._system._strip_protocol(re.sub(r"^(\w+::)+", "", file.address)))

    def _call(self, method: str, file: RemoteFile, stalls: int = 1, **options: Any) -> Any:
        """Call a method of the file system, which may take as long as so many `stalls`."""
        system, path = self._system, self._path(file)
        if system.async_impl:
            coroutine = getattr(system, f"_{method}")
            return self._wait(coroutine, path, timeout=stalls * STALL_S, **options)
        with self._lock:  # Some have one connection, as FTP does.
            system.invalidate_cache()
            return getattr(system, method)(path, **options)

    def _from_facts(self, address: str, tail: str, facts: dict[str, Any]) -> RemoteFile:
        if facts["type"] == "directory":
            return RemoteFile(address.removesuffix("/") + "/", tail)
        version = next((str(facts[key]).strip('"') for key in _VERSIONS if facts.get(key)), None)
        return RemoteFile(address.removesuffix("/"), tail, facts.get("size"), version)

    def describe(self, file: RemoteFile) -> RemoteFile:
        """Return a file with its size and version, or a folder. It is asked for only once."""
        return self._from_facts(file.address, file.tail, self._call("info", file))

    def children(self, folder: RemoteFile) -> Iterator[RemoteFile]:
        """Yield what a folder holds, with retries."""
        own = self._path(folder).strip("/")
        for facts in self.retrying(folder, lambda: self._call("ls", folder, 60, detail=True)):
            if (path := facts["name"].strip("/")) != own:
                yield self._from_facts(folder.address + path.rpartition("/")[2], folder.tail, facts)

    def open(self, file: RemoteFile, start: int) -> Body:
        """Ask once for a file from byte `start` on. The answer can start at 0 instead."""
        if file.size and file.size <= _BLOCK:  # What comes in one request is of one version.
            data = self._call("cat_file", file, 4, start=0, end=file.size + 1)
            if len(data) == file.size:
                return Body(0, file.size, file.version, iter([data, b""]).__next__)
        found = self.describe(file)
        if found.size is None:
            raise StorageError(f"cannot read {file}: its store tells no size for it")
        size, starts = found.size, itertools.count(start, _BLOCK)

        def read() -> bytes:
            end = min((at := next(starts)) + _BLOCK, size)
            data: bytes = self._call("cat_file", file, 4, start=at, end=end)
            if ((now := self.describe(file)).size, now.version) != (size, found.version):
                raise changed(file)
            if len(data) != end - at:
                raise ConnectionError(f"{len(data):,} bytes came in place of {end - at:,}")
            return data

        return Body(start, size, found.version, read)

    def _streamed(
        self, start: int, size: int | None, version: str | None, read: Any, close: Any
    ) -> Body:
        """Return the body of a response whose `read` and `close` belong in the event loop."""
        in_loop = self._system.loop.call_soon_threadsafe
        return Body(start, size, version, lambda: self._wait(read, 1 << 20), lambda: in_loop(close))


def start_and_size(content_range: str | None, length: int | None) -> tuple[int, int | None]:
    """Return the byte at which a response starts, and the size of the whole file."""
    if found := re.match(r"bytes (\d+)-\d+/(\d+)?", content_range or ""):
        return int(found[1]), int(found[2]) if found[2] else None
    return 0, length
