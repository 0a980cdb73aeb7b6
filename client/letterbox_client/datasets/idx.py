"""Reading the .idx file beside a RecordIO shard, which has a key and an offset on each line."""

import io
import logging
from collections import deque
from collections.abc import Iterator
from functools import partial

from letterbox_client.datasets.location import Location
from letterbox_client.datasets.remote import Refused, StorageError

log = logging.getLogger(__name__)

_LONGEST_LINE = 4096


def _entries(path: Location) -> Iterator[tuple[str, int]]:
    """Yield each key and byte offset.

    Raises ValueError at a line that is not an entry, or whose offset goes backwards.
    """
    with io.TextIOWrapper(path.open("rb"), "utf-8-sig", "surrogateescape") as file:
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
    """The entries of a shard's .idx, consumed in step with the shard.

    It has no entries if the .idx is missing, malformed or out of order.
    """

    def __init__(self, shard: Location) -> None:
        path = shard.with_suffix(".idx")
        self._entries: Iterator[tuple[str, int]] = iter(())
        try:
            if path.is_file():
                deque(_entries(path), maxlen=0)  # all of it is checked before any is used
                self._entries = _entries(path)
        except (OSError, ValueError) as error:
            # A URL that is signed for the shard does not open its .idx.
            if isinstance(error, StorageError) and not isinstance(error, Refused):
                raise
            log.warning("%r is not used: %s", str(path), error)
        self._next = next(self._entries, None)

    def before(self, end: float) -> Iterator[tuple[str, int]]:
        """Consume and yield the (key, offset) entries that start before byte `end`."""
        while (entry := self._next) and entry[1] < end:
            self._next = next(self._entries, None)
            yield entry

    def key_at(self, offset: int) -> str | None:
        """Consume the next entry and return its key, or None if it starts after `offset`."""
        return next(self.before(offset + 1), (None,))[0]

    def rest(self) -> tuple[int, str, int] | None:
        """Return how many entries are left, with the first one's key and offset, or None."""
        return self._next and (1 + sum(1 for _ in self._entries), *self._next)
