"""Reading files in background threads, and handing on their records in order."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path

from letterbox_client.datasets.location import Location
from letterbox_client.datasets.record import IMAGE_SUFFIX, Record

Read = Callable[[Location], Iterator[Record]]
ReadRun = Callable[[list[Location]], Iterator[Record]]

# Each task reserves a share of the budget, and pauses while it holds that much.
_BUDGET = 64 << 20
_SHARD_SHARE, _RUN_SHARE, _LEAST_SHARE = 16 << 20, 8 << 20, 1 << 20
_RECORD_BYTES = 4096  # This is counted for each record beside its data, which bounds their number.
_RUN_FILES = 32
_LOCAL_THREADS, _REMOTE_THREADS = 4, 32
_LOOK_EVERY_S = 0.1


def _is_a_local_image(file: Location) -> bool:
    return isinstance(file, Path) and IMAGE_SUFFIX.search(file.name) is not None


def _runs(files: Iterable[Location]) -> Iterator[tuple[list[Location], int]]:
    """Yield the files of each task, with its share. Only local images are taken together."""
    run: list[Location] = []
    try:
        for file in files:
            if is_image := _is_a_local_image(file):
                run.append(file)
            if run and (not is_image or len(run) == _RUN_FILES):
                yield run, _RUN_SHARE
                run = []
            if not is_image:
                yield [file], _share(file)
    except Exception:
        yield run, _RUN_SHARE
        raise
    if run:
        yield run, _RUN_SHARE


def _share(file: Location) -> int:
    if isinstance(file, Path):
        return _SHARD_SHARE
    size = file.size or (0 if IMAGE_SUFFIX.search(file.name) else _SHARD_SHARE)
    return min(max(size + 2 * _RECORD_BYTES, _LEAST_SHARE), _SHARD_SHARE)


class _Task:
    """Some files that one thread reads, and those of their records that wait to be taken."""

    def __init__(self, files: list[Location], share: int, lock: threading.Lock) -> None:
        self.files, self.share = files, share
        self.records: list[Record] = []
        self.held = 0
        self.is_done = False
        self.error: BaseException | None = None
        self.emptied = threading.Condition(lock)


class _Readers:
    """Threads that each take the next task. So the oldest task always has a thread, or is done."""

    def __init__(self, files: Iterable[Location], read: Read, read_run: ReadRun | None) -> None:
        self._runs, self._read, self._read_run = _runs(files), read, read_run
        self._lock, self._taking = threading.Lock(), threading.Lock()
        self._ready, self._room = threading.Condition(self._lock), threading.Condition(self._lock)
        self._tasks: deque[_Task] = deque()
        self._reserved = self._threads = 0
        self._has_all = self._is_closed = False
        self._process = os.getpid()

    def _add_thread(self) -> None:
        self._threads += 1
        # Nothing can interrupt a read from a pipe, so the process must be able to end without it.
        threading.Thread(target=self._work, name="letterbox-reader", daemon=True).start()

    def _next_task(self) -> _Task | None:
        """Queue and return the next task once there is room for it, or None at the end."""
        with self._taking:
            if self._has_all or self._is_closed:
                return None
            error = None
            try:
                files, share = next(self._runs)
                is_local = not files or isinstance(files[0], Path)
                if self._threads < (_LOCAL_THREADS if is_local else _REMOTE_THREADS):
                    self._add_thread()
            except BaseException as stop:
                files, share, error, self._has_all = [], 0, stop, True
            task = _Task(files, share, self._lock)
            task.error = error
            with self._lock:
                while self._reserved + share > _BUDGET and not self._is_closed:
                    self._room.wait()
                self._reserved += share
                self._tasks.append(task)
            return task

    def _fill(self, task: _Task) -> None:
        is_run = len(task.files) > 1
        whole = self._read_run if is_run else None
        for records in [whole(task.files)] if whole else map(self._read, task.files):
            if self._is_closed:
                return
            for record in records:
                with self._lock:
                    task.records.append(record)
                    task.held += len(record.data) + _RECORD_BYTES
                    # Waking the caller for each file of a run would pass the GIL to and fro.
                    is_due = not (is_run and record.stamp) or task.held >= task.share
                    if is_due and task is self._tasks[0]:
                        self._ready.notify()
                    while task.held >= task.share and not self._is_closed:
                        task.emptied.wait()
                if self._is_closed:
                    return

    def _work(self) -> None:
        while task := self._next_task():
            try:
                self._fill(task)
            except BaseException as error:
                task.error = error
            with self._lock:
                task.is_done = True
                if task is self._tasks[0]:
                    self._ready.notify()

    def _take(self) -> tuple[list[Record], BaseException | None]:
        """Wait for the next records, and return them with any exception that follows them."""
        if os.getpid() != self._process:
            raise RuntimeError("these records were being read before a fork: start again after it")
        with self._lock:
            while not (self._tasks and ((task := self._tasks[0]).records or task.is_done)):
                self._ready.wait(_LOOK_EVERY_S)  # A run may have come to a pipe, and be waiting.
            records, task.records, task.held = task.records, [], 0
            if not task.is_done:
                task.emptied.notify()
                return records, None
            self._reserved -= self._tasks.popleft().share
            self._room.notify()
            return records, task.error

    def records(self) -> Generator[Record, None, None]:
        try:
            self._add_thread()
            error = None
            while error is None:
                records, error = self._take()
                yield from records
            if not isinstance(error, StopIteration):
                raise error
        finally:
            self._close()

    def _close(self) -> None:
        self._is_closed = True
        # Garbage collection can come here in a thread that holds the lock, and a fork copies it.
        if self._lock.acquire(timeout=1):
            self._room.notify()
            for task in self._tasks:
                task.emptied.notify()
            self._lock.release()


def read_ahead(
    files: Iterable[Location], read: Read, read_run: ReadRun | None = None
) -> Generator[Record, None, None]:
    """Yield the records that `read` gives for each file, in order, while threads read further.

    If there is a `read_run`, it takes the place of `read` for several local image files in a row.

    Nothing is read before the first record is asked for. An exception comes after the records
    before it. Closing the generator stops the threads, and does not wait for them.
    """
    # Once glibc has seen a block this large freed, it keeps twice as much for reuse. Otherwise it
    # returns each task's memory to the system, and the page faults cost as much as the reading.
    bytes(_SHARD_SHARE)
    yield from _Readers(files, read, read_run).records()
