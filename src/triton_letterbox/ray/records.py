"""Our readers of folders and shards as a source of Ray Data."""

import contextlib
import dataclasses
import itertools
import socket
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
from numpy.typing import NDArray
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

from letterbox_client.datasets import Files, Location, Record, StorageError, read_ahead, records_in
from letterbox_client.datasets.files import Input
from letterbox_client.datasets.location import size_of
from letterbox_client.datasets.record import IMAGE_SUFFIX
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.ray.columns import ERROR, PLACE, as_utf8, error_column

_SCHEMA = pa.schema({**PLACE, "bytes": pa.large_binary(), "error": ERROR})
_BLOCK_BYTES = 32 * MB
_ROW_BYTES = 256  # This is counted for each row beside its data, which bounds their number.
_SAMPLED_FILES = 16


def _block(records: list[Record]) -> Any:
    columns = {
        "input": [as_utf8(str(each.file)) for each in records],
        "index": [each.index for each in records],
        "offset": [each.offset for each in records],
        "name": [each.name and as_utf8(each.name) for each in records],
        "bytes": [None if each.error else each.data for each in records],
        "error": error_column(each.error for each in records),
    }
    return pa.table(columns, _SCHEMA)


def _blocks(records: Iterable[Record]) -> Iterator[Any]:
    held: list[Record] = []
    size = 0
    for record in records:
        held.append(record)
        if (size := size + len(record.data) + _ROW_BYTES) >= _BLOCK_BYTES:
            yield _block(held)
            held, size = [], 0
    if held:
        yield _block(held)


class _Reader(NamedTuple):
    """How a task reads its files. Relative paths start at `folder`, where the driver was."""

    folder: Path
    key: str | None
    max_bytes: int

    def _records(self, file: Location) -> Iterator[Record]:
        found = self.folder / file if isinstance(file, Path) else file
        for record in records_in(found, self.key, self.max_bytes):
            # Otherwise a node without the driver's disk would report its whole share as bad images.
            if record.error and isinstance(found, Path) and not found.parent.is_dir():
                raise StorageError(
                    f"the node {socket.gethostname()} has no folder {str(found.parent)!r}: put "
                    "the inputs in an object store, or on a disk that every node has"
                )
            yield dataclasses.replace(record, file=file)

    def task(self, files: list[Location], size: int) -> Any:
        def read() -> Iterator[Any]:
            with contextlib.closing(read_ahead(files, self._records)) as records:
                yield from _blocks(records)

        metadata = BlockMetadata(num_rows=None, size_bytes=size, exec_stats=None, input_files=None)
        return ReadTask(read, metadata, _SCHEMA)


def _estimated_sizes(files: list[Location]) -> NDArray[np.int64]:
    """Give each image and each shard the mean size of a few of its kind, to spare a store calls."""
    is_image = np.array([bool(IMAGE_SUFFIX.search(file.name)) for file in files])
    sizes = np.full(len(files), _ROW_BYTES, np.int64)
    for kind in np.flatnonzero(is_image), np.flatnonzero(~is_image):
        if sample := kind[:: len(kind) // _SAMPLED_FILES + 1].tolist():
            sizes[kind] += int(statistics.mean(size_of(files[n]) for n in sample))
    return sizes


class RecordsDatasource(Datasource):  # type: ignore[misc]
    """Some files, which are divided into tasks of about equal size. A shard is never divided."""

    def __init__(self, files: list[Location], reader: _Reader) -> None:
        super().__init__()
        self._files, self._reader, self._sizes = files, reader, _estimated_sizes(files)

    def estimate_inmemory_data_size(self) -> int:
        return int(self._sizes.sum())

    def get_read_tasks(self, parallelism: int, *_: object, **__: object) -> list[Any]:
        middles = self._sizes.cumsum() - self._sizes / 2
        tasks = middles // (self._sizes.sum() / parallelism)
        edges = 0, *(np.flatnonzero(np.diff(tasks)) + 1).tolist(), len(tasks)
        return [
            self._reader.task(self._files[start:stop], int(self._sizes[start:stop].sum()))
            for start, stop in itertools.pairwise(edges)
        ]


def read_records(
    *inputs: Input, key: str | None = None, max_bytes: int = Settings.max_bytes, **options: Any
) -> "ray.data.Dataset":
    """Return a data set with a row for every image in these files, shards, folders and patterns.

    Its columns are `input`, `index`, `offset`, `name`, `bytes` and `error`. What cannot be read is
    a row with an `error`, but a lasting failure of the network or the store fails its task. `key`
    is the feature of a TFRecord, or the extension in a WebDataset, that holds the image. Any
    `options` go to `ray.data.read_datasource`. Raises ValueError if an input matches nothing.
    """
    reader = _Reader(Path.cwd(), key, Settings.parse_one("max_bytes", max_bytes))
    return ray.data.read_datasource(RecordsDatasource(list(Files(inputs)), reader), **options)
