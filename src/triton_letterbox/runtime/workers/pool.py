"""A pool of workers of one kind, which callers borrow one at a time."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triton_letterbox.core.errors import SetupError
from triton_letterbox.runtime.workers.worker import Worker

log = logging.getLogger(__name__)

_RETRY_START_S = 5.0


class WorkerPool:
    """A thread-safe pool that starts another worker only when the running ones are busy."""

    def __init__(self, workers: list[Worker]) -> None:
        self._workers, self._idle = workers, workers.copy()
        self._returned = threading.Condition()
        self._next_start, self._reason = 0.0, ""

    @property
    def alive(self) -> int:
        """The number of workers whose process is running."""
        return sum(worker.alive for worker in self._workers)

    @contextmanager
    def borrowed(self) -> Iterator[Callable[[], Worker]]:
        """Lend a worker for the block, as a function that returns it running or raises SetupError.

        After a failure, the function restarts the same worker in a new process. It takes another
        worker only if that process will not start.
        """
        mine: list[Worker] = []

        def running() -> Worker:
            while not (mine and self._start(mine[0])):
                if mine:
                    self._give_back(mine)
                mine.append(self._take())
            return mine[0]

        try:
            yield running
        finally:
            self._give_back(mine)

    def _take(self) -> Worker:
        with self._returned:
            while True:
                may_start = time.monotonic() >= self._next_start
                if usable := [worker for worker in self._idle if may_start or worker.alive]:
                    self._idle.remove(usable[-1])
                    return usable[-1]
                if len(self._idle) == len(self._workers):
                    raise SetupError(self._reason)
                self._returned.wait()

    def _give_back(self, mine: list[Worker]) -> None:
        with self._returned:
            self._idle += mine
            mine.clear()
            self._returned.notify_all()

    def _start(self, worker: Worker) -> bool:
        if worker.alive or time.monotonic() < self._next_start:
            return worker.alive
        try:
            worker.start()
        except SetupError as error:
            log.error("%s", error)
            self._next_start = max(self._next_start, time.monotonic() + _RETRY_START_S)
            self._reason = str(error)
            return False
        return True

    def close(self) -> None:
        """Stop all workers, busy ones too, and start no more."""
        self._next_start, self._reason = float("inf"), "the decoder is closed"
        for worker in self._workers:
            worker.close()
        with self._returned:
            self._returned.wait_for(lambda: len(self._idle) == len(self._workers))
        for worker in self._workers:
            worker.stop()
