"""The files that a command's inputs stand for, and one part of them."""

import itertools
import os
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from letterbox_client.datasets import remote_inputs
from letterbox_client.datasets.listings import Listings
from letterbox_client.datasets.local_inputs import LocalInputs
from letterbox_client.datasets.location import Location
from letterbox_client.datasets.parts import WHOLE, Part
from letterbox_client.datasets.record import Record
from letterbox_client.datasets.remote import URL, RemoteFile, redacted

_MOST_SUFFIXES = 100

Input = str | os.PathLike[str]


class Files:
    """The images and shards among the inputs, in order. Several iterations can run at once.

    Raises ValueError for an input that matches nothing, or if they have no images at all. That and
    every iteration can raise StorageError.

    Attributes:
        has_remote: whether any of them is a URL.
        of_records: which records of each of its files this part takes.
    """

    def __init__(
        self, inputs: Iterable[Input], excluded: Collection[Path] = (), part: Part = WHOLE
    ) -> None:
        self._inputs: list[str] = []
        self._remote = {}
        for text in (os.fspath(given) for given in inputs):
            if URL.match(text) and not os.path.lexists(text):
                if text.startswith("file://"):
                    text = text.removeprefix("file://")
                else:
                    self._remote[text] = remote_inputs.expand(text)
            self._inputs.append(text)
        self.has_remote = bool(self._remote)
        self._listings, self._skipped = Listings(), Counter[str]()
        self._local = LocalInputs(excluded, self._listings)
        count = sum(1 for _ in itertools.islice(self._all(), part.count))
        self._listings.is_keeping = False  # Memory must not grow with the folders that follow.
        for text in self._inputs:  # now, and not hours into a run
            if text not in self._remote:
                deque(self._local.expand(text), maxlen=0)
        if not count:
            names = ", ".join(repr(redacted(text)) for text in self._inputs)
            raise ValueError(f"found no images in {names or 'no inputs'}")
        self._of_files, self.of_records = part.among(count)

    @property
    def skipped(self) -> Counter[str]:
        """The other files that the furthest iteration met in all parts, counted by suffix."""
        return Counter(dict(self._skipped))

    def __iter__(self) -> Iterator[Location]:
        return itertools.islice(self._all(), self._of_files.number, None, self._of_files.count)

    def read(self, file: Location, key: str | None, max_bytes: int) -> Iterator[Record]:
        """Return this part's records of one of its files."""
        return self.of_records.read(file, key, max_bytes)

    def _all(self) -> Iterator[Location]:
        skipped = Counter[str]()
        for text in self._inputs:
            if remote := self._remote.get(text):
                found = remote_inputs.found(remote, self._listings)
            else:
                found = self._local.found(text)
            for each in found:
                if isinstance(each, str):
                    skipped[each if each in skipped or len(skipped) < _MOST_SUFFIXES else ""] += 1
                    if self._skipped is not skipped and skipped.total() >= self._skipped.total():
                        self._skipped = skipped
                else:
                    # A URL can be given twice, and only their identity tells the two apart.
                    yield replace(each) if isinstance(each, RemoteFile) else each
