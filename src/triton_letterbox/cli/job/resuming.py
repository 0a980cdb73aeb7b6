"""Finding where an earlier run stopped, and making sure that this one is the same job."""

import itertools
import json
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from letterbox_client.datasets import Location, Record, RemoteFile, read_ahead, stamp_of
from letterbox_client.datasets.ahead import Read
from letterbox_client.datasets.record import IMAGE_SUFFIX
from triton_letterbox.cli.job import ledger
from triton_letterbox.cli.job.ledger import ENTRY, Entry, Finished, checksum

log = logging.getLogger(__name__)


class Differs(Exception):
    """The folder is not that of this job. The message says how."""


class _FileDone(NamedTuple):
    """The finished records of one input file.

    Attributes:
        first_line: the first one's.
        contents: a checksum of all of theirs.
        is_unreadable: whether the file ended with a failure to read it, which need not recur.
        finished: how far the job is behind them.
    """

    first_line: bytes
    stamp: int
    records: int
    contents: int
    is_unreadable: bool
    finished: Finished

    @property
    def name(self) -> str:
        return str(json.loads(self.first_line)["input"])


class Rest(NamedTuple):
    """What is `finished` of a job, the records left in its last file, and the `files` behind it."""

    finished: Finished
    files: Iterable[Location]
    begun: Iterator[Record] = iter(())


