"""The lines that a job has finished, and what it keeps beside them so that it can be resumed.

A record is finished once results.jsonl has its whole line. Its files and its entry in the journal
are written before that, so a process may be killed at any moment.
"""

import fcntl
import io
import json
import logging
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from letterbox_client.datasets import Record, Stamp
from triton_letterbox.cli import whole_files
from triton_letterbox.cli.job.model import Outcome

log = logging.getLogger(__name__)

LINES = "results.jsonl"
MANIFEST, JOURNAL = ".resume/job.json", ".resume/journal"
FORMAT = 1  # of those two


class Entry(NamedTuple):
    """What the journal keeps of one record. The numbers are checksums.

    Attributes:
        starts_file: whether it is the first record of an input file.
        is_unreadable: whether the system failed to read the file from here on.
    """

    line: int
    content: int
    stamp: int
    starts_file: bool
    is_bad: bool
    is_unreadable: bool


ENTRY = struct.Struct("<3I3?x")


def checksum(data: bytes, before: int = 0) -> int:
    """Return the CRC-32C of `data`, behind bytes whose own is `before`."""
    return int(google_crc32c.extend(before, data))


@dataclass(frozen=True, slots=True)
class CheckedRecord(Record):
    """A record whose `content_of` was found as it was read. Its `data` may be a memoryview."""

    content: int = 0


def content_of(record: Record) -> int:
    """Return a checksum of a record's bytes and of its place in its file."""
    if isinstance(record, CheckedRecord):
        return record.content
    place = record.index, record.offset, record.name, record.error and record.error.code
    return checksum(record.data, checksum(ascii(place).encode()))


def of_stamp(stamp: Stamp | None) -> int:
    """Return a checksum of a file's size and version, or 0 if it has none."""
    return checksum(ascii(tuple(stamp)).encode()) if stamp else 0


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder` for the block. Raises ValueError if one is in it.

    The lock is on the folder itself, and the kernel releases it however the process ends.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fix = "wait for it to end, or give another --out"
            raise ValueError(f"another run is writing to {str(folder)!r}: {fix}") from None
        except OSError as error:  # Some network file systems have no locks.
            log.warning("%r cannot be locked against other runs: %s", str(folder), error.strerror)
        yield
    finally:
        os.close(descriptor)


class Finished(NamedTuple):
    """How far a job has come.

    Attributes:
        line_bytes: the length of results.jsonl.
        file: the input that its last record came from, as `Files` gave it.
    """

    records: int = 0
    bad: int = 0
    line_bytes: int = 0
    file: object = None


def _append(file: io.FileIO, data: bytes) -> None:
    rest = memoryview(data)
    try:
        while rest:
            rest = rest[file.write(rest) :]
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file.name)) from None


class Ledger:
    """Adds to results.jsonl and its journal, behind what is `finished`."""

    def __init__(self, folder: Path, manifest: Mapping[str, Any], finished: Finished) -> None:
        self._folder, self._manifest, self.finished = folder, manifest, finished
        self._files: list[io.FileIO] = []

    def open(self) -> None:
        """Drop whatever lies behind the finished lines. For a new job, that is an earlier one's.

        Call this before the first file is written, and no sooner: a job that fails at its start
        then leaves the folder as it was.
        """
        if self._files:
            return
        lines, is_new = self._folder / LINES, not self.finished.records
        if is_new and lines.is_file() and lines.stat().st_size:
            log.warning("replacing %r from an earlier run", str(lines))
        (self._folder / JOURNAL).parent.mkdir(exist_ok=True)
        for name in LINES, JOURNAL:
            self._files.append((self._folder / name).open("ab", buffering=0))
        self._cut()
        if is_new:
            with whole_files.writing(self._folder / MANIFEST) as file:
                file.write(json.dumps({"format": FORMAT, **self._manifest}, indent=1).encode())

    def _cut(self) -> None:
        lengths = self.finished.line_bytes, self.finished.records * ENTRY.size
        for file, length in zip(self._files, lengths, strict=True):
            if os.fstat(file.fileno()).st_size > length:
                file.truncate(length)

    def add(self, outcomes: Sequence[Outcome], lines: Sequence[bytes]) -> None:
        """Finish these records, whose files are written. After an OSError, none is finished."""
        (records, bad, line_bytes, file), entries = self.finished, []
        for (record, error, _, _), line in zip(outcomes, lines, strict=True):
            checksums = checksum(line), content_of(record), of_stamp(record.stamp)
            is_unreadable = error is not None and error.code == "unreadable"
            entries.append(ENTRY.pack(*checksums, record.file is not file, error, is_unreadable))
            bad, file = bad + bool(error), record.file
        text = b"".join(lines)
        try:
            _append(self._files[1], b"".join(entries))
            _append(self._files[0], text)
        except OSError:
            with suppress(OSError):
                self._cut()
            raise
        self.finished = Finished(records + len(lines), bad, line_bytes + len(text), file)

    def close(self) -> None:
        for file in self._files:
            file.close()
