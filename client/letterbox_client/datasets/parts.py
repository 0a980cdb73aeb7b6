"""Dividing a data set among the jobs of an array."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from letterbox_client.datasets.location import Location
from letterbox_client.datasets.record import Record
from letterbox_client.datasets.remote import StorageError
from letterbox_client.datasets.shards import records_in


class Part(NamedTuple):
    """Part `number` of `count`, from 0."""

    number: int
    count: int  # type: ignore[assignment]  # It hides the method of a tuple.

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def among(self, files: int) -> tuple["Part", "Part"]:
        """Return which of so many files this part reads, and which of each one's records."""
        if files >= self.count:
            return self, WHOLE
        turn, file = divmod(self.number, files)
        return Part(file, files), Part(turn, len(range(file, self.count, files)))

    def read(self, file: Location, key: str | None, max_bytes: int) -> Iterator[Record]:
        """Yield this part of one file's records.

        Raises StorageError if a store fails, or if a local file's whole folder has gone.
        """
        for turn, record in enumerate(records_in(file, key, max_bytes)):
            # The other parts may be able to read the file, so each reports its own failure.
            if record.error and record.error.code == "unreadable":
                if isinstance(file, Path) and not os.path.lexists(file.parent):
                    raise StorageError(f"the folder {str(file.parent)!r} is no longer there")
                yield record
            elif turn % self.count == self.number:
                yield record


WHOLE = Part(0, 1)
