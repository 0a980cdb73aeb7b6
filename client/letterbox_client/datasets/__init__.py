"""Images from folders, globs, RecordIO, TFRecord and WebDataset, read as a stream."""

from collections.abc import Iterator

from letterbox_client.datasets.files import Files, Input
from letterbox_client.datasets.record import Record
from letterbox_client.datasets.shards import records_in
from triton_letterbox.core.settings import Settings

__all__ = ["Files", "Record", "read_records", "records_in"]


def read_records(
    *inputs: Input, key: str | None = None, max_bytes: int = Settings.max_bytes
) -> Iterator[Record]:
    """Yield a `Record` for every image in these files, shards, folders and patterns, in order.

    What cannot be read is a record with an `error`, and reading goes on behind it. `key` is the
    feature of a TFRecord, or the extension in a WebDataset, that holds the image.

    Raises ValueError at once if an input matches nothing.
    """
    files = Files(inputs)
    return (record for path in files for record in records_in(path, key, max_bytes))
