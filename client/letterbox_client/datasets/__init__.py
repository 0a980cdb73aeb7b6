"""Images from folders, globs, RecordIO, TFRecord and WebDataset, read as a stream."""

import functools
from collections.abc import Iterator

from letterbox_client.datasets.ahead import read_ahead
from letterbox_client.datasets.files import Files, Input
from letterbox_client.datasets.location import Location, Stamp, stamp_of
from letterbox_client.datasets.parts import WHOLE, Part
from letterbox_client.datasets.record import Record
from letterbox_client.datasets.remote import RemoteFile, StorageError
from letterbox_client.datasets.shards import records_in
from triton_letterbox.core.settings import Settings

__all__ = [
    "WHOLE",
    "Files",
    "Location",
    "Part",
    "Record",
    "RemoteFile",
    "Stamp",
    "StorageError",
    "read_ahead",
    "read_records",
    "records_in",
    "stamp_of",
]


def read_records(
    *inputs: Input, key: str | None = None, max_bytes: int = Settings.max_bytes
) -> Iterator[Record]:
    """Yield a `Record` for every image in these files, shards, folders and patterns, in order.

    What cannot be read is a record with an `error`, and reading goes on behind it. `key` is the
    feature of a TFRecord, or the extension in a WebDataset, that holds the image.

    An input may be a URL, such as `s3://bucket/prefix`. Raises ValueError at once if one matches
    nothing, and OSError whenever the network or a store fails for good.
    """
    files, read = Files(inputs), functools.partial(records_in, key=key, max_bytes=max_bytes)
    # Local files are read without threads, so that reading can go on after a fork.
    if files.has_remote:
        return read_ahead(files, read)
    return (record for file in files for record in read(file))