def stored_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the manifest of the job that has finished lines in `folder`, or None if it has none.

    The manifest is empty if the lines have none that can be read.
    """
    lines = folder / ledger.LINES
    if not lines.is_file():
        return None
    with lines.open("rb") as file:
        if not file.readline().endswith(b"\n"):
            return None
    try:
        return dict(json.loads((folder / ledger.MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _require_the_same(stored: Mapping[str, Any], manifest: Mapping[str, Any]) -> None:
    if not stored:
        raise Differs(f"it has no {ledger.MANIFEST} to tell its settings and weights")
    if stored.get("format") != ledger.FORMAT:
        raise Differs("a later version wrote it")
    then, now = stored["facts"], manifest["facts"]
    # A fact that only one side has follows from another, such as the kind of model, that both have.
    names = [name for name in now if then.get(name, now[name]) != now[name]]
    changes = [f"{name}: {then[name]} then, {now[name]} now" for name in names]
    pairs = enumerate(itertools.zip_longest(stored["inputs"], manifest["inputs"]), start=1)
    for number, pair in pairs:
        if pair[0] != pair[1]:
            old, new = ("none" if each is None else repr(each) for each in pair)
            changes.insert(0, f"input {number}: {old} then, {new} now")
            break
    if changes:
        raise Differs("; ".join(changes))


def _finished_lines(folder: Path) -> Iterator[tuple[bytes, Entry]]:
    """Yield each finished line with its entry. Raises Differs if someone has changed one."""
    if not (folder / ledger.JOURNAL).exists():
        raise Differs(f"it has lost {ledger.JOURNAL}")
    with (folder / ledger.LINES).open("rb") as lines, (folder / ledger.JOURNAL).open("rb") as file:
        for number, line in enumerate(lines, start=1):
            packed = file.read(ENTRY.size)
            # A kill can cut the last line. A machine that lost power can also leave either file
            # short, or with zeros in place of what was not on the disk yet.
            if not line.endswith(b"\n") or len(packed) < ENTRY.size or not any(packed):
                return
            entry = Entry._make(ENTRY.unpack(packed))
            if entry.line != checksum(line):
                if b"\0" in line:
                    return
                raise Differs(f"line {number:,} of {ledger.LINES} is not as it was written")
            yield line, entry


def _joined(contents: int, content: int) -> int:
    return checksum(content.to_bytes(4, "little"), contents)


def _files_done(folder: Path) -> Iterator[_FileDone]:
    """Yield each input file that has finished records, in order."""
    done, records, bad, line_bytes = None, 0, 0, 0
    for line, entry in _finished_lines(folder):
        if done and entry.starts_file:
            yield done
            done = None
        first_line, stamp, count, contents = done[:4] if done else (line, entry.stamp, 0, 0)
        records, bad, line_bytes = records + 1, bad + entry.is_bad, line_bytes + len(line)
        contents, finished = _joined(contents, entry.content), Finished(records, bad, line_bytes)
        done = _FileDone(first_line, stamp, count + 1, contents, entry.is_unreadable, finished)
    if done:
        yield done


def _next_file(files: Iterator[Location], done: _FileDone) -> Location:
    """Return the next of `files`. Raises Differs unless it is the one that was `done`."""
    file = next(files, None)
    if file is None or not done.first_line.startswith(b'{"input": %b,' % _quoted(file)):
        now = "the inputs now end before it" if file is None else f"{str(file)!r} is in its place"
        number = done.finished.records - done.records + 1
        raise Differs(f"line {number:,} is of {done.name!r}, and {now}")
    return file


def _quoted(file: Location) -> bytes:
    return json.dumps(str(file)).encode()


def _require_unchanged(records: Iterable[Record], done: _FileDone) -> None:
    count = contents = 0
    for record in records:
        count, contents = count + 1, _joined(contents, ledger.content_of(record))
    if (count, contents) != (done.records, done.contents):
        raise Differs(f"{done.name!r} has changed")


def _has_its_stamp(file: Location, done: _FileDone) -> bool:
    # A web folder lists no versions. Many threads read its images sooner than one asks for those.
    if isinstance(file, RemoteFile) and not file.version and IMAGE_SUFFIX.search(file.name):
        return False
    return bool(done.stamp) and done.stamp == ledger.of_stamp(stamp_of(file))


class _Unreadable:
    """The files that the earlier run could not read, and that are there now."""

    def __init__(self) -> None:
        self._count, self._first = 0, ("", 0)

    def add(self, file: Location, done: _FileDone) -> None:
        if stamp_of(file):
            self._first = self._first if self._count else (done.name, done.finished.records)
            self._count += 1

    def warn(self) -> None:
        if self._count:
            log.warning(
                "%s of the files that were unreadable are there now, and keep their errors. The "
                "first is %r: delete line %d of %s and all after it to do them again",
                f"{self._count:,}",
                *self._first,
                ledger.LINES,
            )


def _pass_finished_files(
    folder: Path, files: Iterator[Location], read: Read, unreadable: _Unreadable
) -> _FileDone | None:
    """Take from `files` those that are wholly finished, and return the one that comes next.

    A file is read only if its size or version has changed, as it does when a data set is copied.
    """
    in_doubt: deque[_FileDone] = deque()
    last: _FileDone | None = None

    def files_in_doubt() -> Iterator[Location]:
        nonlocal last
        for done in _files_done(folder):
            if last:
                file = _next_file(files, last)
                if last.is_unreadable:
                    unreadable.add(file, last)
                elif not _has_its_stamp(file, last):
                    in_doubt.append(last)
                    yield file
            last = done

    with closing(read_ahead(files_in_doubt(), read)) as records:
        # A file has a record at least, and is alive while its records are, so its id is its own.
        for _, of_one_file in itertools.groupby(records, lambda each: (id(each.file), each.file)):
            _require_unchanged(of_one_file, in_doubt.popleft())
    return last


def rest_of(
    folder: Path, manifest: Mapping[str, Any], files: Iterable[Location], read: Read
) -> Rest:
    """Return what remains of the job in `folder`, without changing anything there.

    Raises ValueError, with what differs, if that job had another `manifest` or other `files`.
    """
    if (stored := stored_manifest(folder)) is None:
        return Rest(Finished(), files)
    try:
        _require_the_same(stored, manifest)
        remaining, unreadable = iter(files), _Unreadable()
        if not (last := _pass_finished_files(folder, remaining, read, unreadable)):
            return Rest(Finished(), remaining)
        begun = _next_file(remaining, last)
        records = iter(()) if last.is_unreadable else read(begun)
        if last.is_unreadable:
            unreadable.add(begun, last)
        else:
            _require_unchanged(itertools.islice(records, last.records), last)
    except Differs as difference:
        raise ValueError(
            f"{str(folder)!r} cannot be resumed by this job ({difference}): put that back as it "
            "was, give another --out, or leave out --resume to start again"
        ) from None
    unreadable.warn()
    return Rest(last.finished._replace(file=begun), remaining, records)
