"""Reading a large job's inputs in worker processes.

The detector's threads need the GIL to keep the GPU busy. Reading files beside them halves their
rate, and even copying each file costs a quarter of it. So a record here is a view of the buffer in
which a worker sent it.
"""

import itertools
import logging
import math
import pickle
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from letterbox_client.datasets import Location, Record, read_ahead
from letterbox_client.datasets.ahead import Read
from letterbox_client.datasets.location import size_of
from letterbox_client.datasets.shards import format_by_name
from triton_letterbox.cli import LOG_FORMAT
from triton_letterbox.cli.job.ledger import CheckedRecord, content_of
from triton_letterbox.core.errors import SetupError
from triton_letterbox.core.settings import MB
from triton_letterbox.runtime.counters import Counters
from triton_letterbox.runtime.workers.channel import SHARED_BYTES
from triton_letterbox.runtime.workers.worker import Worker, WorkerFailure

# Less than this is read sooner than a worker starts.
_FEW_IMAGES, _SMALL_SHARD = 256, 16 * MB
_MOST_RECORDS = 256  # in one answer

# The records' bytes, then their other fields, and what ended them: StopIteration, or a failure.
_Answer = tuple[Any, list[tuple[Any, ...]], Exception | None]


class ReaderService:
    """What a worker process does. It goes on reading between the calls."""

    def __init__(self, read: Read) -> None:
        logging.basicConfig(format=LOG_FORMAT)
        self._read, self._numbers = read, dict[int, int]()
        self._records: Iterator[Record] = iter(())
        self._next: Record | None = None

    def begin(self, files: list[Location]) -> _Answer:
        """Drop whatever was being read, and return the first records of these files."""
        self._numbers = {id(file): number for number, file in enumerate(files)}
        self._records, self._next = read_ahead(files, self._read), None
        return self.more()

    def more(self) -> _Answer:
        """Return as many records as fit into the memory that the two processes share."""
        taken: list[Record] = []
        size, end = 0, None
        try:
            while len(taken) < _MOST_RECORDS:
                self._next = record = self._next or next(self._records)
                if (size := size + len(record.data)) > SHARED_BYTES and taken:
                    break
                taken.append(record)
                self._next = None
        except (StopIteration, OSError) as error:
            end = error
        fields = [
            (
                self._numbers[id(each.file)],
                len(each.data),
                *(each.index, each.offset, each.name, each.error, each.stamp, content_of(each)),
            )
            for each in taken
        ]
        return pickle.PickleBuffer(b"".join(record.data for record in taken)), fields, end


class Readers:
    """Gives what `read` gives, by workers where that pays. Several threads may use it at once."""

    def __init__(self, read: Read) -> None:
        self._read, self._images, self._is_closed = read, 0, False
        self._workers: list[Worker] = []
        self._idle: deque[Worker] = deque()
        self._free_buffers: deque[NDArray[np.uint8]] = deque()

    def read(self, file: Location) -> Iterator[Record]:
        """Return the records of one file."""
        is_large = format_by_name(file.name) and size_of(file) > _SMALL_SHARD
        return self._by_a_worker([file]) if is_large else self._read(file)

    def read_run(self, images: list[Location]) -> Iterator[Record]:
        """Return the records of some local image files."""
        self._images += len(images)
        return self._by_a_worker(images) if self._images > _FEW_IMAGES else self._here(images)

    def _here(self, files: list[Location]) -> Iterator[Record]:
        return itertools.chain.from_iterable(map(self._read, files))

    def _take_worker(self) -> Worker:
        with suppress(IndexError):
            return self._idle.pop()
        service = f"{__name__}:{ReaderService.__name__}"
        self._workers.append(worker := Worker("reading", Counters(), service, (self._read,)))
        return worker

    def _ask(self, worker: Worker, *call: Any) -> _Answer:
        """Return a worker's answer, in a buffer that is used again once its records are gone."""
        try:
            buffer = self._free_buffers.pop()
        except IndexError:
            buffer = np.empty(SHARED_BYTES, np.uint8)
        weakref.finalize(lent := buffer[:], self._free_buffers.append, buffer)
        answer: _Answer = worker.call(*call, seconds=math.inf, into=lent.data)
        return answer

    def _by_a_worker(self, files: list[Location]) -> Generator[Record, None, None]:
        worker, count = self._take_worker(), 0
        try:
            worker.start()
            data, fields, end = self._ask(worker, "begin", files)
            while True:
                start = 0
                for number, size, index, offset, name, *others in fields:
                    content, start = data[start : start + size], start + size
                    yield CheckedRecord(files[number], index, offset, name, content, *others)
                count += len(fields)
                if isinstance(end, StopIteration):
                    return
                if end:
                    raise end
                data, fields, end = self._ask(worker, "more")
        except (WorkerFailure, SetupError):
            if not self._is_closed:
                yield from itertools.islice(self._here(files), count, None)
        finally:
            worker.close() if self._is_closed else self._idle.append(worker)

    def close(self) -> None:
        """End the workers, and with them any reading that is under way."""
        self._is_closed = True
        for worker in self._workers:
            worker.close()
