"""A command's progress through its inputs, with the rate and the time left."""

import sys
import threading
import time
from contextlib import suppress
from typing import TextIO

from tqdm import tqdm

from letterbox_client.datasets import Files, Record
from letterbox_client.datasets.location import size_of
from letterbox_client.datasets.record import IMAGE_SUFFIX
from letterbox_client.datasets.shards import format_by_name

_LINE_EVERY_S, _BAR_EVERY_S = 10, 0.2
_LAST_WAIT_S = 0.5  # A short run can end before its files are counted.


class _Total:
    """The number of records. A thread counts images, and those in shards are estimated by size."""

    def __init__(self, files: Files) -> None:
        self._counted: tuple[int, int] | None = None  # image files, and bytes of shards
        self._is_closed = False
        self._first: Record | None = None  # These two are of the shard that is being read.
        self._last: Record | None = None
        self._records = self._bytes = 0
        self._thread = threading.Thread(target=self._count, args=[files], daemon=True)
        self._thread.start()

    def _count(self, files: Files) -> None:
        images = shard_bytes = 0
        with suppress(OSError, ValueError):  # The reader will meet the same failure, and report it.
            for file in files:
                if self._is_closed:
                    return
                if IMAGE_SUFFIX.search(file.name) or not format_by_name(file.name):
                    images += files.of_records.number == 0
                else:
                    shard_bytes += size_of(file)
            self._counted = images, shard_bytes

    def add(self, record: Record) -> None:
        """Take note of a record in a shard."""
        first, last = self._first, self._last
        if first is None or record.file is not first.file:
            # Offsets count bytes after decompression, so a whole shard is measured by its size.
            is_whole = first and first.stamp and (self._bytes or not first.index)
            self._bytes += last.stamp.size if is_whole and last and last.stamp else self._span()
            self._first = record
        self._last = record
        self._records += 1

    def _span(self) -> int:
        """Return the bytes that have been passed in the shard that is being read."""
        if not (self._first and self._last):
            return 0
        return max((self._last.offset or 0) - (self._first.offset or 0), 0) + len(self._last.data)

    def given(self, count: int) -> tuple[int | None, bool]:
        """Return the total, or None, and whether it is exact. `count` records have been seen."""
        if self._counted is None:
            return None, False
        images, shard_bytes = self._counted
        if not shard_bytes:  # A file can still turn out to be a shard, or Motion JPEG.
            return (images, True) if count <= images and not self._records else (None, False)
        if not (passed := self._bytes + self._span()):
            return None, False
        return max(images + shard_bytes * self._records // passed, count), False

    def close(self) -> None:
        self._thread.join(_LAST_WAIT_S)
        self._is_closed = True


class Progress:
    """Shows progress on stderr, as a bar on a terminal and otherwise as an occasional line.

    `done` is the number of records that an earlier run finished. They do not count in the rate.
    """

    def __init__(self, files: Files, done: int = 0) -> None:
        self._total, self._count, self._done = _Total(files), done, done
        self._start: float | None = None
        self._due = 0.0
        self._bar: tqdm | None = None

    def step(self, record: Record) -> None:
        """Count one more record. The first starts the clock."""
        self._count += 1
        if record.index is not None:
            self._total.add(record)
        if (now := time.monotonic()) >= self._due:
            is_first, is_bar = self._start is None, sys.stderr.isatty()
            self._start = self._start or now
            self._due = now + (_BAR_EVERY_S if is_bar else _LINE_EVERY_S)
            if is_bar or not is_first:
                self._show(now, is_last=False)

    def _show(self, now: float, is_last: bool) -> None:
        total, is_exact = self._total.given(self._count)
        if is_last and not is_exact:
            total = None
        elapsed = now - (self._start or now)
        of_total = f"/{'~' * (not is_exact)}{total}" if total else ""
        text = f"Images: {self._count}{of_total} in {elapsed:.0f} s"
        if elapsed and (timed := self._count - self._done - 1) > 0:
            rate = timed / elapsed
            text += f", {rate:,.{0 if rate >= 100 else 1}f}/s"
            if total and not is_last:
                text += f", {tqdm.format_interval((total - self._count) / rate)} left"
        if not sys.stderr.isatty():
            print(text, file=sys.stderr)
            return
        if self._bar is None:
            self._bar = tqdm(bar_format="{desc}", dynamic_ncols=True)
        self._bar.bar_format = "{desc}" + " |{bar}| {percentage:3.0f}%" * bool(total)
        self._bar.n, self._bar.total = self._count, total
        self._bar.set_description_str(text)

    def say(self, line: str, file: TextIO) -> None:
        """Print a line to `file` without breaking the bar."""
        tqdm.write(line, file)
        file.flush()

    def close(self) -> None:
        """Show the final count, unless there is nothing to count."""
        now = time.monotonic()
        self._total.close()
        if self._count:
            self._show(now, is_last=True)
        if self._bar is not None:
            self._bar.close()
