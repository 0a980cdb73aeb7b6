"""One nvImageCodec decoder in its worker process, and the memory that we share with it."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Sequence

from triton_letterbox.core.pictures import DevicePicture
from triton_letterbox.decode.interface import Declined, Draw, Failure, Job
from triton_letterbox.decode.nvimgcodec import needs
from triton_letterbox.decode.nvimgcodec.needs import Needs
from triton_letterbox.gpu.cuda import TABLE_BYTES, Gpu, Lane, aligned
from triton_letterbox.gpu.upload import join_into
from triton_letterbox.render.descriptors import MOST_PICTURES
from triton_letterbox.runtime.counters import Tally
from triton_letterbox.runtime.workers.shared_memory import unnamed_file
from triton_letterbox.runtime.workers.worker import Worker, WorkerFailure

SERVICE = "triton_letterbox.decode.nvimgcodec.service:NvImageCodecService"
MOST_FILE_BYTES = 256 << 20  # only the pages that have been used take memory

_PASS_FILE_BYTES = 128 << 20
_ENGINES = 7  # of an H100 or H200, which take that many pictures at a time
_ATTACH_S, _DETACH_S = 60, 5
_FAILED = Declined("unsupported", "nvImageCodec cannot decode this file: add cpu to the decoders")


class RemoteDecoder:
    """A holder in a `GpuBudget`. For one thread at a time, with the GPU selected.

    We own the decoded pixels and the worker maps them, so they are drawn here.
    """

    def __init__(self, gpu: Gpu, threads: int, tally: Tally) -> None:
        self._runtime, self._lane = gpu.cupy.cuda.runtime, Lane(gpu)
        descriptor = unnamed_file(MOST_FILE_BYTES)
        weakref.finalize(self, os.close, descriptor)
        self._files = memoryview(mmap.mmap(descriptor, 0))
        arguments = gpu.uuid, threads, descriptor
        self.worker = Worker("nvimgcodec", tally, SERVICE, arguments, [descriptor])
        self.claim, self.has_engines = 0, True
        self._threads = threads
        self._is_attached = False
        self._kept = Needs()

    def needs(self, jobs: Sequence[Job]) -> Needs:
        return needs.of_pass(jobs, self._threads, self.has_engines)

    def next_pass(self, jobs: Sequence[Job], room: int) -> tuple[Sequence[Job], Needs]:
        """The longest start of `jobs` that fits in `room` and leaves no engine idle, or one job.

        Giving memory back takes the library most of a second. So a pass is sooner cut to one round
        of the engines than made to wait for that.
        """
        count = len(jobs) if len(jobs) <= MOST_PICTURES else MOST_PICTURES // _ENGINES * _ENGINES
        while True:
            part = jobs[:count]
            wanted = self.needs(part)
            total = (wanted.after(self._kept) if count > _ENGINES else wanted).total
            fits = total <= room and sum(len(job.data) for job in part) <= _PASS_FILE_BYTES
            if fits or count == 1:
                return part, wanted
            count = (count - 1) // _ENGINES * _ENGINES or count - 1

    def prepare(self, wanted: Needs) -> None:
        """Have a worker with room for a pass. Raises SetupError, MemoryError or WorkerFailure."""
        kept, buffer = wanted.after(self._kept), self._lane.buffer
        if not self.worker.alive or kept.total > self.claim:
            self.release()
            kept = wanted
        self._kept = kept
        if self._is_attached and buffer.size >= wanted.pixels:
            return
        self._detach(free_own=False)
        self.worker.start()
        handle = self._runtime.ipcGetMemHandle(buffer.reserve(self._kept.pixels))
        answer = self.worker.call("attach", handle, self._allowance(), seconds=_ATTACH_S)
        if isinstance(answer, Exception):
            raise answer
        self._is_attached, self.has_engines = True, answer

    def _allowance(self) -> int:
        return self.claim - self._kept.pixels - self._kept.engines

    def decode(self, jobs: Sequence[Job], draw: Draw, seconds: float) -> list[Failure | None]:
        """Follows `prepare`. Raises MemoryError or WorkerFailure."""
        lane, offset = self._lane, TABLE_BYTES
        orders, pictures = [], []
        for job in jobs:
            header = job.header
            width, height, chroma = header.width, header.height, header.chroma
            orders.append((len(job.data), width, height, chroma, offset))
            address = lane.buffer.address + offset
            picture = DevicePicture(
                job.row, job.placement, address, width, height, header.orientation
            )
            if chroma:
                other = needs.chroma_size(width, height, chroma)
                picture.planes = *chroma, width, height, *other, False
            pictures.append(picture)
            offset += aligned(needs.samples(header))
        assert offset <= lane.buffer.size
        files = [job.data for job in jobs]
        join_into(self._files[: sum(map(len, files))], files)
        good = self.worker.call("decode", orders, self._allowance(), seconds=seconds)
        if isinstance(good, MemoryError):
            raise good
        if any(good):
            try:
                draw([p for p, came_out in zip(pictures, good, strict=True) if came_out], lane)
            finally:
                lane.stream.wait()
        return [None if came_out else _FAILED for came_out in good]

    def _detach(self, free_own: bool) -> None:
        self._is_attached = False
        if self.worker.alive:
            with contextlib.suppress(WorkerFailure):  # then it has let go of everything
                self.worker.call("detach", free_own, seconds=_DETACH_S)

    def release(self) -> None:
        self._detach(free_own=True)
        self._lane.release()
        self._kept = Needs()
