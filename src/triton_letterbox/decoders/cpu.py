"""The decoder that takes every supported file, in worker processes that do one image at a time."""

import logging
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pickle import PickleBuffer

from triton_letterbox.decoders import Declined, Failure, Job
from triton_letterbox.decoders.host_needs import host_bytes
from triton_letterbox.errors import SetupError
from triton_letterbox.memory.host import HostBudget
from triton_letterbox.pictures import HostPicture
from triton_letterbox.settings import Settings
from triton_letterbox.tally import Tally
from triton_letterbox.workers.culprits import Culprits
from triton_letterbox.workers.worker import Worker, WorkerFailure

log = logging.getLogger(__name__)

SERVICE = "triton_letterbox.decoders.cpu_service:CpuService"
_RETRY_START_S = 5.0


class CpuDecoder:
    """Safe to call from several threads. A worker starts when the others are busy."""

    name = "cpu"

    def __init__(self, settings: Settings, workers: int, budget: HostBudget, tally: Tally) -> None:
        self._settings, self._count, self._tally = settings, workers, tally
        self.budget = budget
        self._cannot_start = 0.0, ""  # until when, and why
        self._set_up()

    def _set_up(self) -> None:
        arguments = (self._settings.background,)
        self._workers = [
            Worker(self.name, self._tally, SERVICE, arguments) for _ in range(self._count)
        ]
        self._idle = self._workers.copy()
        self._threads = ThreadPoolExecutor(self._count, "letterbox-cpu")
        self._culprits = Culprits()
        self._pid = os.getpid()

    @property
    def alive(self) -> int:
        return sum(worker.alive for worker in self._workers)

    def takes(self, job: Job) -> bool:
        return True

    def submit(self, job: Job) -> "Future[HostPicture | Failure]":
        if self._pid != os.getpid():  # forked, as in a data loader: those are the parent's workers
            self.budget.reset()
            self._set_up()
        return self._threads.submit(self._decode, job)

    def _decode(self, job: Job) -> HostPicture | Failure:
        need, limit = host_bytes(job.header, self._settings.background), self.budget.limit
        if need > limit:
            message = f"it needs {need >> 20:,} MB to decode, and host_memory_mb is {limit >> 20:,}"
            return Declined("out_of_memory", message)
        worker = self._idle.pop()
        try:
            return self._attempt(worker, job, need, is_last=False)
        except MemoryError:
            return Declined("out_of_memory", "no host memory for the resized picture")
        finally:
            self._idle.append(worker)

    def _attempt(self, worker: Worker, job: Job, need: int, is_last: bool) -> HostPicture | Failure:
        if known := self._culprits.find(job.data):
            return Declined(*known)
        if not self._start(worker):
            return Declined("decoder_crashed", self._cannot_start[1])
        at = job.placement
        try:
            with self.budget.reserve(need):
                answer: HostPicture | Failure = worker.call(
                    "decode",
                    *(PickleBuffer(job.data), job.header, at),
                    seconds=self._settings.decode_timeout_s,
                    most_bytes=need + 2 * 3 * at.width * at.height,
                )
                return answer
        except WorkerFailure as failure:
            code, message = failure.code, str(failure)
        if is_last or code == "timeout":
            self._culprits.add(job.data, code, message, is_sure=is_last)
            return Declined(code, message)
        # Something else may have killed the worker, or the header understated the need.
        need = self.budget.limit if code == "out_of_memory" else need
        return self._attempt(worker, job, need, is_last=True)

    def _start(self, worker: Worker) -> bool:
        if not worker.alive and time.monotonic() >= self._cannot_start[0]:
            try:
                worker.start()
            except SetupError as error:
                log.error("%s", error)
                self._cannot_start = time.monotonic() + _RETRY_START_S, str(error)
            else:
                return True
        return worker.alive

    def close(self) -> None:
        if self._pid == os.getpid():
            self._threads.shutdown(cancel_futures=True)
            for worker in self._workers:
                worker.stop()
