"""The decoder that takes every supported file, in worker processes that do one image at a time."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import cast

import numpy as np

from triton_letterbox.core.errors import ImageError, SetupError
from triton_letterbox.core.pictures import HostPicture
from triton_letterbox.core.settings import MB, Settings
from triton_letterbox.decode.cpu.needs import host_bytes, resizing_bytes
from triton_letterbox.decode.interface import Declined, Failure, Job
from triton_letterbox.runtime import threads
from triton_letterbox.runtime.counters import Tally
from triton_letterbox.runtime.host_budget import HostBudget
from triton_letterbox.runtime.workers.pool import WorkerPool
from triton_letterbox.runtime.workers.quarantine import Culprits
from triton_letterbox.runtime.workers.worker import Worker, WorkerFailure

SERVICE = "triton_letterbox.decode.cpu.service:CpuService"
_WAITING_BYTES, _MOST_WAITING = 80 * MB, 64


def need_of(job: Job, settings: Settings) -> int:
    """Bytes of the host's budget."""
    return host_bytes(job.header, settings.background) + resizing_bytes(job.placement, settings)


def most_at_once(settings: Settings, workers: int) -> int:
    """The jobs that one call may have submitted, which bounds the pictures that wait for it."""
    fitting = _WAITING_BYTES // (3 * settings.width * settings.height)
    return max(min(fitting, _MOST_WAITING), workers)


class CpuDecoder:
    """Safe to call from several threads."""

    name = "cpu"

    def __init__(self, settings: Settings, workers: int, budget: HostBudget, tally: Tally) -> None:
        self._settings, self._count, self._budget, self._tally = settings, workers, budget, tally
        self.most_at_once = most_at_once(settings, workers)
        self.reset()

    def reset(self) -> None:
        """Start without workers or threads, as a forked process must."""
        order = self.name, self._tally, SERVICE, (self._settings,)
        self._workers = WorkerPool([Worker(*order) for _ in range(self._count)])
        self._threads = ThreadPoolExecutor(self._count, "letterbox-cpu")
        self._culprits, self._understated = Culprits(), Culprits()

    @property
    def alive(self) -> int:
        return self._workers.alive

    def takes(self, job: Job) -> bool:
        return True

    def submit(self, job: Job) -> "Future[HostPicture | Failure]":
        return threads.submit(self._threads, functools.partial(self._decode, job))

    def _decode(self, job: Job) -> HostPicture | Failure:
        need, limit = need_of(job, self._settings), self._budget.limit
        if need > limit:
            message = f"it needs {need >> 20:,} MB to decode, and host_memory_mb is {limit >> 20:,}"
            return Declined("out_of_memory", message)
        try:
            with self._workers.borrowed() as running:
                return self._attempt(running, job, need, is_last=False)
        except SetupError as error:
            return Declined("decoder_crashed", str(error))
        except MemoryError:
            return Declined("out_of_memory", "no host memory for the resized picture")

    def _attempt(
        self, running: Callable[[], Worker], job: Job, need: int, is_last: bool
    ) -> HostPicture | Failure:
        if known := self._culprits.find(job.data):
            return Declined(*known)
        if self._understated.find(job.data):
            need = self._budget.limit
        worker, seconds = running(), self._settings.decode_timeout_s
        # Not a PickleBuffer: older Pythons crash on collecting one with its memoryview, as they
        # may after an exception.
        order = np.frombuffer(job.data, np.uint8), job.header, job.placement
        try:
            with self._budget.reserve(need):
                answer = worker.call("decode", *order, seconds=seconds, most_bytes=need)
            return cast("HostPicture | ImageError", answer)
        except WorkerFailure as failure:
            code, message = failure.code, str(failure)
        if is_last or code == "timeout":
            self._culprits.add(job.data, code, message, is_sure=is_last)
            return Declined(code, message)
        # Something else may have killed the worker, or the header understated the need.
        if code == "out_of_memory":
            self._understated.add(job.data, code, message, is_sure=True)
        return self._attempt(running, job, need, is_last=True)

    def close(self) -> None:
        self._workers.close()
        self._threads.shutdown(cancel_futures=True)
