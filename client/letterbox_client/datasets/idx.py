"""The .idx beside a RecordIO file: a key and an offset on each line."""

import logging
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path

log = logging.getLogger(__name__)

_LONGEST_LINE = 4096


def _entries(path: Path) -> Iterator[tuple[str, int]]:
    """Raises ValueError at a line that is no entry, or that goes back in the shard."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        last = -1
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), start=1):
            if not (words := line.strip().rsplit(None, 1)):
                continue
            if len(words) != 2 or not words[1].isdecimal():
                raise ValueError(f"line {number} is not a key and an offset")
            if int(words[1]) < last:
                raise ValueError(f"line {number} is not in the order of the records")
            if int(words[1]) > last:
                yield words[0], (last := int(words[1]))


class IdxReader:
    """Read in step with the shard. It is empty if there is no .idx that can be used so."""

    def __init__(self, shard: Path) -> None:
        path = shard.with_suffix(".idx")
        self._entries: Iterator[tuple[str, int]] = iter(())
        try:
            if path.is_file():
                deque(_entries(path), maxlen=0)  # all of it is checked before any is used
                self._entries = _entries(path)
        except (OSError, ValueError) as error:
            log.warning("%r is not used: %s", str(path), error)
        self._next = next(self._entries, None)

    def before(self, end: float) -> Iterator[tuple[str, int]]:
        while (entry := self._next) and entry[1] < end:
            self._next = next(self._entries, None)
            yield entry

    def key_at(self, offset: int) -> str | None:
        return next(self.before(offset + 1), (None,))[0]

    def rest(self) -> tuple[int, str, int] | None:
        """How many entries are left, and the first of them."""
        return self._next and (1 + sum(1 for _ in self._entries), *self._next)
