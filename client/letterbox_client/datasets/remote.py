"""The name of a file in an object store or on the web."""

from dataclasses import dataclass


class StorageError(OSError):
    """A lasting failure of the network or the store. It is never a record's error."""


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """A file or a folder at a URL."""

    url: str

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]
